"""The packs of each step. They depend on the data, the seed and the batch keys, never on the layout."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.packer import Packer
from stagerun.data.samples import Pack
from stagerun.spec.job import Data


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]

    @property
    def token_count(self) -> int:
        return sum(map(len, self.packs))

    @property
    def label_count(self) -> int:
        return sum(pack.label_count for pack in self.packs)


def batches(
    corpus: Corpus, data: Data, size: int, seed: int | None = None, epochs: int | None = 1
) -> Iterator[Batch]:
    """Batches of `size` packs. With no seed the rows keep their order; with no epochs they never end."""
    for epoch in itertools.islice(itertools.count(), epochs):
        order = np.arange(len(corpus))
        if seed is not None:
            # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
            np.random.RandomState([seed, epoch]).shuffle(order)
        packer = Packer(data, (corpus[int(index)] for index in order))
        while not packer.drained:
            yield Batch([packer.pack() for _ in range(size)])
