"""What the heads compute: the teacher's likeliest tokens, and the student's divergence from them.

A soft label is a row of fp32 numbers: k token ids, their k log-probabilities, and that of all other tokens.
Both functions work on blocks of rows, so that no fp32 copy of a chunk's logits exists.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.kernels.cross_entropy import blocks_of, token_losses
from stagerun.tasks.distill.task import Distill

_LEAST = torch.finfo(torch.float32)


def soft_labels(logits: Tensor, _: Tensor, top_k: int, temperature: float) -> Tensor:
    """The likeliest token comes first."""
    count = min(top_k, logits.shape[1])
    found = logits.new_empty(len(logits), 2 * count + 1, dtype=torch.float32)
    for block in blocks_of(logits):
        logprobs = (logits[block].float() / temperature).log_softmax(1)
        values, ids = logprobs.topk(count)
        rest = logprobs.scatter_(1, ids, -torch.inf).logsumexp(1, keepdim=True)
        found[block] = torch.cat([ids.float(), values, rest], 1).clamp_(min=_LEAST.min)
    return found


def student_losses(logits: Tensor, targets: Tensor, temperature: float, label_weight: float) -> Tensor:
    """A row for each label: its loss, then the task's metrics. A target is a token, then its soft label."""
    if not len(logits):
        return logits[:, : 1 + len(Distill.metrics)].float()
    count, vocabulary = targets.shape[1] // 2 - 1, logits.shape[1]
    tokens, ids, logprobs = targets.split([1, count, count + 1], 1)
    # What the teacher gives to padding rows that the student's table lacks is left out.
    lacks = F.pad(ids >= vocabulary, (0, 1), value=count >= vocabulary)
    teacher = logprobs.masked_fill(lacks, _LEAST.min).softmax(1)
    kl = _Divergence.apply(logits, ids.long().clamp(max=vocabulary), teacher, temperature)
    with torch.set_grad_enabled(bool(label_weight) and torch.is_grad_enabled()):
        cross_entropy = token_losses(logits, tokens[:, 0].long())
    metrics = kl, cross_entropy, logits.argmax(1) == ids[:, 0], 1 - teacher[:, -1]
    loss = kl + label_weight * cross_entropy if label_weight else kl
    return torch.stack([loss, *(it.detach().float() for it in metrics)], 1)


def _student(logits: Tensor, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Its log-probabilities in the form of a soft label's, and those of the tokens in the rest.

    The rest is summed by itself, since 1 less the others' sum would be mostly rounding.
    """
    # An added column stands for the ids that the student lacks.
    logprobs = F.pad((logits.float() / temperature).log_softmax(1), (0, 1), value=-torch.inf)
    top = logprobs.gather(1, ids)
    rest = logprobs.scatter_(1, ids, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([top, rest], 1).clamp_(min=_LEAST.min), logprobs


class _Divergence(torch.autograd.Function):
    """KL(teacher, student), over `ids` and the rest. `teacher` has probabilities."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        student = torch.empty_like(teacher)
        for block in blocks_of(logits):
            student[block] = _student(logits[block], ids[block], temperature)[0]
        ctx.save_for_backward(logits, ids, teacher)
        ctx.temperature = temperature
        return (torch.xlogy(teacher, teacher) - teacher * student).sum(1)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None, None]:
        logits, ids, teacher = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for block in blocks_of(logits):
            student, others = _student(logits[block], ids[block], ctx.temperature)
            gaps = (student.exp() - teacher[block]) * (weights[block, None] / ctx.temperature)
            # The rest's gap is divided among its tokens in proportion to their probabilities.
            others.sub_(student[:, -1:]).exp_().mul_(gaps[:, -1:])
            gradient[block] = others.scatter_(1, ids[block], gaps[:, :-1])[:, :-1]
        return gradient, None, None, None
