"""Turns rows into samples."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagerun.data.rows import Row
from stagerun.data.samples import Sample
from stagerun.data.shapes import Shape
from stagerun.errors import JobError
from stagerun.spec.job import Data

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Encoder:
    data: Data
    tokenizer: Any
    vocabulary: int
    """The size of the model's embedding table."""
    end_token: int | None
    """Appended to each row in training."""

    def samples(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Sample]]:
        shape = None
        numbered = enumerate(rows)
        while chunk := list(itertools.islice(numbered, _ROWS_AT_ONCE)):
            shape = shape or Shape.of(self.data, chunk[0][1])
            encoded = self._tokenize([shape.render(row) for _, row in chunk])
            for (number, row), (tokens, labelled) in zip(chunk, encoded, strict=True):
                sample = Sample(tokens, labelled, number)
                self._check(sample, row)
                yield row, sample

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

    def _check(self, sample: Sample, row: Row) -> None:
        if len(sample) and sample.tokens.max() >= self.vocabulary:
            raise JobError(
                f"{row.place}: token {sample.tokens.max()} is outside the model's "
                f"{self.vocabulary} embeddings. The tokenizer does not belong to this model."
            )
