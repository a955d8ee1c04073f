"""The stretches of documents with images that one call of a model's forward computes."""

import itertools
from typing import NamedTuple

import numpy as np

from stagerun.data.samples import Pack, Sample, split


class Segment(NamedTuple):
    document: Sample
    span: range
    """Its tokens that the call computes. Earlier ones are cached, or shared with another document."""
    at: int
    """Where they begin in the call."""
    keys: int
    """Where the document's keys are: its start in its pack, or its slot in the cache."""

    def in_call(self, positions: np.ndarray) -> np.ndarray:
        return positions + (self.at - self.span.start)


class Block(NamedTuple):
    """The placeholder tokens of an image, which in some models all see each other."""

    queries: slice
    """In the call."""
    positions: range
    """Of those in their document. It ends where the block does."""
    keys: int


def segments_of(pack: Pack, computed: tuple[int, ...]) -> list[Segment]:
    """`computed` says how many of each document's last tokens the call has."""
    places = (itertools.accumulate(it, initial=0) for it in (computed, pack.lengths))
    return [
        Segment(document, range(len(document) - count, len(document)), at, start)
        for document, count, at, start in zip(split(pack), computed, *places, strict=False)
        if document.images
    ]


def placeholders(document: Sample, token: int) -> list[np.ndarray]:
    """For each image, the positions that get its features."""
    return [it.start + np.flatnonzero(document.tokens[it.start : it.end] == token) for it in document.images]


def blocks_of(segment: Segment, token: int) -> list[Block]:
    found = []
    for positions in placeholders(segment.document, token):
        for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1):
            own = range(max(segment.span.start, int(run[0])), int(run[-1]) + 1)
            if own and own.start < segment.span.stop:
                assert own.stop <= segment.span.stop, "A call must not end inside an image."
                at = segment.at + own.start - segment.span.start
                found.append(Block(slice(at, at + len(own)), own, segment.keys))
    return found
