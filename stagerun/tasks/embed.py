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

    from stagerun.data.read.batch_file import RowRequest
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
    endpoints = ("embeddings",)

    def check(self, changed: Collection[str]) -> list[str]:
        if self.job.infer.prompt and self.job.infer.prompt_name:
            raise JobError("infer.prompt and infer.prompt_name both choose the prompt. Remove one.")
        return []

    def results(self, outputs: Tensor, batch: Pack) -> Any:
        return Pending(self.embedder(outputs), self._embeddings)

    def for_request(self, result: dict[str, Any], request: RowRequest) -> dict[str, Any]:
        if not request.dimensions or "error" in result:
            return result
        name = "embedding" if "embedding" in result else "embeddings"
        vectors = np.asarray(result[name], np.float32)
        if request.dimensions >= (width := vectors.shape[-1]):
            too_many = {
                "error": f"The request has dimensions={request.dimensions}, and a vector has {width}."
            }
            return result if request.dimensions == width else too_many
        cut = vectors[..., : request.dimensions]
        # As in OpenAI's API, a vector of length 1 keeps that length.
        if np.allclose(np.linalg.norm(vectors, axis=-1), 1, atol=1e-4):
            cut = cut / np.linalg.norm(cut, axis=-1, keepdims=True).clip(min=1e-12)
        return result | {name: cut}

    def _embeddings(self, vectors: np.ndarray) -> list[dict[str, Any]]:
        return [{"embedding": it} if np.isfinite(it).all() else NOT_FINITE for it in vectors]
