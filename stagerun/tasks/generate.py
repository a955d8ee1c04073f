"""infer.task=generate: a completion of each row, from the engine in `generation/`."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import COMMA_LIST, FIXED_IN_INFERENCE, FREE
from stagerun.spec.sampling import FILTERS_OFF, GREEDY, MAX_NEW_TOKENS
from stagerun.tasks.base import BuiltinTask, short_floats
from stagerun.tasks.score import ScoreKeys

if TYPE_CHECKING:
    from stagerun.data.row_format import RowFormat
    from stagerun.generation.request import Completion

# pydantic's models have an obsolete method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "(GenerateKeys|Infer)" shadows', UserWarning)


class GenerateKeys(ScoreKeys):
    max_new_tokens: Annotated[int, FIXED_IN_INFERENCE] = Field(default=MAX_NEW_TOKENS, ge=1, le=2**20)
    """For generate, as are the keys below: the most tokens in a completion."""
    samples: Annotated[int, FIXED_IN_INFERENCE] = Field(default=1, ge=1, le=2**12)
    """Completions of each row. With more than one, a result has a list of them, named samples."""
    temperature: Annotated[NonNegativeFloat | None, FIXED_IN_INFERENCE] = None
    """Default: 0, which is greedy."""
    top_k: Annotated[NonNegativeInt | None, FIXED_IN_INFERENCE] = None
    """Sample only from this many of the likeliest tokens. Default: 0, which is off."""
    top_p: Annotated[float | None, FIXED_IN_INFERENCE] = Field(default=None, gt=0, le=1)
    """Sample only from the likeliest tokens that together have this probability. Default: 1."""
    min_p: Annotated[float | None, FIXED_IN_INFERENCE] = Field(default=None, ge=0, le=1)
    """Sample only from tokens that have at least this share of the likeliest's probability. Default: 0."""
    repetition_penalty: Annotated[PositiveFloat | None, FIXED_IN_INFERENCE] = None
    """Above 1, it makes the tokens of the prompt and the completion so far less likely. Default: 1."""
    generation_config: Annotated[bool, FIXED_IN_INFERENCE] = False
    """Take the defaults of the five keys above from the model's generation_config.json."""
    generation_config_ignore: Annotated[str | None, FIXED_IN_INFERENCE, COMMA_LIST] = None
    """Fields of that file to generate without, such as num_beams. * leaves those five and the end tokens."""
    seed: Annotated[int | None, FIXED_IN_INFERENCE] = Field(default=None, ge=0, lt=2**32)
    """With the row's number, it decides the samples. Default: train.seed."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]] | None, FIXED_IN_INFERENCE] = None
    """A string that ends a completion, in which \\n is a line break; or a list of them, in JSON or YAML."""
    schema: Annotated[str | None, FIXED_IN_INFERENCE] = None  # type: ignore[assignment]
    """A JSON schema for the completions, a JSON list of choices, or a file of either. Needs llguidance."""
    special_tokens: Annotated[bool, FIXED_IN_INFERENCE] = False
    """Keep special tokens, such as <think>, in the text. The end token is never part of it."""
    rows_in_flight: Annotated[int | None, FREE] = Field(default=None, ge=1, le=2**16)
    """Completions that a replica generates at a time. Default: 64, or on a GPU more if the cache has room."""
    cache_gb: Annotated[PositiveFloat | None, FREE] = None
    """The most key-value cache on a rank. Default: what its memory has left."""
    speculate: Annotated[bool, FREE] = True
    """Speculative decoding: with few rows in flight, guess tokens from a row's text, and check them."""


class Generate(BuiltinTask):
    head = "sampler"
    keys = {"infer": GenerateKeys}

    def row_format(self) -> RowFormat:
        from stagerun.data.row_format import PromptFormat

        return PromptFormat(self, GREEDY)

    def result_of(self, completions: list[Completion]) -> dict[str, Any]:
        samples = list(map(self._result, completions))
        if len(samples) == 1:
            return samples[0]
        return {"samples": samples} | next((it for it in samples if "error" in it), {})

    def _result(self, completion: Completion) -> dict[str, Any]:
        if completion.error:
            return {"error": str(completion.error)}
        result = {"generated": completion.text, "finish": completion.finish, "tokens": len(completion.tokens)}
        if self.job.infer.token_logprobs:
            logprobs = short_floats(np.array(completion.logprobs))
            result |= {"token_ids": completion.tokens, "token_logprobs": logprobs}
        return result

    def check(self, changed: Collection[str]) -> list[str]:
        if self.job.code.task:
            raise JobError("generate runs no code.task. Remove one of them.")
        keys, found = self.job.infer, []
        is_greedy = keys.temperature == 0
        if is_greedy and keys.samples > 1:
            found.append("infer.samples gives the same completion each time while infer.temperature is 0.")
        if is_greedy and any(getattr(keys, name) not in (None, off) for name, off in FILTERS_OFF.items()):
            found.append("infer.top_k, infer.top_p and infer.min_p do nothing while infer.temperature is 0.")
        if keys.schema and keys.stop:
            found.append("infer.stop can end a completion before it satisfies infer.schema.")
        return found
