"""Products with a packed weight. They unpack a block at a time, and again in the backward pass."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stagerun.common.transfer import integers_on
from stagerun.models.kernels import onednn_linear
from stagerun.models.kernels.grouped import grouped_matmul
from stagerun.models.quantization import few_rows, hadamard, int8, on_gpu
from stagerun.models.quantization.packed import PackedWeight

Fetch = Callable[[], PackedWeight]
"""Returns the weight, outputs by inputs. Each pass calls it again, since FSDP swaps parameters."""


def linear(input: Tensor, fetch: Fetch) -> Tensor:
    if torch.compiler.is_compiling():
        # The compiler would merge the two unpackings, and keep the result.
        return F.linear(input, checkpoint(lambda: fetch().unpack(input.dtype), use_reentrant=False))
    if not torch.is_grad_enabled() and few_rows.applies(input, weight := fetch(), input.shape[:-1].numel()):
        return few_rows.multiply(input, weight)
    return _Product.apply(input, fetch, None)


def grouped_linear(input: Tensor, fetch: Fetch, ends: Tensor, counts: Callable[[], list[int]]) -> Tensor:
    """The weight is a stack. `ends` has where each matrix's rows of the input end, and `counts` how many."""
    if not torch.is_grad_enabled() and few_rows.applies(input, weight := fetch(), len(input)):
        return few_rows.multiply(input, weight, ends)
    return _Product.apply(input, fetch, counts())


def rotated_linear(input: Tensor, fetch: Fetch) -> Tensor:
    """For the weights of int8.py."""
    if int8.multiplies(weight := fetch()):
        if torch.is_grad_enabled():
            # The trial of the backward pass's kernel must not wait for that pass.
            on_gpu.unpacks(int8.unrotated(weight), input.dtype)
        return _Int8Product.apply(input, fetch)
    return linear(hadamard.rotated(input), lambda: int8.unrotated(fetch()))


class _Int8Product(torch.autograd.Function):
    """The gradient passes straight through the rounding of the input, and is not itself rounded."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, fetch: Fetch) -> Tensor:
        ctx.fetch = fetch
        return int8.multiply(input, fetch())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight = int8.unrotated(ctx.fetch()).transposed()
        return hadamard.rotated(_multiply(gradient.contiguous(), weight, None)), None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, fetch: Fetch, counts: list[int] | None) -> Tensor:
        ctx.fetch, ctx.counts = fetch, counts
        return _multiply(input, fetch(), counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradient.contiguous(), ctx.fetch().transposed(), ctx.counts), None, None


def _multiply(input: Tensor, weight: PackedWeight, counts: list[int] | None) -> Tensor:
    if counts is not None:
        return _joined(_by_matrix(input, weight, counts), input.new_empty(len(input), weight.shape[1]), 0)
    blocks = (on_gpu.unpack(block, input.dtype) for block in weight.blocks_of_rows())
    if not weight.encoding.transposed:
        outputs = (onednn_linear.linear(input, block) for block in blocks)
        return _joined(outputs, input.new_empty(*input.shape[:-1], weight.shape[0]), -1)
    total, start = None, 0
    for block in blocks:
        product = onednn_linear.linear(input[..., start : (start := start + len(block))], block.T)
        total = product if total is None else total.float().add_(product)
    assert total is not None
    return total.to(input.dtype)


def _joined(parts: Iterator[Tensor], room: Tensor, axis: int) -> Tensor:
    """Concatenates into `room`. Keeping the parts for `torch.cat` would fragment the freed memory."""
    start = 0
    for part in parts:
        if part.shape == room.shape:
            return part
        room.narrow(axis, start, part.shape[axis]).copy_(part)
        start += part.shape[axis]
    return room


def _by_matrix(input: Tensor, stack: PackedWeight, counts: list[int]) -> Iterator[Tensor]:
    """Small matrices are unpacked several at a time, and those with no rows not at all."""
    used = [number for number, count in enumerate(counts) if count]
    at_once, start = max(1, stack.values_at_once // stack.shape[1:].numel()), 0
    for first in range(0, len(used), at_once):
        numbers = used[first : first + at_once]
        ends = list(itertools.accumulate(counts[number] for number in numbers))
        rows = input[start : (start := start + ends[-1])]
        if len(numbers) == 1:
            yield _multiply(rows, stack.matrices(numbers[0]), None)
        else:
            weights = on_gpu.unpack(stack.matrices(integers_on(input.device, numbers)), input.dtype)
            yield grouped_matmul(rows, weights.mT, integers_on(input.device, ends, torch.int32))
