"""A tokenized data set, with random access to its rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.encode.cache import CacheEntry
from stagerun.data.encode.fit import Fit, Tally
from stagerun.data.images.rows import ImageRules
from stagerun.data.read.batch_file import RowRequest
from stagerun.data.read.rows import Reader
from stagerun.data.samples import SEPARATOR, Sample


@dataclass(frozen=True)
class Corpus:
    reader: Reader
    stored: CacheEntry
    fit: Fit
    chosen: np.ndarray | None = None
    """Which of the stored rows belong to it, if not all."""
    image_rules: ImageRules | None = None

    def __getitem__(self, row: int) -> Sample:
        stored = self.stored
        start, length, *_ = stored.index[row].item()
        span = slice(start, start + length)
        optional = {name: it for name, it in _by_name(stored.optional_fields, row).items() if it}
        return Sample(
            stored.tokens[span],
            stored.labelled[span],
            row,
            fields={name: float(value) for name, value in (_by_name(stored.fields, row) | optional).items()},
            token_fields=_by_name(stored.token_fields, span),
            group=self.group_around(row).start if self.has_groups else None,
            images=stored.images.of(row).images if stored.images else (),
        )

    def request(self, row: int) -> RowRequest:
        if self.stored.requests is None or self.stored.request_index is None:
            return RowRequest()
        start, end, _ = self.stored.request_index[row].item()
        return RowRequest(*json.loads(self.stored.requests[start:end].tobytes()))

    def why_left_out(self, row: int) -> str:
        of_images = self.stored.images and self.stored.images.of(row).error
        return of_images or self.request(row).error or self.fit.why_left_out(self[row])

    def longest_with_completion(self, max_new_tokens: int) -> int:
        """A request's own limit takes the place of `max_new_tokens`, but counts only within the context."""
        index = self.stored.request_index
        if index is None or not (own := index["max_new_tokens"].astype(np.int64)).any():
            return self.longest + max_new_tokens
        lengths = self.stored.index["length"].clip(max=self.longest).astype(np.int64)
        within = np.minimum(lengths + own, np.maximum(self.fit.context, lengths + 1))
        return int(np.where(own > 0, within, lengths + max_new_tokens).max())

    @property
    def has_groups(self) -> bool:
        return self.stored.groups is not None

    def group_around(self, row: int) -> range:
        """Without data.group, a row is a group of its own."""
        if not self.has_groups:
            return range(row, row + 1)
        number = int(np.searchsorted(self._group_bounds, row, "right"))
        return range(int(self._group_bounds[number - 1]), int(self._group_bounds[number]))

    def check_groups(self, budget: int) -> None:
        if self.stored.groups is None:
            return
        starts = self._group_bounds[:-1]
        _, firsts = np.unique(self.stored.groups[starts], return_index=True)
        if len(repeats := np.delete(starts, firsts)):
            raise JobError(
                f"{self._named(repeats[0])}: this row's group also has rows further up, with others between. "
                "Sort the file by the column of data.group."
            )
        totals = np.add.reduceat(self.stored.index["length"].astype(np.int64), starts)
        for start in starts[totals > budget]:
            rows = self.group_around(int(start))
            pieces = [piece for row in rows for piece in self.fit.pieces(self[row])]
            if len(pieces) > 1 and (total := sum(map(len, pieces))) > budget:
                raise JobError(
                    f"{self._named(start)}: the group that begins here has {total:,} tokens, and must fit "
                    f"into one pack of {budget:,}. Raise data.micro_tokens."
                )

    @property
    def digest(self) -> str:
        return self.stored.digest + ("" if self.chosen is None else f"/{self.tally.rows}")

    @property
    def origin(self) -> tuple[str, str]:
        """The digests of its files, and of its tokenizer."""
        return self.stored.input_digest, self.stored.tokenizer_digest

    @cached_property
    def tally(self) -> Tally:
        """The index has the counts of most rows. Only those that are too long or have no label are read."""
        lengths, labels = self.stored.index["length"], self.stored.index["labels"]
        ours = np.ones(len(lengths), bool) if self.chosen is None else self.chosen
        plain = ours & (lengths <= self.fit.limit) & (labels > 0)
        tally = Tally(
            self.fit.limit, int(plain.sum()), int(lengths.sum(where=plain)), int(labels.sum(where=plain))
        )
        for row in map(int, np.flatnonzero(ours & ~plain)):
            self.fit.counted_pieces(self[row], self._named(row), tally)
        return tally

    @property
    def longest(self) -> int:
        """The most tokens in a sample."""
        lengths, fit = self.stored.index["length"], self.fit
        is_cut = self.tally.outcomes["truncate"] or self.tally.outcomes["split"]
        kept = (lengths <= fit.limit) | bool(is_cut or fit.overlong == "truncate")
        return min(fit.limit, int(lengths.max(where=kept, initial=1)))

    def lengths_over(self, budget: int) -> np.ndarray:
        """The lengths of the samples that have more than `budget` tokens."""
        rows = self.rows()
        rows = rows[self.stored.index["length"][rows] > budget]
        index = self.stored.index[rows]
        is_list = self.stored.tokens[index["start"] + index["length"] - 1] == SEPARATOR
        as_stored = (index["length"] <= self.fit.limit) & ~is_list
        pieces = (len(piece) for row in rows[~as_stored] for piece in self.fit.pieces(self[int(row)]))
        found = np.append(index["length"][as_stored & (index["labels"] > 0)], list(pieces))
        return found[found > budget].astype(np.int64)

    def place(self, row: int) -> tuple[str, int]:
        *_, file, line = self.stored.index[row].item()
        return self.reader.files[file], line

    def rows(self) -> np.ndarray:
        return np.arange(len(self.stored.index)) if self.chosen is None else np.flatnonzero(self.chosen)

    def divide(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The rest, and that fraction. They are the same for every seed, so that runs can be compared."""
        sizes = np.diff(self._group_bounds)
        groups = np.zeros(len(sizes), bool)
        groups[shuffled(np.arange(len(sizes)), 0)[: max(1, round(fraction * len(sizes)))]] = True
        held_out = np.repeat(groups, sizes)
        return replace(self, chosen=~held_out), replace(self, chosen=held_out)

    def in_order(self, rows: range) -> "_CorpusEpoch":
        """`rows` are whole groups."""
        return _CorpusEpoch(self, np.array([row for row in rows if self.group_around(row).start == row]))

    def epoch(self, number: int, seed: int | None) -> "_CorpusEpoch":
        rows = self.rows()
        if self.has_groups:
            rows = np.intersect1d(rows, self._group_bounds, assume_unique=True)
        return _CorpusEpoch(self, rows if seed is None else shuffled(rows, seed, number))

    @cached_property
    def _group_bounds(self) -> np.ndarray:
        """The first row of each group, and then the number of rows."""
        count, groups = len(self.stored.index), self.stored.groups
        if groups is None:
            return np.arange(count + 1)
        return np.concatenate([[0], np.flatnonzero(groups[1:] != groups[:-1]) + 1, [count]])

    def _named(self, row: int) -> str:
        return "{}, line {}".format(*self.place(row))


def _by_name(records: np.ndarray | None, at: int | slice) -> dict[str, Any]:
    if records is None:
        return {}
    return {name: records[name][at] for name in records.dtype.names or ()}


def shuffled(values: np.ndarray, *seed: int) -> np.ndarray:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
    np.random.RandomState(list(seed)).shuffle(values)
    return values


class _CorpusEpoch:
    """`order` has the first row of each group.

    Its state counts groups and not samples, so it still holds when the budget of a pack changes.
    """

    def __init__(self, corpus: Corpus, order: np.ndarray) -> None:
        self._corpus = corpus
        self._order = order
        self._read = 0
        self.refit = corpus.fit.pieces

    def __len__(self) -> int:
        return len(self._order)

    def read(self) -> Sequence[Sample] | None:
        if self._read == len(self._order):
            return None
        self._read += 1
        rows = self._corpus.group_around(int(self._order[self._read - 1]))
        return [piece for row in rows for piece in self.refit(self._corpus[row])]

    def state(self) -> int:
        return self._read

    def restore(self, state: int) -> None:
        self._read = state

    def replay(self, row: int, start: int, length: int) -> Sample:
        return self._corpus.fit.replayed(self._corpus[row], start, length)
