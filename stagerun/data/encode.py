"""Turns rows into samples, and counts what had to be cut or left out."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagerun.data.rows import Row
from stagerun.data.samples import Sample
from stagerun.data.shapes import Shape
from stagerun.errors import JobError
from stagerun.spec.job import Data

_ROWS_AT_ONCE = 256


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    left_out: dict[int, str] = field(default_factory=dict)
    """Why each row that gave no sample gave none."""

    def describe(self, limit: int) -> str:
        outcomes = {
            "truncate": f"truncated to {limit} tokens",
            "split": f"split at {limit} tokens",
            "drop": f"dropped for having over {limit} tokens",
            "unlabelled": "left out for having no labelled token",
        }
        notes = [f"{self.counts[name]:,} {text}" for name, text in outcomes.items() if self.counts[name]]
        return f"{self.counts['rows']:,} rows" + (f" ({', '.join(notes)})" if notes else "")


@dataclass(frozen=True)
class Encoder:
    data: Data
    tokenizer: Any
    limit: int
    """The most tokens in one sample."""
    vocabulary: int
    """The size of the model's embedding table."""
    end_token: int | None
    """Appended to each row in training."""

    def samples(self, rows: Iterable[Row], tally: Tally) -> Iterator[Sample]:
        shape = None
        numbered = enumerate(rows)
        while chunk := list(itertools.islice(numbered, _ROWS_AT_ONCE)):
            shape = shape or Shape.of(self.data, chunk[0][1])
            encoded = self._tokenize([shape.render(row) for _, row in chunk])
            for (number, row), (tokens, labelled) in zip(chunk, encoded, strict=True):
                tally.counts["rows"] += 1
                yield from self._fit(Sample(tokens, labelled, number), row, tally)

    def _tokenize(self, texts: list[tuple[str | None, str]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        prompts = [prompt for prompt, _ in texts if prompt is not None]
        heads = self._ids(prompts, special=True) if prompts else [[]] * len(texts)
        tails = self._ids([completion for _, completion in texts], special=not prompts)
        end = [] if self.end_token is None else [self.end_token]
        for head, tail in zip(heads, tails, strict=True):
            tokens = np.array(head + tail + end, np.int32)
            yield tokens, np.arange(len(tokens)) >= max(1, len(head))

    def _ids(self, texts: list[str], special: bool) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)[
            "input_ids"
        ]

    def _fit(self, sample: Sample, row: Row, tally: Tally) -> list[Sample]:
        if len(sample) and sample.tokens.max() >= self.vocabulary:
            raise JobError(
                f"{row.place}: token {sample.tokens.max()} is outside the model's "
                f"{self.vocabulary} embeddings. The tokenizer does not belong to this model."
            )
        pieces = [sample]
        if len(sample) > self.limit:
            if self.data.overlong == "error":
                raise JobError(
                    f"{row.place}: the row has {len(sample)} tokens, and the limit is {self.limit}. "
                    "Raise data.micro_tokens, or set data.overlong to truncate, split or drop."
                )
            tally.counts[str(self.data.overlong)] += 1
            if self.data.overlong == "drop":
                tally.left_out[sample.row] = f"It has {len(sample)} tokens, and the limit is {self.limit}."
                return []
            # Pieces overlap by one token, so that each label is predicted exactly once.
            starts = range(0, len(sample) - 1, self.limit - 1) if self.data.overlong == "split" else [0]
            pieces = [self._piece(sample, start) for start in starts]
        pieces = [piece for piece in pieces if piece.labelled.any()]
        if not pieces:
            tally.counts["unlabelled"] += 1
            tally.left_out[sample.row] = "It has no token to predict."
        return pieces

    def _piece(self, sample: Sample, start: int) -> Sample:
        labelled = sample.labelled[start : start + self.limit].copy()
        labelled[0] = False
        return Sample(sample.tokens[start : start + self.limit], labelled, sample.row)
