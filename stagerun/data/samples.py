"""A sample is one document's tokens. A pack is several, end to end."""

import base64
import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.images.image import Image, Images, identities, moved, within

SEPARATOR = -1
"""Not a real token. It separates the documents of one row until they are packed."""


@dataclass(frozen=True, eq=False)
class Sample:
    tokens: np.ndarray
    labelled: np.ndarray
    """For each token, whether the model is asked to predict it. The first never is."""
    row: int
    start: int = 0
    """Where in its row's tokens it begins."""
    fields: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    token_fields: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    """Each has a number for each token."""
    group: int | None = field(default=None, kw_only=True)
    """A number that the samples of one group have in common. They always share a pack."""
    images: Images = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def identities(self) -> np.ndarray:
        return identities(self.tokens, self.images)

    def part(self, start: int, length: int) -> "Sample":
        span = slice(start, start + length)
        labelled = self.labelled[span].copy()
        labelled[:1] = False
        token_fields = {name: values[span] for name, values in self.token_fields.items()}
        return replace(
            self,
            tokens=self.tokens[span],
            labelled=labelled,
            start=self.start + start,
            token_fields=token_fields,
            images=moved(within(self.images, start, start + length), -start),
        )

    def without(self, start: int, stop: int) -> "Sample":
        """The tokens before `start`, and those from `stop` on."""
        gone = slice(start, stop)
        labelled = np.delete(self.labelled, gone)
        labelled[:1] = False
        token_fields = {name: np.delete(values, gone) for name, values in self.token_fields.items()}
        images = within(self.images, 0, start) + moved(within(self.images, stop, len(self)), start - stop)
        tokens = np.delete(self.tokens, gone)
        return replace(self, tokens=tokens, labelled=labelled, token_fields=token_fields, images=images)

    def to_json(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"row": self.row, "start": self.start}
        saved["tokens"] = _to_text(self.tokens.astype("<i4"))
        saved["labelled"] = _to_text(np.packbits(self.labelled))
        # A stream's digest is made from this, and stored runs hold it. So empty extras are left out.
        if self.fields:
            saved["fields"] = list(self.fields.items())
        if self.token_fields:
            saved["token_fields"] = [(k, _to_text(v.astype("<f4"))) for k, v in self.token_fields.items()]
        if self.group is not None:
            saved["group"] = self.group
        if self.images:
            saved["images"] = [it.to_json() for it in self.images]
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Sample":
        tokens = _from_text(saved["tokens"], "<i4")
        return cls(
            tokens,
            np.unpackbits(_from_text(saved["labelled"], "u1"), count=len(tokens)).astype(bool),
            saved["row"],
            saved["start"],
            fields=dict(saved.get("fields", ())),
            token_fields={name: _from_text(text, "<f4") for name, text in saved.get("token_fields", ())},
            group=saved.get("group"),
            images=tuple(map(Image.from_json, saved.get("images", ()))),
        )


@dataclass(frozen=True, eq=False)
class Pack:
    tokens: np.ndarray
    labelled: np.ndarray
    lengths: tuple[int, ...]
    rows: tuple[int, ...]
    starts: tuple[int, ...] = field(default=(), kw_only=True)
    """Where in its row each document begins. A user's packer may leave it out, and those below."""
    fields: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    """Each has a number for each document."""
    token_fields: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    groups: tuple[int | None, ...] = field(default=(), kw_only=True)
    images: Images = field(default=(), kw_only=True)
    """Their places count from the pack's start."""

    @classmethod
    def of(cls, pack: "Pack", **more: Any) -> Self:
        """The same documents, as a subclass that has `more` fields."""
        return cls(**{it.name: getattr(pack, it.name) for it in dataclasses.fields(Pack)}, **more)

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

    @property
    def labels_of_documents(self) -> np.ndarray:
        return np.diff(np.append(0, self.labelled.cumsum())[np.cumsum([0, *self.lengths])])

    @property
    def targets(self) -> np.ndarray:
        """What the head's loss gets for each label. A subclass may give a row of numbers."""
        return self.tokens[self.labelled]

    def digests(self, documents: int = 1) -> list[bytes]:
        """One for every so many documents, of all that a model's outputs depend on."""
        ends, found = np.cumsum([0, *self.lengths]), []
        for first in range(0, len(self.lengths), documents):
            start, *between, stop = ends[first : first + documents + 1].tolist()
            places = [it - start for it in between]
            tokens = np.insert(self.tokens[start:stop].astype("<i4"), places, SEPARATOR)
            labelled = np.insert(self.labelled[start:stop], places, False)
            images = "".join(it.digest for it in within(self.images, start, stop)).encode()
            found.append(
                hashlib.blake2b(tokens.tobytes() + labelled.tobytes() + images, digest_size=16).digest()
            )
        return found

    @cached_property
    def sources(self) -> np.ndarray:
        """For each position, itself, or the first whose document has the same tokens up to there."""
        sources, earlier = np.arange(len(self)), list[tuple[bytes, int, int]]()
        tokens = identities(self.tokens, self.images)
        for end, length in zip(itertools.accumulate(self.lengths), self.lengths, strict=True):
            start = end - length
            entry = tokens[start:end].tobytes(), start, end
            # In sorted order, a document has most in common with one of its two neighbours.
            at = bisect.bisect(earlier, entry)
            # It keeps a token of its own, so that no document is empty.
            matches = (
                (common_length(tokens[start : end - 1], tokens[first:last]), first)
                for _, first, last in earlier[max(0, at - 1) : at + 1]
            )
            common, first = max(matches, default=(0, 0))
            sources[start : start + common] = sources[first : first + common]
            earlier.insert(at, entry)
        return sources

    @cached_property
    def repeated_tokens(self) -> int:
        """How many belong to a prefix that an earlier document has too."""
        return int((self.sources != np.arange(len(self))).sum())


