"""From the rewards of a step's rollouts to their advantages, and to the step's metrics."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stagerun.generation.request import Completion, Request
from stagerun.runtime.metric_names import Metric, mean, metrics_of
from stagerun.spec.episodes import EPISODE_COUNTS

_EPSILON = 1e-4


@dataclass
class Rollout:
    """One sampled completion."""

    request: Request
    sample: int
    completion: Completion
    group: int
    """The place of its prompt among those of its step. A mix may give a row twice."""
    reward: float | None = None
    """The weighted sum. None if no function gave one."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    advantage: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] | None = None
    """For a chat: all of it. Only the leading rank has them, unless it is an episode."""

    @property
    def row(self) -> int:
        return self.request.row

    @property
    def prompt_ids(self) -> list[int]:
        return (self.completion.episode or self.request).prompt

    @property
    def mask(self) -> list[int]:
        """1 for each token of the completion that was sampled."""
        return self.completion.episode.mask if self.completion.episode else [1] * len(self.completion.tokens)

    @property
    def is_cut_off(self) -> bool:
        return self.completion.finish not in ("eos", "stop")


def in_groups(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    return [list(own) for _, own in itertools.groupby(rollouts, lambda it: it.group)]


def advantages(rewards: Sequence[float | None], divides: bool) -> list[float]:
    """Of one group. A rollout with no reward counts in neither the mean nor the deviation, and gets 0."""
    given = [it for it in rewards if it is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    centre, scale = statistics.fmean(given), statistics.stdev(given) + _EPSILON if divides else 1
    return [0.0 if it is None else (it - centre) / scale for it in rewards]


def length_metrics(rollouts: Sequence[Rollout], are_episodes: bool) -> list[Metric]:
    tokens = [sum(it.mask) for it in rollouts]
    values = {
        "reply_tokens": mean(tokens),
        "cut_off_share": mean(it.is_cut_off for it in rollouts),
        "entropy": sum(it.completion.entropy for it in rollouts) / sum(tokens) if tokens else None,
    }
    for name in EPISODE_COUNTS if are_episodes else ():
        values[name] = mean(getattr(it.completion.episode, name) for it in rollouts)
    return metrics_of("stagerun's", values)


def reward_metrics(rollouts: Sequence[Rollout], functions: Sequence[str]) -> list[Metric]:
    return [
        Metric("reward", "the mean reward", mean(it.reward for it in rollouts)),
        *(
            Metric(f"reward_{name}", f"the reward function {name}", mean(it.rewards[name] for it in rollouts))
            for name in functions
        ),
    ]


def has_signal(group: Sequence[Rollout]) -> bool:
    return len({it.reward for it in group} - {None}) > 1


def group_metrics(groups: Sequence[Sequence[Rollout]]) -> list[Metric]:
    rewards = [[it.reward for it in group if it.reward is not None] for group in groups]
    values = {
        "reward_std": mean(statistics.stdev(own) for own in rewards if len(own) > 1),
        "no_signal_share": mean(not has_signal(it) for it in groups),
    }
    return metrics_of("stagerun's", values)
