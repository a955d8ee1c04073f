"""infer.task=embed: a vector for each row."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import PositiveInt

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import FIXED_IN_INFERENCE, Section
from stagerun.tasks.base import NOT_FINITE, BuiltinTask, Pending

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.samples import Pack

Pooling = Literal["mean", "last", "first"]


class PoolingKeys(Section):
    pooling: Annotated[Pooling | None, FIXED_IN_INFERENCE] = None
    """Which tokens' hidden states count. Default: the model's own, or else mean."""


class EmbedKeys(PoolingKeys):
    normalize: Annotated[bool | None, FIXED_IN_INFERENCE] = None
    """For embed: scale each embedding to length 1. Default: as the model's modules.json says, or else no."""
    prompt_name: Annotated[str | None, FIXED_IN_INFERENCE] = None
    """For embed: the model's prompt to put before each text, such as query, or none. Default: its own."""
    prompt: Annotated[str | None, FIXED_IN_INFERENCE] = None
    """For embed: a text to put before each text, in the place of the model's prompt."""
    max_seq_length: Annotated[PositiveInt | None, FIXED_IN_INFERENCE] = None
    """For embed: truncate each row to so many tokens. Default: a sentence-transformers model's own limit."""
    dimensions: Annotated[PositiveInt | None, FIXED_IN_INFERENCE] = None
    """For embed: keep only the first so many numbers of each vector. Default: the model's own, or all."""


class Embed(BuiltinTask):
    head = "pooled"
    keys = {"infer": EmbedKeys}
    plurals = {"embedding": "embeddings"}

    def check(self, changed: Collection[str]) -> list[str]:
        if self.job.infer.prompt and self.job.infer.prompt_name:
            raise JobError("infer.prompt and infer.prompt_name both choose the prompt. Remove one.")
        return []

    def results(self, outputs: Tensor, batch: Pack) -> Any:
        return Pending(self.embedder(outputs), self._embeddings)

    def _embeddings(self, vectors: np.ndarray) -> list[dict[str, Any]]:
        return [{"embedding": it} if np.isfinite(it).all() else NOT_FINITE for it in vectors]
