"""Adds a linear layer's weight gradient straight into the step's fp32 sum, at once or later.

Autograd would write each gradient out, cast it, and then add it. And torch can split a backward pass for the
zero-bubble schedules, but only by walking the graph for each parameter, and not in a compiled layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagerun.models.kernels import onednn_linear, trial

# The deferred weight gradients. It is a global because a compiled graph cannot reach our objects.
_deferred: list[Callable[[], None]] | None = None
# The verdicts of `try_fusing`, by the sum's shape and the layer's dtype.
_fuses: dict[tuple[torch.Size, torch.dtype], bool] = {}
_TRIAL_TOKENS, _TRIAL_ROWS = 128, 64


def linear(input: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    """`input @ weight.T`, whose backward pass adds the weight's gradient to `total`."""
    return _Product.apply(input, weight.detach(), total)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    global _deferred
    _deferred = []
    try:
        yield
    finally:
        _deferred = None


@contextlib.contextmanager
def not_deferring() -> Iterator[None]:
    global _deferred
    waiting, _deferred = _deferred, None
    try:
        yield
    finally:
        _deferred = waiting


def take_deferred() -> Callable[[], None]:
    """A function that computes the weight gradients that this backward pass has deferred."""
    waiting = (_deferred or [])[::-1]

    def finish() -> None:
        while waiting:
            waiting.pop()()

    return finish


def in_turn(work: Callable[[], None]) -> None:
    """Runs `work` after all weight gradients that are deferred so far."""
    if _deferred is None:
        work()
    else:
        _deferred.append(work)


def _add(total: Tensor, gradient: Tensor, input: Tensor) -> None:
    left, right = gradient.flatten(0, -2).T, input.flatten(0, -2)
    if left.dtype == torch.float32:
        onednn_linear.add_product(total, left, right)
    elif _fuses.get((total.shape, left.dtype)):
        _add_fused(total, left, right)
    else:
        total += left @ right


def _add_fused(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def try_fusing(total: Tensor, dtype: torch.dtype) -> None:
    """Tries the matmul that adds into fp32. It works in `total`, which must be zero, and leaves it so."""
    if dtype == torch.float32 or (total.shape, dtype) in _fuses or not _multiplies_into_fp32(total.device):
        return

    def results() -> tuple[Tensor, Tensor]:
        generator, rows = (
            torch.Generator(total.device).manual_seed(0),
            slice(0, None, len(total) // _TRIAL_ROWS | 1),
        )
        gradient, input = (
            torch.randn(_TRIAL_TOKENS, side, generator=generator, dtype=dtype, device=total.device)
            for side in total.shape
        )
        # Twice, to see that it adds.
        for _ in range(2):
            _add_fused(total, gradient.T, input)
        return total[rows], 2 * gradient.T[rows].float() @ input.float()

    _fuses[total.shape, dtype] = all(_fuses.values()) and trial.agrees("the fused weight gradient", results)
    total.zero_()


def _multiplies_into_fp32(device: torch.device) -> bool:
    """torch has this product only on NVIDIA's GPUs from Ampere on."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight, total)
        return onednn_linear.linear(input, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.stagerun.linear_backward(gradient, *ctx.saved_tensors), None, None


# No graph reads `total`, so none needs to know that this changes it. The operator is defined without
# `custom_op`, whose layers of Python would take longer than a short pack's matmuls on a GPU.
torch.library.define(
    "stagerun::linear_backward", "(Tensor gradient, Tensor input, Tensor weight, Tensor total) -> Tensor"
)


@torch.library.impl("stagerun::linear_backward", "default")
def _linear_backward(gradient: Tensor, input: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    to_input = onednn_linear.linear(gradient, weight.T).contiguous()
    in_turn(functools.partial(_add, total.data, gradient.data, input.data))
    return to_input


@torch.library.register_fake("stagerun::linear_backward")
def _input_gradient_shape(gradient: Tensor, input: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    return input.new_empty(input.shape)
