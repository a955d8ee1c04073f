"""From the rewards of a step's replies to what each is worth, and to the step's metrics."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

_EPSILON = 1e-4


@dataclass
class Rollout:
    """One reply."""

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

    @property
    def is_cut_off(self) -> bool:
        return self.finish in ("length", "context")


def total(rewards: Iterable[float | None], weights: Sequence[float]) -> float | None:
    given = [it * weight for it, weight in zip(rewards, weights, strict=True) if it is not None and weight]
    return sum(given) if given else None


def advantages(rewards: Sequence[float | None], divides: bool) -> list[float]:
    """Of one group. A reply with no reward counts in neither the mean nor the deviation, and gets 0."""
    given = [it for it in rewards if it is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean, scale = statistics.fmean(given), statistics.stdev(given) + _EPSILON if divides else 1
    return [0.0 if it is None else (it - mean) / scale for it in rewards]


def reply_figures(replies: Sequence[Rollout]) -> dict[str, float | None]:
    figures = {"reward": _mean(it.reward for it in replies)}
    for name in replies[0].rewards:
        figures[f"reward_{name}"] = _mean(it.rewards[name] for it in replies)
    figures["reply_tokens"] = _mean(len(it.token_ids) for it in replies)
    figures["cut_off_share"] = _mean(it.is_cut_off for it in replies)
    return figures


def group_figures(groups: Sequence[Sequence[Rollout]]) -> dict[str, float | None]:
    rewards = [[it.reward for it in group if it.reward is not None] for group in groups]
    return {
        "reward_std": _mean(statistics.stdev(own) for own in rewards if len(own) > 1),
        "no_signal_share": _mean(len(set(own)) < 2 for own in rewards),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    given = [it for it in values if it is not None]
    return statistics.fmean(given) if given else None
