"""An image among a document's tokens. Its pixels are read only where the vision tower runs."""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_DIGITS_IN_AN_ID = 15
_RUN = re.compile(r"([<\[][^<>\[\]]{1,30}[>\]])\1{3,}")


class Image(NamedTuple):
    digest: str
    """The SHA-256 of its file."""
    start: int
    length: int
    """From its first placeholder token to its last, with any separators between them."""
    grid: tuple[int, ...]
    """Its patches in time, height and width, for models whose positions have several axes."""
    values: int
    """How many numbers the processor makes of it, by which the planner sizes the tower's work."""
    source: str | bytes | memoryview
    """A local path, or the file's bytes."""

    @property
    def end(self) -> int:
        return self.start + self.length

    def to_json(self) -> list[Any]:
        is_path = isinstance(self.source, str)
        return [*self[:-1], is_path, self.source if is_path else base64.b64encode(self.source).decode()]  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Image":
        digest, start, length, grid, values, is_path, source = saved
        return cls(
            digest, start, length, tuple(grid), values, source if is_path else base64.b64decode(source)
        )


Images = tuple[Image, ...]


def moved(images: Iterable[Image], by: int) -> Images:
    return tuple(it._replace(start=it.start + by) for it in images)


def within(images: Iterable[Image], start: int, stop: int) -> Images:
    """Those that lie wholly in this stretch of tokens."""
    return tuple(it for it in images if start <= it.start and it.end <= stop)


def without_sources(images: Iterable[Image]) -> Images:
    """For ranks that read no pixels."""
    return tuple(it._replace(source="") for it in images)


def identities(tokens: np.ndarray | Sequence[int], images: Images) -> np.ndarray:
    """The tokens, with a negative number of its own for each image. Only equal ones may share a prefix."""
    found = np.array(tokens, np.int64) if images else np.asarray(tokens, np.int64)
    for image in images:
        found[image.start : image.end] = -2 - int(image.digest[:_DIGITS_IN_AN_ID], 16)
    return found


def with_runs_counted(text: str) -> str:
    """For display: a run of placeholder tokens becomes one, with its count."""
    return _RUN.sub(lambda run: f"{run[1]}\u00d7{len(run[0]) // len(run[1])}", text)
