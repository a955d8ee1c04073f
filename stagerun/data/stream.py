"""A data set that is tokenized as it is read, and shuffled through a buffer."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stagerun.data.corpus import shuffled
from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.fit import Fit, Tally
from stagerun.data.encode.notes import Notes
from stagerun.data.read.formats.base import FilePosition
from stagerun.data.read.rows import Reader
from stagerun.data.read.shapes import Shape
from stagerun.data.samples import Sample, in_groups
from stagerun.storage.digests import short_hash

_HEAD_ROWS = 1000
# A row's number is unknown without reading all before it. Its file and line identify it instead.
_LINES_IN_A_FILE = 2**40


@dataclass(frozen=True)
class Stream:
    reader: Reader
    shape: Shape
    encoder: Encoder
    fit: Fit
    shuffle_rows: int

    @property
    def head(self) -> list[Sample]:
        """The first rows, from which counts and lengths are estimated before training."""
        return self._head_and_notes[0]

    @property
    def head_notes(self) -> Notes:
        return self._head_and_notes[1]

    @cached_property
    def _head_and_notes(self) -> tuple[list[Sample], Notes]:
        notes = Notes(self.reader.files)
        groups = itertools.chain.from_iterable(
            self.groups(file, FilePosition(), notes) for file in range(len(self.reader.files))
        )
        return [sample for group, _ in itertools.islice(groups, _HEAD_ROWS) for sample in group], notes

    @cached_property
    def tally(self) -> Tally:
        tally = Tally(self.fit.limit)
        for sample in self.head:
            self.counted_pieces(sample, tally)
        return tally

    @cached_property
    def read_so_far(self) -> Tally:
        return Tally(self.fit.limit)

    @cached_property
    def notes_so_far(self) -> Notes:
        return Notes(self.reader.files)

    @property
    def digest(self) -> str:
        """A place in a stream is a byte offset, so its files must not change. A hub address has a commit."""
        files = [file.sampled_digest() for file in self.reader.data_files]
        tokens = [sample.to_json() for sample in self.head]
        limit = self.reader.data.limit
        digest = hashlib.sha256(json.dumps([files, tokens]).encode()).hexdigest()
        return f"{digest}/{limit}" if limit else digest

    def lengths_over(self, budget: int) -> np.ndarray:
        """Of the first rows' samples that have more tokens. Later ones may be longer still."""
        lengths = (len(piece) for sample in self.head for piece in self.fit.pieces(sample))
        return np.array([length for length in lengths if length > budget], np.int64)

    @property
    def origin(self) -> tuple[str, str]:
        """The digests of its files with its first rows' images, and of its tokenizer."""
        files = [file.sampled_digest() for file in self.reader.data_files]
        images = [image.digest for sample in self.head for image in sample.images]
        return short_hash([files, self.reader.data.limit, *images]), self.encoder.tokenizer_digest

    def place(self, row: int) -> tuple[str, int]:
        file, line = divmod(row, _LINES_IN_A_FILE)
        return self.reader.files[file], line

    def groups(
        self, file: int, start: FilePosition, notes: Notes
    ) -> Iterator[tuple[list[Sample], FilePosition]]:
        """Each group's samples, and the place after it. Without data.group, a row is a group of its own."""
        extras = self.shape.extras
        encoded = notes.counting(self.encoder.encode(self.reader.rows_of(file, start), self.shape))
        if extras.group:
            groups = (
                list(group) for _, group in itertools.groupby(encoded, lambda it: extras.group_of(it.row))
            )
        else:
            groups = ([it] for it in encoded)
        for group in groups:
            first, last = group[0].row, group[-1].row
            samples = [
                Sample(
                    tokens,
                    labelled,
                    file * _LINES_IN_A_FILE + row.line,
                    fields=extras.fields_of(row) | extras.optional_fields_of(row),
                    token_fields=extras.token_fields_of(row, len(tokens)),
                    group=file * _LINES_IN_A_FILE + first.line if extras.group else None,
                    images=found.images,
                )
                for row, tokens, labelled, *_, found in group
            ]
            yield samples, last.after

    def counted_pieces(self, sample: Sample, tally: Tally) -> list[Sample]:
        return self.fit.counted_pieces(sample, "{}, line {}".format(*self.place(sample.row)), tally)

    def epoch(self, number: int, seed: int | None) -> "_StreamEpoch":
        return _StreamEpoch(self, number, seed)


class _StreamEpoch:
    def __init__(self, stream: Stream, number: int, seed: int | None) -> None:
        self._stream = stream
        self._seed = (seed, number)
        self._capacity = 1 if seed is None else stream.shuffle_rows
        files = np.arange(len(stream.reader.files))
        self._files = (files if seed is None else shuffled(files, seed, number)).tolist()
        self.refit = stream.fit.pieces
        self.restore({"files_done": 0, "mark": FilePosition(), "draws": 0, "buffer": []})

    def read(self) -> Sequence[Sample] | None:
        buffer = self._buffer
        buffer += itertools.islice(self._ahead, max(0, self._capacity - len(buffer)))
        if not buffer:
            return None
        # Hashing a counter leaves no random generator's state to save.
        self._draws += 1
        choice = hashlib.blake2b(repr((*self._seed, self._draws)).encode(), digest_size=8).digest()
        index = int.from_bytes(choice, "little") % len(buffer)
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        stream = self._stream
        return [piece for it in buffer.pop() for piece in stream.counted_pieces(it, stream.read_so_far)]

    def state(self) -> dict[str, Any]:
        return {
            "files_done": self._files_done,
            "mark": self._mark,
            "draws": self._draws,
            "buffer": list(itertools.chain.from_iterable(self._buffer)),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._files_done: int = state["files_done"]
        self._mark = FilePosition(*state["mark"])
        self._draws: int = state["draws"]
        self._buffer = in_groups(state["buffer"])
        self._ahead = self._unread()

    def _unread(self) -> Iterator[list[Sample]]:
        while self._files_done < len(self._files):
            file = self._files[self._files_done]
            for group, after in self._stream.groups(file, self._mark, self._stream.notes_so_far):
                self._mark = after
                yield group
            self._files_done, self._mark = self._files_done + 1, FilePosition()
