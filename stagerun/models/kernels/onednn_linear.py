"""fp32 linear layers through oneDNN on AMD cores, where torch's default, MKL, takes up to twice as long."""

import functools
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.kernels.code_cache import cpu_description

# Smaller products gain less than the call costs. Generation's few rows fall below the second limit.
_LEAST_WEIGHTS, _LEAST_MULTIPLICATIONS = 2**16, 2**25
# A product is added to a gradient in blocks of rows, each while it is still in the CPU's cache.
_BLOCK_VALUES, _LEAST_ROWS = 2**20, 1024


def gains(weight: Tensor) -> bool:
    suitable = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS
    return suitable and not torch.is_autocast_enabled("cpu") and _constant_in_graphs()


def linear(input: Tensor, weight: Tensor) -> Tensor:
    """`input @ weight.T`, for any device and dtype."""
    if not gains(weight) or input.dtype != weight.dtype:
        return F.linear(input, weight)
    # Only autograd and the compiler need the operator, which adds 20 microseconds to a call.
    needs_operator = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return (_operator if needs_operator else _product)(input, weight)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not gains(total):
        total.addmm_(left, right)
        return
    rows = max(_LEAST_ROWS, _BLOCK_VALUES // total.shape[1])
    for block, own in zip(total.split(rows), left.split(rows), strict=True):
        block += _product(own, right.T)


@torch.compiler.assume_constant_result
def _constant_in_graphs() -> bool:
    return suits_machine()


@functools.cache
def suits_machine() -> bool:
    return "AuthenticAMD" in cpu_description() and torch.backends.mkldnn.is_available()


def _product(input: Tensor, weight: Tensor) -> Tensor:
    if input.shape[:-1].numel() * weight.numel() < _LEAST_MULTIPLICATIONS:
        output = F.linear(input, weight)
    else:
        limit_kernel_cache()
        # Given a weight with gaps or repeats in its memory, oneDNN multiplies in a plain loop.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        output = torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")
    # If it stayed a view, autograd would not let a model change it in place.
    return output.detach()


@functools.cache
def limit_kernel_cache() -> None:
    """oneDNN would keep 1,024 kernels of almost 1 MB, one for each shape. It reads these at its first use."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "32")


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    input, weight = inputs
    # Only the weight's gradient needs the input, so a frozen layer does not keep it.
    ctx.save_for_backward(input if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    input, weight = ctx.saved_tensors
    to_input = linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
    if input is None:
        return to_input, None
    return to_input, linear(gradient.reshape(-1, len(weight)).T, input.reshape(-1, weight.shape[1]).T)


_operator = torch.library.custom_op("stagerun::linear", _product, mutates_args=())
_operator.register_fake(lambda input, weight: input.new_empty(*input.shape[:-1], len(weight)))
_operator.register_autograd(_backward, setup_context=_save)
