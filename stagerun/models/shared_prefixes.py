"""Computes the tokens that documents of a pack begin with in common only once.

The layers run on the pack without the repeats. Attention alone needs whole documents, so its keys and values
are spread back over them. A GPU's kernels need the queries spread too.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stagerun.common.transfer import integers_on


@dataclass(frozen=True)
class SharedPrefixes:
    whole_lengths: tuple[int, ...]
    """The documents' full lengths, and then that of any padding."""
    own_lengths: tuple[int, ...]
    """How many tokens at the end of each are computed."""
    spread: Tensor
    """For each position of the full documents, the index of its computed token."""
    computed: Tensor
    """For each computed token, its position in the full documents."""

    @classmethod
    def of(
        cls, places: np.ndarray, lengths: tuple[int, ...], padding: int, step: int, device: torch.device
    ) -> Self:
        """`places` has each position's computed token. Kernels get a length that is a multiple of `step`."""
        count = places.max() + 1
        spread = np.concatenate([places, count + np.arange(padding)])
        computed = np.unique(spread, return_index=True)[1]
        spare = -len(spread) % step
        lengths = (*lengths, padding + spare) if padding + spare else lengths
        own = tuple(np.diff(np.searchsorted(computed, np.cumsum([0, *lengths]))).tolist())
        spread = np.pad(spread, (0, spare))
        return cls(lengths, own, integers_on(device, spread), integers_on(device, computed))

    def whole(self, states: Tensor) -> Tensor:
        """Both have heads before tokens."""
        return take(states.transpose(1, 2), 1, self.spread).transpose(1, 2)


def take(values: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`index_select`, whose backward pass sums in fp32. In bf16, a sum of many repeats would stop growing."""
    return _Take.apply(values, axis, indices)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, axis: int, indices: Tensor) -> Tensor:
        ctx.shape, ctx.axis, ctx.indices = values.shape, axis, indices
        return values.index_select(axis, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(ctx.axis, ctx.indices, gradient.float()).to(gradient.dtype), None, None


def without_repeats(
    sources: np.ndarray, lengths: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The positions to compute, each position's place among those, and how many each document has."""
    is_first = sources == np.arange(len(sources))
    own = np.add.reduceat(is_first.astype(int), np.cumsum((0, *lengths[:-1])))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[sources], own.tolist()