@dataclass(frozen=True, eq=False)
class Classified(Pack):
    classes: np.ndarray
    """One for each document."""

    @property
    def label_count(self) -> int:
        return len(self.classes)


class _Fields(dict[str, np.ndarray]):
    """Names the key to set when the user's task asks for a column that the job does not carry."""

    def __init__(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(arrays)
        self._key = key

    def __missing__(self, name: str) -> np.ndarray:
        raise JobError(f"The pack has no field {name!r}. Add that column to {self._key}.")


def join(samples: Sequence[Sample]) -> Pack:
    if len({(frozenset(it.fields), frozenset(it.token_fields)) for it in samples}) > 1:
        raise JobError("The samples of a pack must all have the same fields. Check packing.encoder.")
    names, token_names = (samples[0].fields, samples[0].token_fields) if samples else ((), ())
    fields = {name: np.array([it.fields[name] for it in samples]) for name in names}
    token_fields = {name: np.concatenate([it.token_fields[name] for it in samples]) for name in token_names}
    starts = itertools.accumulate(map(len, samples), initial=0)
    return Pack(
        tokens=np.concatenate([np.empty(0, np.int64), *(sample.tokens for sample in samples)]),
        labelled=np.concatenate([np.empty(0, bool), *(sample.labelled for sample in samples)]),
        lengths=tuple(len(sample) for sample in samples),
        rows=tuple(sample.row for sample in samples),
        starts=tuple(sample.start for sample in samples),
        fields=_Fields("data.fields", fields),
        token_fields=_Fields("data.token_fields", token_fields),
        groups=tuple(sample.group for sample in samples),
        images=tuple(
            it for sample, at in zip(samples, starts, strict=False) for it in moved(sample.images, at)
        ),
    )


def split(pack: Pack) -> list[Sample]:
    """The inverse of `join`."""
    samples = []
    ends = itertools.accumulate(pack.lengths)
    for number, (place, length, end) in enumerate(zip(pack.places, pack.lengths, ends, strict=True)):
        span = slice(end - length, end)
        samples.append(
            Sample(
                pack.tokens[span],
                pack.labelled[span],
                *place,
                fields={name: values[number] for name, values in pack.fields.items()},
                token_fields={name: values[span] for name, values in pack.token_fields.items()},
                group=pack.groups[number] if len(pack.groups) == len(pack.rows) else None,
                images=moved(within(pack.images, span.start, end), -span.start),
            )
        )
    return samples


def in_groups(samples: Iterable[Sample]) -> list[list[Sample]]:
    """A sample that has no group makes one of its own."""
    groups: list[list[Sample]] = []
    for sample in samples:
        if sample.group is not None and groups and groups[-1][0].group == sample.group:
            groups[-1].append(sample)
        else:
            groups.append([sample])
    return groups


def common_length(one: Sequence[Any] | np.ndarray, other: Sequence[Any] | np.ndarray) -> int:
    """Of the prefix that two sequences share."""
    most = min(len(one), len(other))
    if isinstance(one, np.ndarray):
        return int(np.append(one[:most] != other[:most], True).argmax())
    return next((at for at in range(most) if one[at] != other[at]), most)


def _to_text(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _from_text(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


EMPTY = join([])
