"""Rounds trained weights to 16 bits without losing what they have learnt.

Rounding to the nearest value takes a weight back to where it began, unless it has moved by half a step of
that dtype. Stochastic rounding keeps the update on average, so it serves wherever many weights share it.
`benchmarks/export_rounding.py` measures both.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_VALUES_AT_ONCE = 2**20
# Stochastic rounding's error falls with the square root of how many weights round to the farther value.
_ENOUGH_MOVES = 100_000
# A quarter do once updates exceed the dtype's steps. Such large updates are safe even in few weights.
_SHARE_FOR_LARGE_UPDATES = 0.15

Gather = Callable[[tuple[int, int]], list[tuple[int, int]]]
"""Gives every rank's counts."""


class Rounding(NamedTuple):
    dtype: torch.dtype
    is_stochastic: bool = False
    reason: str = ""

    def describe(self) -> str:
        how = ", with stochastic rounding" if self.is_stochastic else ""
        return f"The weights are exported in {NAMES.get(self.dtype, self.dtype)}{how}: {self.reason}."


def choose_rounding(
    usual: torch.dtype, trained: Iterable[Tensor], computed_rounded: bool, gather: Gather
) -> Rounding:
    """`usual` is the source's dtype. `trained` is this rank's share, which is read only as far as needed.

    `computed_rounded` says that the run itself computed with these weights rounded to bf16.
    """
    if usual not in _DROPPED_BITS:
        return Rounding(usual, reason="that is the source's dtype, and it holds all that was learnt")
    if computed_rounded:
        return Rounding(usual, reason="that is the source's dtype, and the run computed in 16 bits too")
    step = 1 << _DROPPED_BITS[usual]
    inexact, distance = map(sum, zip(*gather(_remainders(trained, step)), strict=True))
    if distance / step >= min(_ENOUGH_MOVES, _SHARE_FOR_LARGE_UPDATES * inexact):
        return Rounding(
            usual, True, "that is the source's dtype, and rounding to the nearest would drop small updates"
        )
    return Rounding(
        torch.float32,
        reason=f"the update is too small for the source's {NAMES[usual]}, and in too few weights for "
        "stochastic rounding. Load them in fp32 too, or train for longer",
    )


def rounded_stochastically(tensor: Tensor, dtype: torch.dtype, name: str, start: int = 0) -> Tensor:
    """Seeded by the name, so that every layout rounds alike. A value that `dtype` holds is unchanged.

    For a part of a tensor, `start` is how many values come before it.
    """
    if tensor.dtype != torch.float32 or dtype not in _DROPPED_BITS:
        return tensor.to("cpu", dtype)
    mask, random = (1 << _DROPPED_BITS[dtype]) - 1, np.random.PCG64(zlib.crc32(name.encode()))
    rounded, (chunks, skipped) = torch.empty(tensor.shape, dtype=dtype), divmod(start, _VALUES_AT_ONCE)
    random.advance(chunks * (_VALUES_AT_ONCE // 4 + 1))
    cuts = list(range(_VALUES_AT_ONCE - skipped, tensor.numel(), _VALUES_AT_ONCE))
    for part, room in zip(
        *(it.reshape(-1).tensor_split(cuts) for it in (tensor.detach(), rounded)), strict=True
    ):
        # numpy generates these many times faster than torch does.
        raw = random.random_raw((skipped + len(part)) // 4 + 1).view(np.int16)[skipped : skipped + len(part)]
        bits, skipped = part.cpu().view(torch.int32), 0
        room.copy_(
            torch.from_numpy(raw).int().bitwise_and_(mask).add_(bits).bitwise_and_(~mask).view(torch.float32)
        )
    return rounded


def _remainders(tensors: Iterable[Tensor], step: int) -> tuple[int, int]:
    """How many values 16 bits cannot hold, and their summed distance to those that they can.

    That is in fp32's steps, since integers add up alike on any layout.
    """
    inexact = distance = 0
    for bits in (part for it in tensors if it.dtype == torch.float32 for part in _bits(it)):
        dropped = bits & (step - 1)
        inexact += int(dropped.count_nonzero())
        distance += int(torch.minimum(dropped, step - dropped).sum())
        if distance >= _ENOUGH_MOVES * step:
            break
    return inexact, distance


def _bits(tensor: Tensor) -> Iterable[Tensor]:
    return (part.cpu().view(torch.int32) for part in tensor.detach().reshape(-1).split(_VALUES_AT_ONCE))
