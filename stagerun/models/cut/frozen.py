"""Lets a stage skip its backward pass through frozen layers, while the schedule runs as it always does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def joined(outputs: Any, received: Sequence[Tensor]) -> Any:
    """Attaches `received` to the outputs' graph, so that the backward pass gives it zero gradients."""
    first, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    # The empty tensor makes the output require a gradient on the first stage, which receives nothing.
    first = _Joined.apply(first, torch.empty(0, requires_grad=True), *received)
    return (first, *others) if isinstance(outputs, tuple) else first


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(it.shape, it.dtype, it.device) for it in sources]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) if is_needed else None
            for (shape, dtype, device), is_needed in zip(ctx.sources, ctx.needs_input_grad[1:], strict=True)
        ]
        return gradient, *zeros
