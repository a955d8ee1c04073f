"""A tokenized data set, with random access to its rows."""

import hashlib
from collections.abc import Sequence

import numpy as np

from stagerun.data.encode import Encoder
from stagerun.data.fit import Fit, Tally
from stagerun.data.rows import read_rows
from stagerun.data.samples import Sample


class Corpus:
    def __init__(self, path: str, encoder: Encoder, fit: Fit) -> None:
        self.fit = fit
        self.tally = Tally(fit.limit)
        self._samples = []
        digest = hashlib.sha256()
        for row, sample in encoder.samples(read_rows(path)):
            fit.counted_pieces(sample, row.place, self.tally)
            self._samples.append(sample)
            digest.update(sample.tokens.tobytes() + sample.labelled.tobytes())
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, row: int) -> Sample:
        return self._samples[row]

    def epoch(self, number: int, seed: int | None) -> "Epoch":
        order = np.arange(len(self))
        if seed is not None:
            # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
            np.random.RandomState([seed, number]).shuffle(order)
        return Epoch(self, order)


class Epoch:
    """Its state counts rows and not samples, so it still holds when the budget of a pack changes."""

    def __init__(self, corpus: Corpus, order: np.ndarray) -> None:
        self._corpus = corpus
        self._order = order
        self._read = 0

    def read(self) -> Sequence[Sample] | None:
        if self._read == len(self._order):
            return None
        self._read += 1
        return self._corpus.fit.pieces(self._corpus[int(self._order[self._read - 1])])

    def state(self) -> int:
        return self._read

    def restore(self, state: int) -> None:
        self._read = state

    def replay(self, row: int, start: int, length: int) -> Sequence[Sample]:
        return self._corpus.fit.pieces(self._corpus[row].part(start, length))
