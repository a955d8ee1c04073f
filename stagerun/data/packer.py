"""Fills packs from a buffer of waiting samples."""

from typing import Any

from stagerun.data.corpus import Epoch
from stagerun.data.samples import EMPTY, Pack, Sample, join
from stagerun.data.selectors import tightest
from stagerun.spec.job import Data


class Packer:
    def __init__(self, data: Data, source: Epoch) -> None:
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

    def state(self) -> dict[str, Any]:
        indices = [(sample.row, sample.start, len(sample)) for sample in self._waiting]
        return {"source": self._source.state(), "indices": indices}

    def restore(self, state: dict[str, Any]) -> None:
        self._source.restore(state["source"])
        self._waiting = [sample for index in state["indices"] for sample in self._source.replay(*index)]
        self._costs = list(map(len, self._waiting))
        self._refill()

    def _refill(self) -> None:
        total = sum(self._costs)
        while len(self._waiting) < self._data.buffer_rows or total < self._data.micro_tokens:
            if (samples := self._source.read()) is None:
                return
            self._waiting += samples
            self._costs += map(len, samples)
            total += sum(map(len, samples))
