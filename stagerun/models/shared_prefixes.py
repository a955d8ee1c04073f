"""Computes the tokens that documents of a pack begin with in common only once.

The layers run on the pack without the repeats. Attention alone needs whole documents, so its queries, keys
and values are spread back over them, and only the outputs that are no repeats go on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from stagerun.common.transfer import integers_on


@dataclass(frozen=True)
class SharedPrefixes:
    whole_lengths: tuple[int, ...]
    """The documents' full lengths, and then that of any padding."""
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
        return cls(lengths, integers_on(device, np.pad(spread, (0, spare))), integers_on(device, computed))

    def attend(self, kernel: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The inputs have heads before tokens, and the output has tokens first."""
        whole = (it.transpose(1, 2).index_select(1, self.spread).transpose(1, 2) for it in inputs)
        return kernel(*whole).index_select(1, self.computed)


def without_repeats(
    sources: np.ndarray, lengths: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The positions to compute, each position's place among those, and how many each document has."""
    is_first = sources == np.arange(len(sources))
    own = np.add.reduceat(is_first.astype(int), np.cumsum((0, *lengths[:-1])))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[sources], own.tolist()
