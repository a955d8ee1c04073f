"""A quantized weight in a checkpoint, under the name that the plain weight would have there."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.models.quantization.packed import BY_COLUMN, PackedWeight
from stagerun.models.quantization.settings import WHOLE

Tensors = dict[str, Any]
"""A checkpoint's tensors, by key. Each is read only when it is indexed."""
Read = Callable[[], PackedWeight]


@dataclass(frozen=True)
class StoredWeight:
    """Indexing it dequantizes it, so transformers' loader can treat it as a plain tensor."""

    name: str
    read: Read
    is_linear: bool = False
    """Whether it is stored output by input, even where the model's own weight is the transpose."""
    read_some: Callable[[slice, int], PackedWeight] | None = None
    """Reads only these of so many matrices, for a stack whose stored parts are no stacks themselves."""

    def __getitem__(self, index: Any) -> Tensor:
        return self.packed().unpack_in_blocks(torch.float32)[index]

    @property
    def shape(self) -> torch.Size:
        return self.packed().shape

    def transposed(self) -> "StoredWeight":
        return StoredWeight(self.name, lambda: self.read().transposed())

    def packed(self) -> PackedWeight:
        try:
            weight = self.read()
            weight.check()
        except (ValueError, RuntimeError, LookupError, ZeroDivisionError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise JobError(f"{self.name} is not stored as its config says: {cause}.") from None
        return weight


class UnlikeParts(Exception):
    """The matrices of one fused weight are quantized in different ways."""


def joined(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Concatenates their rows."""
    first = weights[0]
    if len(weights) == 1:
        return first
    for weight in weights:
        _require_alike(weight, first)
        shared = (
            torch.equal(part, first.parts[name]) for name, part in weight.parts.items() if name in BY_COLUMN
        )
        if weight.encoding.transposed or not all(shared):
            raise UnlikeParts
    parts = {
        name: part if name in BY_COLUMN else torch.cat([weight.parts[name] for weight in weights], -2)
        for name, part in first.parts.items()
    }
    return PackedWeight(first.encoding, parts)


def stacked(weights: Iterable[PackedWeight], count: int) -> PackedWeight:
    """Stacks them. Each is copied in before the next is read, so no layer is in memory twice."""
    stack = None
    for number, weight in enumerate(weights):
        if stack is None:
            room = {name: part.new_empty(count, *part.shape) for name, part in weight.parts.items()}
            stack = PackedWeight(weight.encoding, room)
        _require_alike(weight, stack)
        if weight.shape != stack.shape[1:]:
            raise UnlikeParts
        for name, part in weight.parts.items():
            stack.parts[name][number] = part
    assert stack
    return stack


def scales_by_row(
    scales: Tensor, shape: Sequence[int], blocks: Iterable[tuple[int, int]]
) -> tuple[Tensor, int]:
    """A grid of scales with a copy for each row, and how many columns share one.

    The grid alone cannot tell a block's size, since the last block may be shorter. So the stated sizes come
    first.
    """
    *stack, rows, columns = shape
    if scales.numel() == math.prod(stack):
        scales = scales.reshape(*stack, 1, 1)
    elif scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(*stack, 1, 1)
    elif scales.ndim == len(shape) - 1:
        scales = scales[..., None]
    grid = tuple(scales.shape[-2:])
    for block in [*blocks, (rows // grid[0], columns // grid[1])]:
        height, width = (
            whole if side == WHOLE else side for side, whole in zip(block, (rows, columns), strict=True)
        )
        if min(height, width) > 0 and grid == (-(-rows // height), -(-columns // width)):
            return scales[..., torch.arange(rows) // height, :], min(width, columns)
    raise ValueError(f"scales of the shape {list(scales.shape)} fit no block of its {list(shape)} values")


def require_matrices(found: int, expected: int | None) -> None:
    """A reader of some matrices would not notice that others are spare."""
    if expected not in (None, found):
        raise ValueError(f"it has {found} experts, not {expected}")


def take(tensors: Tensors, key: str, model: str) -> Any:
    if key not in tensors:
        raise JobError(f"The weights of {model} lack {key}.")
    return tensors.pop(key)


def _require_alike(weight: PackedWeight, other: PackedWeight) -> None:
    kinds = [{name: part.dtype for name, part in it.parts.items()} for it in (weight, other)]
    if weight.encoding != other.encoding or kinds[0] != kinds[1]:
        raise UnlikeParts
