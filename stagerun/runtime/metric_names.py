"""Keeps two metrics from sharing a name, since the later would hide the earlier."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stagerun.common.errors import AgreedError

LARGEST_VALUE = 1e30
"""Of a reward or a score. Their sums must stay finite in fp32, in which trackers keep them."""


class Metric(NamedTuple):
    name: str
    origin: str
    """What it measures, for a message."""
    value: Any = None

    def of_set(self, name: str) -> "Metric":
        """The same for one set of a mix. Without a mix, the set has no name."""
        return (
            Metric(f"{self.name}_{name}", f"{self.origin} on the set {name!r}", self.value) if name else self
        )


class MetricNames:
    """Remembers whose each name is. All ranks must give it the same metrics."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix, self._origins = prefix, dict[str, str]()

    def values(self, metrics: Iterable[Metric]) -> dict[str, Any]:
        """By name, with the prefix."""
        found = {}
        for name, origin, value in metrics:
            if (owner := self._origins.setdefault(name, origin)) != origin:
                raise AgreedError(
                    f"Two metrics would be named {self._prefix}{name}: {owner}, and {origin}. Rename one."
                )
            found[self._prefix + name] = value
        return found


def metrics_of(owner: str, values: Mapping[str, Any]) -> list[Metric]:
    return [Metric(name, f"{owner} {name}", value) for name, value in values.items()]


def is_number(value: Any, largest: float = LARGEST_VALUE) -> bool:
    try:
        return math.fabs(value) <= largest
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are not None. Infinities of both signs give NaN."""
    given = [it for it in values if it is not None]
    if not all(map(math.isfinite, given)):
        return sum(given)
    return statistics.fmean(given) if given else None
