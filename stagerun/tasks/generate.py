"""infer.task=generate: a completion of each row, from the engine in `generation/`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stagerun.common.errors import JobError
from stagerun.spec.episodes import EPISODE_COUNTS, EpisodeKeys
from stagerun.spec.key_rules import COMMA_LIST, FIXED_IN_INFERENCE, FREE, split_list
from stagerun.spec.lists import Weights
from stagerun.spec.rewards import HOW_TO_NAME, RewardSpec
from stagerun.spec.sampling import FILTERS_OFF, GREEDY, MAX_NEW_TOKENS
from stagerun.tasks.score import ScoreKeys, TokenTask

if TYPE_CHECKING:
    from stagerun.data.read.batch_file import RowRequest
    from stagerun.data.row_format import RowFormat
    from stagerun.generation.messages import MessageParser
    from stagerun.generation.request import Completion, Request

# pydantic's models have an obsolete method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "(GenerateKeys|Infer)" shadows', UserWarning)


class GenerateKeys(ScoreKeys):
    max_new_tokens: Annotated[int, FIXED_IN_INFERENCE] = Field(default=MAX_NEW_TOKENS, ge=1, le=2**20)
    """For generate, as are the keys below: the most tokens in a completion."""
    turn_tokens: Annotated[PositiveInt | None, FIXED_IN_INFERENCE] = None
    """With rl.tools or rl.environment: the most tokens in one turn. infer.max_new_tokens bounds them all."""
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
    rewards: Annotated[str | None, FREE, COMMA_LIST] = None
    """What scores each completion: functions as FILE.py:name, reward models, or built-in rewards."""
    weights: Annotated[Weights, FREE, COMMA_LIST] = None
    """One for each of those, such as 1,0.2. Default: all 1."""
    answer: Annotated[str, FREE] = "answer"
    """For final_number, exact_match and math_verify: the column that has the right answer."""
    regex: Annotated[str | None, FREE] = None
    """For the reward regex: a pattern that a completion must contain."""
    reward_seconds: Annotated[float, FREE] = Field(default=600, gt=0, le=10**6)
    """A reward function counts as hung if it takes longer for one call, of about 256 completions."""
    keep: Annotated[Literal["none", "best", "pairs"], FREE] = "none"
    """Also write training rows: each row's best completion, or its best and its worst as a pair."""
    min_reward: Annotated[FiniteFloat | None, FREE] = None
    """For infer.keep: leave out a row whose best reward is lower than this."""


class Generate(TokenTask):
    head = "sampler"
    keys = {"infer": GenerateKeys, "rl": EpisodeKeys}
    endpoints = ("completions", "chat/completions", "responses")

    def row_format(self) -> RowFormat:
        from stagerun.rewards.row_format import RewardedPromptFormat

        return RewardedPromptFormat(self, GREEDY)

    def rewards(self) -> RewardSpec | None:
        keys = self.job.infer
        paths = split_list(keys.rewards)
        weights = list(map(float, split_list(keys.weights))) or [1.0] * len(paths)
        limit = keys.reward_seconds, "infer.reward_seconds"
        spec = RewardSpec("infer.rewards", paths, weights, "infer", keys.answer, keys.regex, *limit)
        spec = spec.with_environment(self.job.rl.environment)
        return spec if spec.paths else None

    def result_of(self, completions: list[Completion], request: Request, asked: RowRequest) -> dict[str, Any]:
        samples = [self._result(it, request, asked) for it in completions]
        if len(samples) == 1:
            return samples[0]
        return {"samples": samples} | next((it for it in samples if "error" in it), {})

    def _result(self, completion: Completion, request: Request, asked: RowRequest) -> dict[str, Any]:
        if completion.error:
            return {"error": str(completion.error)}
        result: dict[str, Any] = {
            "generated": completion.text,
            "finish": completion.finish,
            "tokens": len(completion.tokens),
        }
        if episode := completion.episode:
            result |= {"tokens": sum(episode.mask), "token_ids": completion.tokens, "mask": episode.mask}
            result |= {name: getattr(episode, name) for name in ("messages", *EPISODE_COUNTS)}
            return result | ({"environment": episode.environment} if episode.environment else {})
        if asked.is_chat and (message := self._parser.message(request, completion, asked.tools)):
            result["message"] = message
        if request.sampling.logprobs:
            result |= self.token_fields(completion.tokens, completion.logprobs, completion.top)
        elif self.job.infer.rewards:
            result["token_ids"] = completion.tokens
        return result

    @functools.cached_property
    def _parser(self) -> MessageParser:
        from stagerun.generation.messages import MessageParser

        return MessageParser(self.source.tokenizer)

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
        return found + self._check_rewards(changed)

    def _check_rewards(self, changed: Collection[str]) -> list[str]:
        keys = self.job.infer
        if rewards := self.rewards():
            rewards.check()
        elif keys.keep != "none":
            raise JobError(
                f"infer.keep chooses completions by their reward. Set infer.rewards: {HOW_TO_NAME}."
            )
        if keys.keep == "pairs" and keys.samples == 1:
            raise JobError("infer.keep=pairs needs several completions of a row. Set infer.samples.")
        for_training = [key for key in ("train.eval_metric", "rl.rewards") if key in changed and not rewards]
        return [f"{key} scores nothing in inference. For that, set infer.rewards." for key in for_training]
