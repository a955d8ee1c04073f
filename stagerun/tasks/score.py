"""infer.task=score: the log-probability of each row's text or completion."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from stagerun.spec.key_rules import FIXED_IN_INFERENCE, Section
from stagerun.tasks.base import NOT_FINITE, BuiltinTask, Pending, short_floats

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.samples import Pack
    from stagerun.generation.request import Completion


class ScoreKeys(Section):
    token_logprobs: Annotated[bool, FIXED_IN_INFERENCE] = False
    """For score and generate: also give each token's id and log-probability."""


class Score(BuiltinTask):
    head = "token losses"
    keys = {"infer": ScoreKeys}
    # Rows that share prefixes are scored by the generation engine.
    borrowed_keys = ("infer.rows_in_flight", "infer.cache_gb")

    def chunks_head(self) -> bool:
        return True

    def results(self, outputs: Tensor, batch: Pack) -> Any:
        return Pending(outputs, functools.partial(self._scores, batch))

    def result_of(self, completions: list[Completion]) -> dict[str, Any]:
        [scored] = completions
        return self._result(np.array(scored.logprobs), np.array(scored.tokens))

    def _scores(self, batch: Pack, losses: np.ndarray) -> list[dict[str, Any]]:
        logprobs = np.zeros(len(batch))
        logprobs[batch.labelled] = -losses
        ends = np.cumsum(batch.lengths)[:-1]
        documents = (np.split(array, ends) for array in (logprobs, batch.labelled, batch.tokens))
        return [self._result(own[scored], ids[scored]) for own, scored, ids in zip(*documents, strict=True)]

    def _result(self, logprobs: np.ndarray, tokens: np.ndarray) -> dict[str, Any]:
        if not np.isfinite(logprobs).all():
            return NOT_FINITE
        result: dict[str, Any] = {"logprob": float(logprobs.sum()), "tokens": len(tokens)}
        if self.job.infer.token_logprobs:
            result |= {"token_ids": tokens.tolist(), "token_logprobs": short_floats(logprobs)}
        return result
