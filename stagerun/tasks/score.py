"""infer.task=score: the log-probability of each row's text or completion."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from stagerun.spec.key_rules import FIXED_IN_INFERENCE, Section
from stagerun.spec.sampling import MOST_TOP_LOGPROBS
from stagerun.tasks.base import NOT_FINITE, BuiltinTask, Pending, short_floats

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.read.batch_file import RowRequest
    from stagerun.data.samples import Pack
    from stagerun.generation.detokenizer import Detokenizer
    from stagerun.generation.request import Completion, Request


class ScoreKeys(Section):
    token_logprobs: Annotated[bool, FIXED_IN_INFERENCE] = False
    """For score and generate: also give each token's id and log-probability."""
    top_logprobs: Annotated[int, FIXED_IN_INFERENCE] = Field(default=0, ge=0, le=MOST_TOP_LOGPROBS)
    """For score and generate: also give so many of the likeliest tokens at each position."""


class TokenTask(BuiltinTask):
    """An inference task whose results can list their tokens."""

    def token_fields(
        self, ids: Sequence[int], logprobs: Sequence[float], top: Sequence[np.ndarray]
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {"token_ids": list(ids), "token_logprobs": short_floats(np.array(logprobs))}
        if any(map(len, top)):
            fields["top_logprobs"] = list(map(self._alternatives, top))
        return fields

    def _alternatives(self, top: np.ndarray) -> list[dict[str, Any]]:
        pairs = zip(top[:, 0].astype(int).tolist(), short_floats(top[:, 1]), strict=True)
        return [{"id": id, "token": self._detokenizer.token_text(id), "logprob": it} for id, it in pairs]

    @functools.cached_property
    def _detokenizer(self) -> Detokenizer:
        from stagerun.generation.detokenizer import Detokenizer

        return Detokenizer(self.source.tokenizer)


class Score(TokenTask):
    head = "token losses"
    keys = {"infer": ScoreKeys}
    # Rows that share prefixes are scored by the generation engine.
    borrowed_keys = ("infer.rows_in_flight", "infer.cache_gb")

    def chunks_head(self) -> bool:
        return True

    def top_logprobs(self) -> int:
        return self.job.infer.top_logprobs

    def results(self, outputs: Tensor, batch: Pack) -> Any:
        return Pending(outputs, functools.partial(self._scores, batch))

    def result_of(self, completions: list[Completion], request: Request, asked: RowRequest) -> dict[str, Any]:
        [it] = completions
        return self._result(np.array(it.tokens), np.array(it.logprobs), np.array(it.is_greedy), it.top)

    def _scores(self, batch: Pack, outputs: np.ndarray) -> list[dict[str, Any]]:
        from stagerun.models.head import TokenScores

        ends = np.cumsum(batch.labels_of_documents)[:-1]
        parts = (np.split(it, ends) for it in (batch.tokens[batch.labelled], *TokenScores.of(outputs)))
        return list(map(self._result, *parts))

    def _result(self, tokens: np.ndarray, logprobs: Any, is_greedy: np.ndarray, top: Any) -> dict[str, Any]:
        if not np.isfinite(logprobs).all():
            return NOT_FINITE
        total = float(logprobs.sum(dtype=np.float64))
        result: dict[str, Any] = {"logprob": total, "tokens": len(tokens), "greedy": bool(is_greedy.all())}
        if self.job.infer.token_logprobs or self.job.infer.top_logprobs:
            result |= self.token_fields(tokens.tolist(), logprobs, top)
        return result
