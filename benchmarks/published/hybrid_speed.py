"""Hybrid models on two stages: training on short rows, and the time for a reply of 64 and of 512 tokens.

Each has a published model's mix of layers, at a width of 512, with random weights.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from running import HERE, on_ranks, overrides, read_lines
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
COMMON = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
COMMON |= {"head_dim": 64, "vocab_size": 4096, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
LINEAR, FULL = "linear_attention", "full_attention"
DELTA = {"num_hidden_layers": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {
    "qwen3_5_text": DELTA | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3_next": DELTA | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "nemotron_h": {"layers_block_type": [LINEAR, "mlp", LINEAR, FULL, "mlp", LINEAR, "mlp", LINEAR]}
    | {"mamba_num_heads": 16, "mamba_head_dim": 64, "n_groups": 2},
    "granitemoehybrid": {"num_hidden_layers": 8, "layer_types": [LINEAR] * 5 + [FULL] + [LINEAR] * 2}
    | {"mamba_n_heads": 16, "mamba_d_state": 128, "num_local_experts": 0, "shared_intermediate_size": 1536},
    "lfm2": {"num_hidden_layers": 8, "layer_types": ["conv", "conv", FULL] * 2 + ["conv", FULL]},
    "llama4_text": {"num_hidden_layers": 8, "num_local_experts": 8, "intermediate_size": 512}
    | {"intermediate_size_mlp": 1536},
}


def save(folder, family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | MODELS[family] | {"tie_word_embeddings": False})
    model = AutoModelForCausalLM.from_config(config)
    # So that no reply ends early.
    model.lm_head.weight.data[0] = 0
    model.save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "model")
    draw = random.Random(0)
    rows = [
        {"input_ids": [draw.randrange(20, 4096) for _ in range(draw.randint(16, 64))]} for _ in range(400)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "prompts.jsonl").write_text((json.dumps({"prompt": "It is a"}) + "\n") * 2)


def training_rate(folder, name, code, options):
    """`code` is the checkout whose stagerun runs."""
    keys = {"model.name": folder / "model", "data.path": folder / "rows.jsonl", "out": folder / name}
    keys |= {"device": "cpu", "data.micro_tokens": options.pack, "train.microbatches": 4}
    keys["train.steps"] = options.steps
    (worker := folder / "worker.py").write_text("from stagerun.apps.train import main; main()")
    on_ranks([worker, *overrides(keys), "report.html=false"], environment={"PYTHONPATH": str(code)})
    return statistics.mean(
        it["tokens"] / it["seconds"] for it in read_lines(folder / name / "metrics.jsonl")[1:]
    )


def reply_seconds(folder, tokens):
    out = folder / f"reply-{tokens}"
    keys = {
        "model.name": folder / "model",
        "data.path": folder / "prompts.jsonl",
        "out": out,
        "device": "cpu",
        "parallel.pp": 2,
    }
    keys |= {"infer.task": "generate", "infer.max_new_tokens": tokens, "report.html": "false"}
    seconds = on_ranks([HERE / "timed_infer.py", *overrides(keys)])["seconds"]
    assert {line["tokens"] for line in read_lines(out / "results.jsonl")} == {tokens}
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODELS))
    parser.add_argument("--against", type=Path, help="another checkout of stagerun, to train with too")
    parser.add_argument("--pack", type=int, default=256, help="the tokens in each of a step's four packs")
    parser.add_argument("--steps", type=int, default=5, help="the first is not timed")
    parser.add_argument("--no-replies", action="store_true")
    options = parser.parse_args()
    for family in options.families:
        with tempfile.TemporaryDirectory() as scratch:
            save(folder := Path(scratch), family)
            rate = training_rate(folder, "own", HERE.resolve().parent, options)
            text = f"{family:17} trains at {rate:,.0f} tokens/s"
            if options.against:
                other = training_rate(folder, "other", options.against.resolve(), options)
                text += f", against {other:,.0f} ({rate / other:.2f} times)"
            if options.no_replies:
                print(text, flush=True)
                continue
            short, long = reply_seconds(folder, 64), reply_seconds(folder, 512)
            print(
                f"{text}. Replies take {short:.2f} s and {long:.2f} s ({long / short:.1f} times)", flush=True
            )


if __name__ == "__main__":
    main()
