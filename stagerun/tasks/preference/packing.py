"""A preference pair is one sample until it is packed: the chosen side, a separator, and the rejected side.

So a pair is shuffled, held out, mixed and saved as any row is, and its sides always share a pack.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stagerun.data.samples import SEPARATOR, Sample, SharingPack


def joined(
    chosen: tuple[np.ndarray, np.ndarray], rejected: tuple[np.ndarray, np.ndarray]
) -> list[np.ndarray]:
    """The tokens and the labels of the pair, from those of each side."""
    between = np.array([SEPARATOR], np.int32), np.zeros(1, bool)
    return [np.concatenate(parts) for parts in zip(chosen, between, rejected, strict=True)]


def is_pair(sample: Sample) -> bool:
    return bool((sample.tokens == SEPARATOR).any())


def sides(pair: Sample) -> tuple[Sample, Sample]:
    at = int(np.argmax(pair.tokens == SEPARATOR))
    return pair.part(0, at), pair.part(at + 1, len(pair))


def with_sides(pair: Sample, chosen: Sample, rejected: Sample) -> Sample:
    tokens, labelled = joined((chosen.tokens, chosen.labelled), (rejected.tokens, rejected.labelled))
    return replace(pair, tokens=tokens, labelled=labelled)


@dataclass(frozen=True, eq=False)
class Pairs(SharingPack):
    """Each chosen document is followed by its rejected one."""

    @property
    def label_count(self) -> int:
        return len(self.lengths) // 2

    @cached_property
    def sources(self) -> np.ndarray:
        sources, start = np.arange(len(self)), 0
        for chosen, rejected in zip(self.lengths[::2], self.lengths[1::2], strict=True):
            # The rejected side keeps a token of its own, so that no document is empty.
            second, most = start + chosen, min(chosen, rejected - 1)
            differs = self.tokens[start : start + most] != self.tokens[second : second + most]
            common = int(np.argmax(differs)) if differs.any() else most
            sources[second : second + common] -= chosen
            start = second + rejected
        return sources
