"""Gives each side of a preference pair the tokens of fine-tuning, and makes the pair fit a pack."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.fit import Fit, Tally
from stagerun.data.encode.notes import Notes
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape
from stagerun.data.samples import Sample
from stagerun.tasks.preference.packing import joined, sides, with_sides
from stagerun.tasks.preference.rows import PairShape

# Outcomes of a pair's own, as a tally prints them.
_EQUAL = "left out for having equal sides"
_EMPTY = "left out for having an empty side"
_CUT = "left out since truncation leaves a side without labels, or the sides equal"
_REASONS = {
    _EQUAL: "Its sides are equal.",
    _EMPTY: "A side is empty.",
    _CUT: "Truncation leaves a side without labels, or the sides equal.",
}


@dataclass
class _Remarks(Notes):
    """Holds both sides' remarks, so that a row counts once."""

    latest: list[str] = field(default_factory=list)

    def add(self, row: Row, remarks: Iterable[str]) -> None:
        self.latest += remarks


@dataclass(frozen=True)
class PairEncoder(Encoder):
    def encode(
        self, rows: Iterable[Row], shape: Shape, notes: Notes
    ) -> Iterator[tuple[Row, np.ndarray, np.ndarray]]:
        assert isinstance(shape, PairShape)
        remarks, (ours, theirs) = _Remarks([]), itertools.tee(rows)
        chosen = super().encode(ours, shape, remarks)
        rejected = super().encode(theirs, replace(shape, side=1), remarks)
        for first, second in zip(chosen, rejected, strict=True):
            notes.add(first[0], remarks.latest)
            remarks.latest.clear()
            tokens, labelled = joined(first[1:], second[1:])
            if np.array_equal(first[1], second[1]) or not (first[2].any() and second[2].any()):
                # A corpus looks only at the rows that are too long, or have no labels.
                labelled[:] = False
            yield first[0], tokens, labelled


@dataclass(frozen=True, kw_only=True)
class PairFit(Fit):
    """`limit` is for each side."""

    budget: int
    """For both sides, and the separator."""

    def pieces(self, sample: Sample) -> list[Sample]:
        return self._fitted(sample)[0]

    def counted_pieces(self, sample: Sample, place: str, tally: Tally) -> list[Sample]:
        pieces, outcome = self._fitted(sample)
        if outcome == "error":
            chosen, rejected = map(len, sides(sample))
            raise JobError(
                f"{place}: the pair's sides have {chosen} and {rejected} tokens. Each may have "
                f"{self.limit}, and both {self.budget - 1}. Set data.overlong to truncate or drop, or "
                "raise data.micro_tokens."
            )
        tally.add(pieces, outcome)
        return pieces

    def why_left_out(self, sample: Sample) -> str:
        return _REASONS.get(self._fitted(sample)[1], "It is too long.")

    def replayed(self, row: Sample, start: int, length: int) -> Sample:
        return row

    def _fitted(self, pair: Sample) -> tuple[list[Sample], str]:
        """Both sides are cut at one length, the longest at which they fit."""
        chosen, rejected = sides(pair)
        if not pair.labelled.any():
            return [], _EQUAL if len(chosen) and _are_equal(chosen, rejected) else _EMPTY
        if len(pair) <= self.budget and max(len(chosen), len(rejected)) <= self.limit:
            return [pair], "whole"
        if self.overlong != "truncate":
            return [], "error" if self.overlong == "error" else "drop"
        room = self.budget - 1
        length = min(self.limit, max(room // 2, room - min(len(chosen), len(rejected))))
        chosen, rejected = self.truncated(chosen, length), self.truncated(rejected, length)
        if _are_equal(chosen, rejected) or not (chosen.labelled.any() and rejected.labelled.any()):
            return [], _CUT
        return [with_sides(pair, chosen, rejected)], "truncate"


def _are_equal(chosen: Sample, rejected: Sample) -> bool:
    return np.array_equal(chosen.tokens, rejected.tokens)
