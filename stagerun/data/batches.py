"""The packs of each step. They depend on the data, the seed and the batch keys, never on the layout."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stagerun.data.corpus import Corpus
from stagerun.data.fit import Tally
from stagerun.data.packer import Packer
from stagerun.data.samples import Pack
from stagerun.spec.job import Data


@dataclass(frozen=True)
class Position:
    epoch: int
    packer: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "packer": self.packer}


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]
    position: Position
    """Where the data stands after this batch."""

    @property
    def token_count(self) -> int:
        return sum(map(len, self.packs))

    @property
    def label_count(self) -> int:
        return sum(pack.label_count for pack in self.packs)


@dataclass(frozen=True)
class Feed:
    corpus: Corpus
    data: Data
    seed: int | None
    """With no seed, the rows keep their order."""

    @property
    def digest(self) -> str:
        return self.corpus.digest

    @property
    def tally(self) -> Tally:
        return self.corpus.tally

    def position_from(self, saved: dict[str, Any]) -> Position:
        return Position(**saved)

    def batches(self, size: int, start: Position | None = None, epochs: int | None = 1) -> Iterator[Batch]:
        """Batches of `size` packs. With no count of epochs they never end."""
        for epoch in itertools.islice(itertools.count(), start.epoch if start else 0, epochs):
            packer = Packer(self.data, self.corpus.epoch(epoch, self.seed))
            if start and epoch == start.epoch:
                packer.restore(start.packer)
            while not packer.drained:
                yield Batch([packer.pack() for _ in range(size)], Position(epoch, packer.state()))

    def count_batches(self, size: int, start: Position | None, epochs: int) -> int:
        return sum(1 for _ in self.batches(size, start, epochs))
