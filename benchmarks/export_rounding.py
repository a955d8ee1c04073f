"""How much of a short run's gain is left once its weights are rounded to bf16, and what an export chooses."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagerun.models.weights.export.rounding import NAMES, choose_rounding, rounded_stochastically

STEPS, SEEDS = 20, 3
TRAINED, HELD_OUT = [(12, "kettle"), (47, "lamp"), (83, "chair")], [(25, "rug"), (61, "clock"), (39, "desk")]
# What trains, as a part of its parameters' names, and the learning rate.
RUNS = {
    "everything at 1e-6": ("", 1e-6),
    "everything at 2e-5": ("", 2e-5),
    "LoRA of rank 8 at 1e-5": ("lora_", 1e-5),
    "one layer at 2e-6": ("layers.20.", 2e-6),
    "the norms at 1e-6": ("norm", 1e-6),
}


def batch(tokenizer, orders):
    texts = [
        f"Order {number}: the {thing} left depot {number % 7} and is marked AMBER."
        for number, thing in orders
    ]
    rows = tokenizer(texts, return_tensors="pt", padding=True)
    return dict(rows, labels=rows.input_ids.masked_fill(rows.attention_mask == 0, -100))


def trained(model, part, rate, rows):
    if part == "lora_":
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    parameters = [
        it for name, it in model.named_parameters() if it.requires_grad_(part in name).requires_grad
    ]
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)
    for _ in range(STEPS):
        model(**rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload() if part == "lora_" else model


@torch.no_grad()
def loss(model, rows, rounded=lambda name, weight: weight):
    weights = {name: rounded(name, it).float() for name, it in model.named_parameters()}
    return torch.func.functional_call(model, weights, kwargs=rows).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one that is stored in bf16")
    name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    rows, held_out = batch(tokenizer, TRAINED), batch(tokenizer, HELD_OUT)
    print("| Trained | Held-out gain in fp32 | Left by nearest | Left by stochastic | `auto` takes |")
    for title, (part, rate) in RUNS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        before = loss(model, held_out)
        model = trained(model, part, rate, rows)
        gain = before - loss(model, held_out)
        ways = [lambda _, it: it.bfloat16()]
        ways += [
            lambda name, it, seed=seed: rounded_stochastically(it, torch.bfloat16, name + "'" * seed)
            for seed in range(SEEDS)
        ]
        nearest, *drawn = ((before - loss(model, held_out, way)) / gain for way in ways)
        chosen = choose_rounding(torch.bfloat16, model.parameters(), False, lambda own: [own])
        choice = "stochastic" if chosen.is_stochastic else NAMES[chosen.dtype]
        print(
            f"| {title} | {gain:.4f} | {nearest:.0%} | {min(drawn):.0%} to {max(drawn):.0%} | {choice} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
