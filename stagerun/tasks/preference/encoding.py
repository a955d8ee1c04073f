"""Gives each side of a preference pair the tokens of fine-tuning, and makes the pair fit a pack."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.encode.encoder import Encoded, Encoder
from stagerun.data.encode.fit import Fit, Tally
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape
from stagerun.data.samples import Sample
from stagerun.tasks.preference.packing import is_pair, joined, sides, with_sides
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


class PairEncoder(Encoder):
    """Rows that are not pairs are encoded as usual."""

    def encode(self, rows: Iterable[Row], shape: Shape) -> Iterator[Encoded]:
        if not isinstance(shape, PairShape):
            yield from super().encode(rows, shape)
            return
        ours, theirs = itertools.tee(rows)
        both = super().encode(ours, shape), super().encode(theirs, replace(shape, side=1))
        for chosen, rejected in zip(*both, strict=True):
            tokens, labelled = joined((chosen.tokens, chosen.labelled), (rejected.tokens, rejected.labelled))
            has_labels = chosen.labelled.any() and rejected.labelled.any()
            if not has_labels or np.array_equal(chosen.tokens, rejected.tokens):
                # A corpus counts a row as usable unless it is too long or has no label.
                labelled[:] = False
            yield Encoded(chosen.row, tokens, labelled, chosen.remarks + rejected.remarks)


@dataclass(frozen=True, kw_only=True)
class PairFit(Fit):
    """`limit` is for each side. A sample that is no pair is fitted as usual."""

    budget: int
    """For both sides, and the separator."""

    def pieces(self, sample: Sample) -> list[Sample]:
        return self._fitted(sample)[0] if is_pair(sample) else super().pieces(sample)

    def counted_pieces(self, sample: Sample, place: str, tally: Tally) -> list[Sample]:
        if not is_pair(sample):
            return super().counted_pieces(sample, place, tally)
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
        if not is_pair(sample):
            return super().why_left_out(sample)
        return _REASONS.get(self._fitted(sample)[1], "It is too long.")

    def replayed(self, row: Sample, start: int, length: int) -> Sample:
        """No row is split, so `pieces` makes the same sample of it again."""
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
