"""GRPO from its definition, on the plain model, a reply at a time."""

import itertools

import torch
from ranks import read_lines
from rewards import named

KEYS = {"train__task": "grpo", "rl__prompts": 4, "rl__samples": 4, "rl__rewards": named("flat_for_some")}
KEYS |= {"infer__max_new_tokens": 6, "data__micro_tokens": 64, "train__microbatches": 2, "train__steps": 2}
KEYS |= {"train__optimizer": "sgd", "train__lr": 0.3, "train__clip": 0, "train__lr_schedule": "constant"}
ROWS = [
    {"prompt": "abc de", "kind": "plain"},
    {"prompt": "a prompt that fills blocks of the cache.", "kind": "plain"},
    {"prompt": "f", "kind": "flat"},
    {"prompt": "gh abc abc", "kind": "plain"},
]


def rollouts(out, step):
    return read_lines(out / f"rollouts/step-{step}.jsonl")


def logprobs(reference, line, temperature):
    """Of every token, at each place where one was sampled."""
    prompt, reply = line["prompt_ids"], line["token_ids"]
    logits = reference.model(torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[torch.tensor(line["mask"]).bool()]


def sampled_logprobs(reference, line, temperature):
    tokens = list(itertools.compress(line["token_ids"], line["mask"]))
    return logprobs(reference, line, temperature)[range(len(tokens)), tokens]


def loss_of(reference, lines, temperature=1.0, divides=True, drops=False, kl=0.0, start=None):
    total, tokens = 0, 0
    for _, group in itertools.groupby(lines, lambda it: it["row"]):
        group = list(group)
        rewards = torch.tensor([it["reward"] for it in group], dtype=torch.float32)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4 if divides else 1)
        for line, advantage in zip(group, advantages, strict=True):
            if drops and line["finish"] == "length":
                continue
            own = sampled_logprobs(reference, line, temperature)
            total, tokens = total - advantage * own.sum(), tokens + len(own)
            if kl:
                gaps = sampled_logprobs(start, line, temperature).detach() - own
                total = total + kl * ((gaps.exp() - gaps - 1) * (own - own.detach()).exp()).sum()
    return total / tokens


def follow(reference, out, steps=2, **settings):
    """Trains the plain model on the run's own rollouts. Returns each step's figures."""
    parameters = [it for it in reference.model.parameters() if it.requires_grad]
    optimizer, figures = torch.optim.SGD(parameters, lr=KEYS["train__lr"]), []
    for step in range(1, steps + 1):
        lines = rollouts(out, step)
        optimizer.zero_grad()
        loss = loss_of(reference, lines, **settings)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([it.grad for it in parameters if it.grad is not None])
        every = torch.cat([logprobs(reference, it, settings.get("temperature", 1.0)) for it in lines])
        entropy = -(every.exp() * every).sum(1).mean()
        figures.append({"loss": loss.item(), "grad_norm": norm.item(), "entropy": entropy.item()})
        optimizer.step()
    return figures
