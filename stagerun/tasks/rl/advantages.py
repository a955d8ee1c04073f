"""From the rewards of a step's rollouts to their advantages, and to the step's metrics."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stagerun.data.images.image import Images
from stagerun.runtime.metric_names import Metric, mean, metrics_of

_EPSILON = 1e-4


@dataclass
class Rollout:
    """One sampled completion."""

    row: int
    sample: int
    prompt_ids: list[int]
    token_ids: list[int]
    generated: str
    finish: str
    reward: float | None = None
    """The weighted sum. None if no function gave one."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    advantage: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)
    entropy: float = 0.0
    """The sum over its sampled tokens."""
    images: Images = ()
    group: int = 0
    """The place of its prompt among those that were sampled together. A mix may give a row twice."""

    @property
    def is_cut_off(self) -> bool:
        return self.finish in ("length", "context")


def in_groups(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    return [list(own) for _, own in itertools.groupby(rollouts, lambda it: it.group)]


def advantages(rewards: Sequence[float | None], divides: bool) -> list[float]:
    """Of one group. A rollout with no reward counts in neither the mean nor the deviation, and gets 0."""
    given = [it for it in rewards if it is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    centre, scale = statistics.fmean(given), statistics.stdev(given) + _EPSILON if divides else 1
    return [0.0 if it is None else (it - centre) / scale for it in rewards]


def length_metrics(rollouts: Sequence[Rollout]) -> list[Metric]:
    tokens = [len(it.token_ids) for it in rollouts]
    values = {
        "reply_tokens": mean(tokens),
        "cut_off_share": mean(it.is_cut_off for it in rollouts),
        "entropy": sum(it.entropy for it in rollouts) / sum(tokens) if tokens else None,
    }
    return metrics_of("stagerun's", values)


def rollout_metrics(rollouts: Sequence[Rollout], functions: Sequence[str]) -> list[Metric]:
    return [
        Metric("reward", "the mean reward", mean(it.reward for it in rollouts)),
        *(
            Metric(f"reward_{name}", f"the reward function {name}", mean(it.rewards[name] for it in rollouts))
            for name in functions
        ),
        *length_metrics(rollouts),
    ]


def group_metrics(groups: Sequence[Sequence[Rollout]]) -> list[Metric]:
    rewards = [[it.reward for it in group if it.reward is not None] for group in groups]
    values = {
        "reward_std": mean(statistics.stdev(own) for own in rewards if len(own) > 1),
        "no_signal_share": mean(len(set(own)) < 2 for own in rewards),
    }
    return metrics_of("stagerun's", values)
