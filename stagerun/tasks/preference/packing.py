"""A preference pair is one sample until it is packed: the chosen side, a separator, and the rejected side.

So a pair is shuffled, held out, mixed and saved as any row is, and its sides always share a pack.
"""

from dataclasses import dataclass, replace

import numpy as np

from stagerun.data.images.image import moved
from stagerun.data.samples import SEPARATOR, Pack, Sample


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
    images = chosen.images + moved(rejected.images, len(chosen) + 1)
    return replace(pair, tokens=tokens, labelled=labelled, images=images)


@dataclass(frozen=True, eq=False)
class Pairs(Pack):
    """Each chosen document is followed by its rejected one."""

    @property
    def label_count(self) -> int:
        return len(self.lengths) // 2
