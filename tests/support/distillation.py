"""Distillation from its definition, on plain models, a row at a time."""

import tiny
import torch
from policy_gradient import sampled_logprobs

KEYS = {"train__task": "distill", "distill__top_k": 8}


def save_teacher(folder, family="gemma3_text", **changes):
    """Its distribution is far from flat, and from the student's."""
    return tiny.save_model(folder, family, **{"initializer_range": 0.2} | changes)


def label_logits(reference, row):
    """With the labels."""
    prompt = reference.tokenizer(row["prompt"]).input_ids
    tokens = [
        *reference.tokenizer(row["prompt"] + row["completion"]).input_ids,
        reference.tokenizer.eos_token_id,
    ]
    logits = reference.model(torch.tensor([tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits, torch.tensor(tokens[len(prompt) :])


def fixed_rows_metrics(student, teacher, rows, top_k=8, temperature=1.0, label_weight=0.0):
    ours, labels = map(torch.cat, zip(*(label_logits(student, it) for it in rows), strict=True))
    theirs = torch.cat([label_logits(teacher, it)[0] for it in rows]).detach()
    q, p = ((it.double() / temperature).softmax(1) for it in (ours, theirs))
    ids = p.topk(top_k).indices
    # A table's padding rows that the student lacks count for nothing.
    p_top, q_top = (
        (p * (torch.arange(p.shape[1]) < q.shape[1])).gather(1, ids),
        q.gather(1, ids.clamp(max=q.shape[1] - 1)),
    )
    q_top = q_top * (ids < q.shape[1])
    p_all = torch.cat([p_top, 1 - p.gather(1, ids).sum(1, keepdim=True)], 1)
    p_all, q_all = p_all / p_all.sum(1, keepdim=True), torch.cat([q_top, 1 - q_top.sum(1, keepdim=True)], 1)
    kl = (p_all * (p_all.clamp(min=1e-300).log() - q_all.clamp(min=1e-300).log())).sum(1).mean()
    cross_entropy = torch.nn.functional.cross_entropy(ours, labels)
    return {
        "loss": kl + label_weight * cross_entropy,
        "kl": kl,
        "cross_entropy": cross_entropy,
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean(),
        "top_k_mass": 1 - p_all[:, -1].mean(),
    }


def on_policy_metrics(student, teacher, lines, temperature=1.0):
    """The loss is the plain policy gradient's, whose value means nothing."""
    ours, theirs = (
        torch.cat([sampled_logprobs(model, it, temperature) for it in lines]) for model in (student, teacher)
    )
    advantages = (theirs - ours).detach()
    return {"loss": -(advantages * ours).mean(), "kl": -advantages.mean()}


def train_plainly(student, metrics_at, steps=2, lr=0.3):
    """Returns each step's metrics."""
    parameters = [it for it in student.model.parameters() if it.requires_grad]
    optimizer, lines = torch.optim.SGD(parameters, lr=lr), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (found := metrics_at(step))["loss"].backward()
        found["grad_norm"] = torch.nn.utils.get_total_norm(
            [it.grad for it in parameters if it.grad is not None]
        )
        lines.append({name: it.item() for name, it in found.items()})
        optimizer.step()
    return lines
