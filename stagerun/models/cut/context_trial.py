"""The self-check's stand-in for the ranks that divide a pack. One process plays them in turn.

A pass over the whole pack records what attention gets and gives. Then each rank's pass must bring attention
its part of the same inputs, and is answered from the record.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stagerun.models.context_parallel import Attend, Context

MIXES_TOKENS = "it mixes tokens outside attention, or its attention has parts that need a whole document"


class _Alone(NamedTuple):
    rank: int
    size: int

    def __call__(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        raise NotImplementedError


class Replayed(Context):
    def __init__(
        self, rank: int, size: int, record: list[list[Tensor]], are_close: Callable[..., bool]
    ) -> None:
        """With a `size` of 1 it fills the record."""
        super().__init__(_Alone(rank, size))  # type: ignore[arg-type]
        self._record, self._calls, self._are_close = record, iter(record), are_close

    def whole(self, own: Tensor, positions: np.ndarray | None = None) -> Tensor:
        return own

    def attend(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if self.size == 1:
            self._record.append([query, key, value, attend(query, key, value, sinks)])
            return self._record[-1][-1]
        (*inputs, output), own = next(self._calls), slice(self.rank, None, self.size)
        if not all(map(self._are_close, (query, key, value), (it[:, :, own] for it in inputs))):
            raise ValueError(MIXES_TOKENS)
        return output[:, own].contiguous()
