"""What scores a job's completions. rl.rewards, infer.rewards and train.eval_metric each give one of these."""

import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagerun.common.errors import JobError
from stagerun.user_code.payload import PREFIX

READ_ANSWERS = ("final_number", "exact_match", "math_verify")
ENVIRONMENT = "environment"
BUILTIN_REWARDS = (*READ_ANSWERS, "json_valid", "regex", "length_penalty", ENVIRONMENT)
BATCH_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "environments",
    "trainer_state",
    "log_metric",
    "log_extra",
)
"""What a function in TRL's style may take, besides columns."""
HOW_TO_NAME = (
    f"a function as FILE.py:name or module:name, a reward model, or any of {', '.join(BUILTIN_REWARDS)}"
)


class RewardSpec(NamedTuple):
    key: str
    paths: Sequence[str]
    weights: Sequence[float]
    section: str
    """Where its keys answer, regex and weights are, for messages."""
    answer: str
    regex: str | None
    seconds: float
    seconds_key: str
    largest: float | None = None
    """Of a weighted reward, if that must be below the usual limit."""
    is_metric: bool = False
    """Whether the values are only logged, so that a function may give several."""

    def with_environment(self, environment: str | None) -> "RewardSpec":
        """An environment's reward counts with a weight of 1, unless the keys list it."""
        if ENVIRONMENT in self.paths and not environment:
            raise JobError(f"The reward named {ENVIRONMENT} in {self.key} needs rl.environment.")
        if ENVIRONMENT in self.paths or not environment:
            return self
        return self._replace(paths=[*self.paths, ENVIRONMENT], weights=[*self.weights, 1.0])

    def total(self, rewards: Iterable[float | None]) -> float | None:
        """The weighted sum. None if no function gave a reward."""
        pairs = zip(rewards, self.weights, strict=True)
        given = [it * weight for it, weight in pairs if it is not None and weight]
        return sum(given) if given else None

    def check(self) -> None:
        key, section = self.key, self.section
        if len(self.weights) != len(self.paths):
            raise JobError(
                f"{section}.weights has {len(self.weights)} numbers, and {key} names {len(self.paths)}. "
                "Give one for each."
            )
        if not any(self.weights):
            raise JobError(f"{section}.weights are all 0, so no completion would have a reward.")
        if ("regex" in self.paths) != bool(self.regex):
            raise JobError(f"{section}.regex is the pattern of the reward named regex in {key}. Set both.")
        try:
            re.compile(self.regex or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise JobError(f"{section}.regex is no regular expression: {error}.") from None


def require_math_verify() -> None:
    if not importlib.util.find_spec("math_verify"):
        raise JobError(
            "The reward math_verify needs that library. Install it with `pip install math-verify`."
        )


def is_reward_model(path: str) -> bool:
    """A hub name or a folder, and so neither a function nor a built-in reward."""
    if path in BUILTIN_REWARDS or path.startswith(PREFIX) or path.endswith(".py"):
        return False
    return os.path.isdir(path) or ("/" in path and ":" not in path)
