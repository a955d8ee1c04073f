"""Preference losses from their definitions, on the plain model, a side at a time."""

import random

import tiny
import torch
from plain_training import with_adapter
from ranks import train
from reference import Reference
from torch.nn.functional import logsigmoid

KEYS = {"data__micro_tokens": 128, "train__microbatches": 6, "train__lr_schedule": "constant"}
KEYS |= {"train__steps": 2, "train__optimizer": "sgd", "train__lr": 0.2, "train__clip": 0}
KTO = KEYS | {"train__task": "kto", "train__beta": 0.3, "train__undesirable_weight": 1.5}


def pairs(count, seed=0):
    """Nine fit into one step. The sides of every third begin alike."""
    draw = random.Random(seed)

    def words(most):
        return "".join(draw.choices("abcdefgh", k=draw.randint(1, most)))

    rows = [
        {"prompt": f"{words(12)}:", "chosen": words(14), "rejected": f"z{words(14)}"} for _ in range(count)
    ]
    for row in rows[::3]:
        row["rejected"] = row["chosen"][:3] + row["rejected"]
    return rows


def labelled(count):
    """Mostly desirable, so that mismatched completions become likelier, and the KL estimate is above 0."""
    return [
        {"prompt": it["prompt"], "completion": it["chosen"], "label": bool(number % 4)}
        for number, it in enumerate(pairs(count))
    ]


def logprobs(reference, rows):
    """Each side's sum, and its count of labels."""
    sides = [
        reference.logprobs({"prompt": row["prompt"], "completion": row[side]}, end=True)
        for row in rows
        for side in ("chosen", "rejected")
    ]
    return torch.stack([it.sum() for it in sides]).view(-1, 2), torch.tensor(list(map(len, sides))).view(
        -1, 2
    )


def dpo(reference, rows, start, beta=0.1):
    rewards = beta * (logprobs(reference, rows)[0] - start)
    return -logsigmoid(rewards[:, 0] - rewards[:, 1]).mean(), rewards


def orpo(reference, rows, _start, beta=0.1):
    sums, counts = logprobs(reference, rows)
    likelihoods = (sums / counts).exp()
    odds = likelihoods / (1 - likelihoods)
    loss = -likelihoods[:, 0].log() - beta * logsigmoid((odds[:, 0] / odds[:, 1]).log())
    return loss.mean(), beta * sums / counts


def figures(loss, rewards):
    chosen, rejected = rewards.detach().unbind(1)
    found = {"loss": loss, "reward_chosen": chosen.mean(), "reward_rejected": rejected.mean()}
    return {name: it.item() for name, it in (found | {"reward_margin": (chosen - rejected).mean()}).items()}


def two_steps(reference, rows, objective, start=None):
    """Each step's figures, and then those of an evaluation. `start` has the reference's log-probabilities."""
    if start is None and objective is dpo:
        start = logprobs(reference, rows)[0].detach()
    parameters = [it for it in reference.model.parameters() if it.requires_grad]
    optimizer, lines = torch.optim.SGD(parameters, lr=KEYS["train__lr"]), []
    for _ in range(2):
        optimizer.zero_grad()
        loss, rewards = objective(reference, rows, start)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([it.grad for it in parameters if it.grad is not None])
        lines.append(figures(loss, rewards) | {"grad_norm": norm.item()})
        optimizer.step()
    loss, rewards = objective(reference, rows, start)
    last = figures(loss, rewards) | {"reward_accuracy": (rewards[:, 0] > rewards[:, 1]).float().mean().item()}
    lines[-1] |= {f"eval_{name}": value for name, value in last.items()}
    return lines


def two_kto_steps(reference, rows, together=1):
    """Each step's metrics, with an evaluation after the second. `together` rows have one prompt."""
    others = [rows[number - together] for number in range(len(rows))]
    mismatched = [it | {"completion": other["completion"]} for it, other in zip(rows, others, strict=True)]

    def sums(rows):
        return torch.stack([reference.logprobs(it, end=True).sum() for it in rows])

    start, start_mismatched = sums(rows).detach(), sums(mismatched).detach()
    good = torch.tensor([it["label"] for it in rows])

    def measure():
        ratios, kl = sums(rows) - start, (sums(mismatched) - start_mismatched).mean().clamp(min=0).detach()
        losses = [
            1 - torch.sigmoid(0.3 * (ratios[good] - kl)),
            1.5 - 1.5 * torch.sigmoid(0.3 * (kl - ratios[~good])),
        ]
        found = {"loss": torch.cat(losses).mean(), "kl": kl}
        return found | {
            "reward_chosen": 0.3 * ratios[good].mean(),
            "reward_rejected": 0.3 * ratios[~good].mean(),
        }

    parameters = [it for it in reference.model.parameters() if it.requires_grad]
    optimizer, lines = torch.optim.SGD(parameters, lr=KEYS["train__lr"]), []
    for _ in range(2):
        optimizer.zero_grad()
        found = measure()
        found["loss"].backward()
        optimizer.step()
        lines.append({name: it.item() for name, it in found.items()})
    lines[-1] |= {f"eval_{name}": it.item() for name, it in measure().items()}
    return lines


def started_as_the_job(model, tmp_path, keys):
    """The plain model, with the adapter that the job draws."""
    reference = Reference(model)
    if keys.get("model__quantize"):
        # The GPU check must load without it.
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for name, weight in reference.model.named_parameters():
            if name.endswith("_proj.weight"):
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    if "model__lora__rank" not in keys:
        return reference
    data = tiny.save_rows(tmp_path / "drawn.jsonl", pairs(1))
    own = {name: value for name, value in keys.items() if name.startswith("model__")}
    train(
        1, model, data, tmp_path / "drawn", **KEYS | own | {"train__task": "orpo", "train__lr": 0}
    ).succeeded()
    return with_adapter(reference, tmp_path / "drawn/model")


def trl_settings(folder, rows):
    """For TRL's trainers: two steps on all the rows, as with KEYS."""
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": rows,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": KEYS["train__lr"],
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "model_init_kwargs": {"dtype": torch.float32},
    }
