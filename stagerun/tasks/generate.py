"""infer.task=generate: a reply to each row. It has a loop of its own, in `generation/`."""

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import COMMA_LIST, FIXED_IN_INFERENCE, FREE
from stagerun.tasks.base import BuiltinTask
from stagerun.tasks.score import ScoreKeys

if TYPE_CHECKING:
    from stagerun.data.row_format import RowFormat

# pydantic's models have an obsolete method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "(GenerateKeys|Infer)" shadows', UserWarning)
_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
GREEDY = {"temperature": 0.0, **_FILTERS, "repetition_penalty": 1.0}
"""What the keys of sampling mean when they are unset."""
MAX_NEW_TOKENS = 256


class GenerateKeys(ScoreKeys):
    max_new_tokens: Annotated[int, FIXED_IN_INFERENCE] = Field(default=MAX_NEW_TOKENS, ge=1, le=2**20)
    """For generate, as are the keys below: the longest reply."""
    samples: Annotated[int, FIXED_IN_INFERENCE] = Field(default=1, ge=1, le=2**12)
    """Replies to each row. With more than one, a result has a list of them, named samples."""
    temperature: Annotated[NonNegativeFloat | None, FIXED_IN_INFERENCE] = None
    """Default: 0, which is greedy."""
    top_k: Annotated[NonNegativeInt | None, FIXED_IN_INFERENCE] = None
    """Draw only from this many of the likeliest tokens. Default: 0, which is off."""
    top_p: Annotated[float | None, FIXED_IN_INFERENCE] = Field(default=None, gt=0, le=1)
    """Draw only from the likeliest tokens that together have this probability. Default: 1."""
    min_p: Annotated[float | None, FIXED_IN_INFERENCE] = Field(default=None, ge=0, le=1)
    """Draw only from tokens that have at least this share of the likeliest's probability. Default: 0."""
    repetition_penalty: Annotated[PositiveFloat | None, FIXED_IN_INFERENCE] = None
    """Above 1, it makes the tokens of the prompt and the reply so far less likely. Default: 1."""
    generation_config: Annotated[bool, FIXED_IN_INFERENCE] = False
    """Take the defaults of the five keys above from the model's generation_config.json."""
    generation_config_ignore: Annotated[str | None, FIXED_IN_INFERENCE, COMMA_LIST] = None
    """Fields of that file to generate without, such as num_beams. * leaves those five and the end tokens."""
    seed: Annotated[int | None, FIXED_IN_INFERENCE] = Field(default=None, ge=0, lt=2**32)
    """With the row's number, it decides the draws. Default: train.seed."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]] | None, FIXED_IN_INFERENCE] = None
    """A string that ends a reply, in which \\n is a line break; or a list of them, in JSON or YAML."""
    schema: Annotated[str | None, FIXED_IN_INFERENCE] = None  # type: ignore[assignment]
    """A JSON schema for the replies, a JSON list of choices, or a file of either. It needs llguidance."""
    special_tokens: Annotated[bool, FIXED_IN_INFERENCE] = False
    """Keep special tokens, such as <think>, in the text. The end token is never part of it."""
    rows_in_flight: Annotated[int, FREE] = Field(default=64, ge=1, le=2**16)
    """The replies that one replica generates at a time, if the cache holds so many."""
    cache_gb: Annotated[PositiveFloat | None, FREE] = None
    """The most key-value cache on a rank. Default: what its memory has left."""


class Generate(BuiltinTask):
    head = "sampler"
    keys = {"infer": GenerateKeys}

    def row_format(self) -> "RowFormat":
        from stagerun.data.row_format import PromptFormat

        return PromptFormat(self, GREEDY)

    def check(self, changed: Collection[str]) -> list[str]:
        if self.job.code.task:
            raise JobError("generate runs no code.task. Remove one of them.")
        keys, found = self.job.infer, []
        is_greedy = keys.temperature == 0
        if is_greedy and keys.samples > 1:
            found.append("infer.samples gives the same reply each time while infer.temperature is 0.")
        if is_greedy and any(getattr(keys, name) not in (None, off) for name, off in _FILTERS.items()):
            found.append("infer.top_k, infer.top_p and infer.min_p do nothing while infer.temperature is 0.")
        if keys.schema and keys.stop:
            found.append("infer.stop can end a reply before it is all that infer.schema asks for.")
        return found
