"""The packs of each step. They depend on the data, the seed and the batch keys, never on the layout."""

import contextlib
import hashlib
import itertools
import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.encode.fit import holds_list
from stagerun.data.images.files import without_bytes
from stagerun.data.mix import Mix
from stagerun.data.pack.hooks import Packing
from stagerun.data.pack.packer import Packer
from stagerun.data.read.rows import Row
from stagerun.data.samples import EMPTY, Classified, Pack, Sample
from stagerun.data.stream import Stream
from stagerun.spec.job import Job
from stagerun.storage.digests import short_hash

if TYPE_CHECKING:
    from stagerun.data.row_format import RowFormat

T = TypeVar("T")
Rows = Corpus | Stream | Mix
# A pack with room for fewer rows of the mean length is hard to fill.
_LEAST_ROWS = 3
# The most short packs that take the place of one, however large data.micro_tokens is.
_MOST_PARTS = 64
# More than any rank holds at once.
_MOST_LONG_PACKS = 4096
_ROWS_SAMPLED = 512


@dataclass(frozen=True)
class Position:
    epoch: int
    packer: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps({"epoch": self.epoch, "packer": self.packer}, default=Sample.to_json))

    def with_whole_rows(self, budget: int) -> Self:
        """For rows whose tokens have changed: one that waited whole still does, whatever its new length."""
        if "indices" not in self.packer:
            return self
        indices = [
            (row, start, length if start or length >= budget else sys.maxsize)
            for row, start, length in self.packer["indices"]
        ]
        return replace(self, packer=self.packer | {"indices": indices})

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(
            **json.loads(
                json.dumps(saved), object_hook=lambda it: Sample.from_json(it) if "tokens" in it else it
            )
        )


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]
    position: Position
    """Where the data stands after this batch, however far ahead the packer has run."""
    ends_epoch: bool = False
    """Known only with train.eval_every=epoch, since a stream must read on to tell."""

    @property
    def token_count(self) -> int:
        return sum(map(len, self.packs))

    @property
    def label_count(self) -> int:
        return sum(pack.label_count for pack in self.packs)


