"""Gives each side of a preference pair the tokens of fine-tuning, and makes the pair fit a pack."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stagerun.data.encode.encoder import Encoded, Encoder
from stagerun.data.encode.fit import Fit, Fitted
from stagerun.data.images.processor import RowImages
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape
from stagerun.data.samples import Sample
from stagerun.tasks.preference.packing import is_pair, sides, with_sides
from stagerun.tasks.preference.rows import PairShape

_EQUAL = Fitted([], "left out for having equal sides", "Its sides are equal.")
_EMPTY = Fitted([], "left out for having an empty side", "A side is empty.")
_CUT = Fitted(
    [],
    "left out since truncation leaves a side without labels, or the sides equal",
    "Truncation leaves a side without labels, or the sides equal.",
)


class PairEncoder(Encoder):
    """Rows that are not pairs are encoded as usual."""

    def encode(self, rows: Iterable[Row], shape: Shape) -> Iterator[Encoded]:
        if not isinstance(shape, PairShape):
            yield from super().encode(rows, shape)
            return
        ours, theirs = itertools.tee(rows)
        both = super().encode(ours, shape), super().encode(theirs, replace(shape, side=1))
        for chosen, rejected in zip(*both, strict=True):
            own = [Sample(it.tokens, it.labelled, 0, images=it.images.images) for it in (chosen, rejected)]
            pair = with_sides(own[0], *own)
            if not (chosen.labelled.any() and rejected.labelled.any()) or _are_equal(*own):
                # A corpus counts a row as usable unless it is too long or has no label.
                pair.labelled[:] = False
            images = RowImages(pair.images, chosen.images.files + rejected.images.files)
            yield Encoded(
                chosen.row, pair.tokens, pair.labelled, chosen.remarks + rejected.remarks, images=images
            )


@dataclass(frozen=True, kw_only=True)
class PairFit(Fit):
    """`limit` is for each side. A sample that is no pair is fitted as usual."""

    budget: int
    """For both sides, and the separator."""

    def fitted(self, sample: Sample) -> Fitted:
        """Both sides are cut at one length, the longest at which they fit."""
        if not is_pair(sample):
            return super().fitted(sample)
        chosen, rejected = sides(sample)
        if not sample.labelled.any():
            return _EQUAL if len(chosen) and _are_equal(chosen, rejected) else _EMPTY
        if len(sample) <= self.budget and max(len(chosen), len(rejected)) <= self.limit:
            return Fitted([sample], "whole")
        room = self.budget - 1
        if self.overlong == "error":
            reason = (
                f"the pair's sides have {len(chosen)} and {len(rejected)} tokens. Each may have "
                f"{self.limit}, and both {room}. Set data.overlong to truncate or drop, or raise "
                "data.micro_tokens."
            )
            return Fitted([], "error", reason)
        if self.overlong != "truncate":
            return Fitted([], "drop", "It is too long.")
        length = min(self.limit, max(room // 2, room - min(len(chosen), len(rejected))))
        if not (self.keeps_images(chosen, length) and self.keeps_images(rejected, length)):
            return Fitted([], "drop", "It is too long.")
        chosen, rejected = self.truncated(chosen, length), self.truncated(rejected, length)
        if _are_equal(chosen, rejected) or not (chosen.labelled.any() and rejected.labelled.any()):
            return _CUT
        return Fitted([with_sides(sample, chosen, rejected)], "truncate")

    def replayed(self, row: Sample, start: int, length: int) -> Sample:
        """No row is split, so `pieces` makes the same sample of it again."""
        return row


def _are_equal(chosen: Sample, rejected: Sample) -> bool:
    return np.array_equal(chosen.identities, rejected.identities)
