"""Fills packs from a buffer of waiting samples."""

from collections.abc import Iterator

from stagerun.data.samples import EMPTY, Pack, Sample, join
from stagerun.data.selectors import tightest
from stagerun.spec.job import Data


class Packer:
    def __init__(self, data: Data, source: Iterator[Sample]) -> None:
        self._data = data
        self._source = source
        self._waiting: list[Sample] = []
        self._costs: list[int] = []
        self._refill()

    @property
    def drained(self) -> bool:
        return not self._waiting

    def pack(self) -> Pack:
        if self.drained:
            return EMPTY
        chosen = tightest(self._costs, self._data.micro_tokens)
        pack = join([self._waiting[index] for index in chosen])
        for index in sorted(chosen, reverse=True):
            del self._waiting[index], self._costs[index]
        self._refill()
        return pack

    def _refill(self) -> None:
        total = sum(self._costs)
        while len(self._waiting) < self._data.buffer_rows or total < self._data.micro_tokens:
            if (sample := next(self._source, None)) is None:
                return
            self._waiting.append(sample)
            self._costs.append(len(sample))
            total += len(sample)