@dataclass(frozen=True)
class Feed:
    rows: Rows
    job: Job
    packing: Packing
    seed: int | None
    """With no seed, the rows keep their order."""
    format: "RowFormat"
    classes: np.ndarray | None = None
    """For training a classifier: each row's."""
    short_budget: int | None = None
    """For `stretches`: the tokens in a pack, if fewer than data.micro_tokens."""
    held_out: "Feed | None" = None
    """The rows that the same ranks evaluate on, for which the planner must leave room."""

    @property
    def rows_per_step(self) -> int | None:
        """For a subclass whose steps take a number of rows, and not of packs."""
        return None

    def long_packs(self) -> list[int]:
        """The tokens of each sample that is over data.micro_tokens, the largest first."""
        return largest_first(self.rows.lengths_over(self.job.data.micro_tokens))

    def long_held_out(self) -> list[int]:
        """Held-out prompts are only generated from, which takes no packs."""
        return self.held_out.long_packs() if self.held_out and self.format.needs != "prompt" else []

    def sets(self) -> dict[str, Self]:
        """Each set of a mix by itself. Any other data is one set, which has no name."""
        if not isinstance(self.rows, Mix):
            return {"": self}
        count = len(self.rows.sets)
        return {
            name: replace(self, rows=rows, classes=None if self.classes is None else self.classes[n::count])
            for n, (name, rows) in enumerate(self.rows.sets.items())
        }

    def first_samples(self) -> Iterator[Sample]:
        """Of a single set, for estimates."""
        if isinstance(rows := self.rows, Stream):
            # Reading its epoch would count the rows as trained on.
            return (piece for sample in rows.head for piece in rows.fit.pieces(sample))
        return itertools.chain.from_iterable(iter(rows.epoch(0, self.seed).read, None))

    def pixel_values_for_a_token(self) -> float:
        """An estimate of the vision tower's input, for each token of the rows."""
        some = self._some_samples()
        values = {image.digest: image.values for it in some for image in it.images}
        return sum(values.values()) / max(1, sum(map(len, some)))

    def document_tokens(self) -> float:
        """An estimate of the length of the document that a token is in."""
        lengths = list(map(len, self._some_samples()))
        return sum(it**2 for it in lengths) / max(1, sum(lengths))

    def _some_samples(self) -> list[Sample]:
        return [
            it for own in self.sets().values() for it in itertools.islice(own.first_samples(), _ROWS_SAMPLED)
        ]

    def in_short_packs(self, least: int, step: int) -> Self:
        """With packs as near to `least` tokens as the rows allow, in multiples of `step`."""
        corpus, usual = self.rows, self.job.data.micro_tokens
        assert isinstance(corpus, Corpus)
        needed = max(least, corpus.longest, _LEAST_ROWS * corpus.tally.tokens // max(1, corpus.tally.rows))
        budget = -(-needed // step) * step
        # The user's own packing functions, and groups, may count on the usual budget.
        if 2 * budget > usual or self.packing != Packing() or corpus.has_groups:
            return self
        return replace(self, short_budget=budget)

    def batches(self, size: int, start: Position | None = None, epochs: int | None = 1) -> Iterator[Batch]:
        """Batches of `size` packs. With no count of epochs they never end."""
        for epoch, packer, chosen in self._selections(size, start, epochs):
            position = Position(epoch, packer.state())
            yield Batch(
                self._packs(chosen), position, self.job.train.eval_every == "epoch" and packer.drained
            )

    def stretches(self, size: int, rows: range) -> Iterator[tuple[range, list[Batch]]]:
        """Consecutive rows that nearly always fit into one batch, each time with their batches.

        A batch has `size` packs, or as many short ones as would fit into those.
        """
        corpus, budget = self.rows, self.short_budget or self.job.data.micro_tokens
        assert isinstance(corpus, Corpus)
        # A group runs whole, even if an earlier job has written some of its results.
        start = corpus.group_around(rows.start).start if rows else rows.start
        parts = min(self.job.data.micro_tokens // budget, _MOST_PARTS)
        # One pack is spare, since the last of a stretch have few rows to choose from.
        room, size = max(1, size - 1) * parts * budget, size * parts
        most = min(corpus.fit.limit, self.job.data.micro_tokens)
        while start < rows.stop:
            lengths = corpus.stored.index["length"][start : min(rows.stop, start + room)]
            sizes = lengths if corpus.fit.overlong == "split" else lengths.clip(max=most)
            count = max(1, int(np.searchsorted(sizes.cumsum(), room, "right")))
            stretch = range(start, corpus.group_around(start + count - 1).stop)
            packer = Packer(corpus.in_order(stretch), budget, self.job.data.buffer_rows, self.packing)
            batches = []
            while not packer.drained:
                batches.append(Batch(self._packs(_take(packer, size)), Position(0, {})))
            yield stretch, batches
            start = stretch.stop

    def count_batches(self, size: int, start: Position | None, epochs: int) -> int:
        return sum(1 for _ in self._selections(size, start, epochs))

    def digests(self, training: bool) -> dict[str, str]:
        """For run.json."""
        inputs, tokenizers = zip(*(rows.origin for rows in self._sources), strict=True)
        rows = self.rows
        found = {"tokens": rows.digest, "input": short_hash(inputs), "tokenizer": short_hash(tokenizers)}
        if self.classes is not None:
            found["tokens"] += f"/{hashlib.sha256(self.classes.tobytes()).hexdigest()}"
        if not training and isinstance(rows, Corpus):
            # The limit on a row matters to the results only if some row is over it.
            found["limit"] = str(rows.fit.limit if rows.tally.overlong else 0)
        return found

    @property
    def files(self) -> list[str]:
        return [file for rows in self._sources for file in rows.reader.files]

    @property
    def _sources(self) -> list[Corpus | Stream]:
        return list(self.rows.sets.values()) if isinstance(self.rows, Mix) else [self.rows]

    @property
    def is_batch_file(self) -> bool:
        return isinstance(self.rows, Corpus) and self.rows.stored.is_batch_file

    @property
    def row_count(self) -> int:
        return self.rows.tally.rows

    @property
    def labelled_share(self) -> float:
        """The share of tokens that need the output head, if completions reach half their limit."""
        tally = self.rows.tally
        if self.format.needs != "prompt":
            return tally.labels / tally.tokens
        new = tally.rows * self.job.infer.max_new_tokens / 2
        return new / (new + tally.tokens)

    def check(self, start: Position | None) -> None:
        self.packer_at(start.epoch if start else 0, start.packer if start else None)

    def contents(self, pack: Pack) -> Pack:
        """What a task gets."""
        if self.classes is None:
            return self.format.contents(pack)
        return Classified.of(pack, classes=self.classes[list(pack.rows)])

    def inputs(self) -> Iterator[dict[str, Any]]:
        assert isinstance(self.rows, Corpus)
        cells = (row.cells for row in self.rows.reader.rows())
        return map(without_bytes, cells) if self.rows.stored.images else cells

    def rows_in_use(self) -> Iterator[Row]:
        """As their files have them, without those that are held out."""
        for corpus in self._sources:
            assert isinstance(corpus, Corpus)
            rows = corpus.reader.rows()
            yield from rows if corpus.chosen is None else itertools.compress(rows, corpus.chosen)

    def marks(self, row: int) -> dict[str, Any]:
        """Further fields of a row's result."""
        assert isinstance(self.rows, Corpus)
        fit = self.rows.fit
        outcome = fit.outcome(self.rows[row])
        if outcome == "split" and fit.overlong == "auto":
            return {"split": True}
        return {"truncated": True} if outcome == "truncate" else {}

    def holds_list(self, row: int) -> bool:
        """Whether the row has a result for each of several texts."""
        return self.format.needs == "text" and isinstance(self.rows, Corpus) and holds_list(self.rows[row])

    def why_left_out(self, row: int) -> str:
        assert isinstance(self.rows, Corpus)
        return self.rows.why_left_out(row)

    def packer_at(self, epoch: int, state: dict[str, Any] | None = None) -> Packer:
        data, source = self.job.data, self.rows.epoch(epoch, self.seed)
        packer = Packer(source, data.micro_tokens, data.buffer_rows, self.packing, self.job.packing.state)
        if state:
            packer.restore(state)
        return packer

    def name_rows(self, rows: list[int], most: int = 40) -> str:
        by_file = itertools.groupby(sorted(map(self.rows.place, rows[:most])), key=lambda place: place[0])
        named = [f"{file}, lines {', '.join(str(line) for _, line in places)}" for file, places in by_file]
        more = f" and {len(rows) - most} more" if len(rows) > most else ""
        return "; ".join(named) + more

    def _packs(self, chosen: list[list[Sample]]) -> list[Pack]:
        usual = self.job.data.micro_tokens
        long = [it for samples in chosen for it in samples[:1] if len(it) > usual]
        budget = max([usual, *map(len, long), *map(self.packing.cost, long)])
        packs = [self.packing.pack(self._documents(samples)) if samples else EMPTY for samples in chosen]
        packs = self.packing.finish(packs, budget)
        if any(it.images for samples in chosen for it in samples) and not any(it.images for it in packs):
            raise JobError("The parts of packing lost the samples' images. Keep their field `images`.")
        return packs

    def _documents(self, samples: list[Sample]) -> list[Sample]:
        documents = [document for sample in samples for document in self.format.documents(sample)]
        # A sample leaves out an optional field that is 0, and a pack needs a value for each document.
        optional = self.format.task.optional_fields()
        zeros = {name: 0.0 for name in optional if any(name in it.fields for it in documents)}
        return [replace(it, fields={**zeros, **it.fields}) for it in documents] if zeros else documents

    def _selections(
        self, size: int, start: Position | None, epochs: int | None
    ) -> Iterator[tuple[int, Packer, list[list[Sample]]]]:
        for epoch in itertools.islice(itertools.count(), start.epoch if start else 0, epochs):
            state = start.packer if start and epoch == start.epoch else None
            packer = self.packer_at(epoch, state)
            if packer.drained and not state:
                raise JobError(
                    "The data has no labelled token. Check the columns, or raise data.micro_tokens."
                )
            while not packer.drained:
                yield epoch, packer, _take(packer, size)


def largest_first(lengths: np.ndarray) -> list[int]:
    return np.sort(lengths)[::-1][:_MOST_LONG_PACKS].tolist()


def _take(packer: Packer, count: int) -> list[list[Sample]]:
    """The samples of `count` packs. Those after the end of the data are empty."""
    chosen: list[list[Sample]] = []
    while len(chosen) < count and (samples := packer.take()):
        chosen.append(samples)
    return chosen + [[]] * (count - len(chosen))


@contextlib.contextmanager
def prepared_ahead(batches: Iterator[T]) -> Iterator[Iterator[T]]:
    """Makes each batch while the one before is in use. A fault in it is raised only when its turn comes."""
    with ThreadPoolExecutor(1, thread_name_prefix="data") as worker:

        def ready() -> Iterator[T]:
            coming = worker.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = worker.submit(next, batches, None)
                yield batch

        yield ready()
