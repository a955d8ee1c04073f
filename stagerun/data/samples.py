"""A sample is one document's tokens. A pack is several, end to end."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    tokens: np.ndarray
    labelled: np.ndarray
    """For each token, whether the model is asked to predict it. The first never is."""
    row: int
    start: int = 0
    """Where in its row's tokens it begins."""

    def __len__(self) -> int:
        return len(self.tokens)

    def part(self, start: int, length: int) -> "Sample":
        labelled = self.labelled[start : start + length].copy()
        labelled[:1] = False
        return Sample(self.tokens[start : start + length], labelled, self.row, self.start + start)

    def to_json(self) -> dict[str, Any]:
        tokens, labelled = self.tokens.astype("<i4"), np.packbits(self.labelled)
        arrays = {"tokens": tokens.tobytes(), "labelled": labelled.tobytes()}
        return {"row": self.row, "start": self.start} | {
            k: base64.b64encode(v).decode() for k, v in arrays.items()
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Sample":
        tokens = np.frombuffer(base64.b64decode(saved["tokens"]), "<i4")
        bits = np.frombuffer(base64.b64decode(saved["labelled"]), np.uint8)
        return cls(tokens, np.unpackbits(bits, count=len(tokens)).astype(bool), saved["row"], saved["start"])


@dataclass(frozen=True, eq=False)
class Pack:
    tokens: np.ndarray
    labelled: np.ndarray
    lengths: tuple[int, ...]
    rows: tuple[int, ...]
    starts: tuple[int, ...] = field(default=(), kw_only=True)
    """Where in its row each document begins. A user's packer may leave it out."""

    @property
    def places(self) -> list[tuple[int, int]]:
        """Each document's row and start."""
        known = len(self.starts) == len(self.rows)
        return list(zip(self.rows, self.starts if known else [0] * len(self.rows), strict=True))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def label_count(self) -> int:
        return int(self.labelled.sum())


@dataclass(frozen=True, eq=False)
class Classified(Pack):
    classes: np.ndarray
    """One for each document."""

    @property
    def label_count(self) -> int:
        return len(self.classes)


def join(samples: Sequence[Sample]) -> Pack:
    return Pack(
        tokens=np.concatenate([np.empty(0, np.int64), *(sample.tokens for sample in samples)]),
        labelled=np.concatenate([np.empty(0, bool), *(sample.labelled for sample in samples)]),
        lengths=tuple(len(sample) for sample in samples),
        rows=tuple(sample.row for sample in samples),
        starts=tuple(sample.start for sample in samples),
    )


EMPTY = join([])
