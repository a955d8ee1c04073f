"""Several data sets, whose rows are taken in given shares."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.encode.fit import Tally
from stagerun.data.samples import Sample
from stagerun.data.stream import Stream


@dataclass(frozen=True)
class Mix:
    """Row r of set number s is row `r * len(sets) + s` of the mix."""

    sets: dict[str, Corpus | Stream]
    weights: Sequence[Any] | None = None
    """Without them, an epoch has every row once."""

    @cached_property
    def sizes(self) -> list[int] | None:
        """Each set's rows, or its groups of rows. Those of streams are unknown."""
        corpora = [rows for rows in self.sets.values() if isinstance(rows, Corpus)]
        return [len(corpus.epoch(0, None)) for corpus in corpora] or None

    @cached_property
    def shares(self) -> list[float]:
        weights = self.weights or self.sizes
        assert weights
        return [weight / sum(weights) for weight in weights]

    @cached_property
    def quotas(self) -> list[int] | None:
        """What an epoch takes of each set. It is about as long as all the sets together."""
        sizes = self.sizes
        return [max(1, round(share * sum(sizes))) for share in self.shares] if sizes else None

    @cached_property
    def tally(self) -> Tally:
        """Of an epoch, roughly. For streams only its proportions mean anything."""
        own = [rows.tally for rows in self.sets.values()]
        total = Tally(own[0].limit, sum(it.rows for it in own))
        for tally, share in zip(own, self.shares, strict=True):
            total.tokens += max(1, round(tally.tokens * share * total.rows / tally.rows))
            total.labels += round(tally.labels * share * total.rows / tally.rows)
        return total

    @property
    def digest(self) -> str:
        parts = [[rows.digest for rows in self.sets.values()], [f"{share:.12g}" for share in self.shares]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def describe(self) -> str:
        parts = [f"{name} {share:.1%}" for name, share in zip(self.sets, self.shares, strict=True)]
        if self.quotas and self.sizes:
            passes = [quota / size for quota, size in zip(self.quotas, self.sizes, strict=True)]
            parts = [f"{part} ({it:.3g} passes an epoch)" for part, it in zip(parts, passes, strict=True)]
        return f"The mix, by rows: {', '.join(parts)}"

    def lengths_over(self, budget: int) -> np.ndarray:
        return np.concatenate([rows.lengths_over(budget) for rows in self.sets.values()])

    def place(self, row: int) -> tuple[str, int]:
        row, number = divmod(row, len(self.sets))
        return list(self.sets.values())[number].place(row)

    def epoch(self, number: int, seed: int | None) -> "_MixEpoch":
        return (_ReplayingMixEpoch if self.sizes else _MixEpoch)(self, number, seed)


def interleaved(values: Sequence[np.ndarray]) -> np.ndarray:
    """One array for the rows of a mix, from one for each of its sets."""
    joined = np.zeros((max(map(len, values)), len(values)), values[0].dtype)
    for number, own in enumerate(values):
        joined[: len(own), number] = own
    return joined.ravel()


class _MixEpoch:
    """Each set goes round its own epochs, and carries on where the mix's last epoch left it.

    So a set of which an epoch takes only part is still seen whole, in time. A mix of streams never ends.
    """

    def __init__(self, mix: Mix, number: int, seed: int | None) -> None:
        self._mix, self._sets, self._seed = mix, list(mix.sets.values()), seed
        self._taken, self._rounds = [0] * len(self._sets), [0] * len(self._sets)
        self._sources: list[Any] = [None] * len(self._sets)
        self.refit = self._sets[0].fit.pieces
        for index in range(len(self._sets)):
            if mix.quotas and mix.sizes:
                self._begin(index, *divmod(number * mix.quotas[index], mix.sizes[index]))
            else:
                self._begin(index, 0)

    def read(self) -> Sequence[Sample] | None:
        """From the set that is furthest behind its share, so that every stretch of rows has the shares."""
        quotas, taken = self._mix.quotas, self._taken
        shares: Sequence[float] = quotas or self._mix.shares
        index = min(range(len(taken)), key=lambda it: (taken[it] + 0.5) / shares[it])
        if quotas and taken[index] == quotas[index]:
            return None
        samples = self._sources[index].read()
        if samples is None:
            self._begin(index, self._rounds[index] + 1)
            samples = self._sources[index].read()
        if samples is None:
            raise JobError(f"The set {list(self._mix.sets)[index]!r} of data.mix has no rows.")
        taken[index] += 1
        return [self._renumbered(sample, index) for sample in samples]

    def state(self) -> list[Any]:
        return list(zip(self._taken, self._rounds, [it.state() for it in self._sources], strict=True))

    def restore(self, state: list[Any]) -> None:
        for index, (taken, round, own) in enumerate(state):
            self._taken[index] = taken
            self._begin(index, round, own)

    def _begin(self, index: int, round: int, state: Any = None) -> None:
        # Sets that are translations of each other must not be shuffled into the same order.
        seed = None if self._seed is None else (self._seed + index * 0x9E3779B1) % 2**32
        self._rounds[index], self._sources[index] = round, self._sets[index].epoch(round, seed)
        if state is not None:
            self._sources[index].restore(state)

    def _renumbered(self, sample: Sample, index: int) -> Sample:
        count = len(self._sets)
        group = None if sample.group is None else sample.group * count + index
        return replace(sample, row=sample.row * count + index, group=group)


class _ReplayingMixEpoch(_MixEpoch):
    def replay(self, row: int, start: int, length: int) -> Sample:
        row, index = divmod(row, len(self._sets))
        return self._renumbered(self._sources[index].replay(row, start, length), index)
