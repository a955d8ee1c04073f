"""Cross-entropy in fp32, a few tokens at a time, so that no fp32 copy of all the logits is ever made."""

from typing import Any

import torch
from torch import Tensor

# On a CPU, a block that stays in the cache. On a GPU, one that is worth a kernel launch.
_CPU_BLOCK_VALUES, _GPU_BLOCK_VALUES = 2**18, 2**26


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return _TokenLosses.apply(logits, targets)


def _blocks(logits: Tensor) -> list[slice]:
    rows = max(1, (_CPU_BLOCK_VALUES if logits.is_cpu else _GPU_BLOCK_VALUES) // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        for block in _blocks(logits):
            logprobs = logits[block].log_softmax(1, dtype=torch.float32)
            losses[block] = -logprobs.gather(1, targets[block, None])[:, 0]
        ctx.save_for_backward(logits, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for block in _blocks(logits):
            weight = weights[block, None]
            probabilities = logits[block].softmax(1, dtype=torch.float32)
            gradient[block] = probabilities.mul_(weight).scatter_add_(1, targets[block, None], -weight)
        return gradient, None
