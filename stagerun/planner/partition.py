"""Chooses which layers each stage gets."""

import bisect
import itertools
from collections.abc import Callable, Sequence


def improve(
    cut: list[range], ranks: list[list[int]], burden: Callable[[list[range], int], tuple[float, ...]]
) -> list[range]:
    """Takes layers from the most burdened rank for as long as that helps. `ranks` lists each one's stages."""

    def burdens(cut: list[range]) -> list[tuple[tuple[float, ...], int]]:
        return sorted(((burden(cut, rank), rank) for rank in range(len(ranks))), reverse=True)

    def score(cut: list[range]) -> tuple[list[tuple[float, ...]], int]:
        return [load for load, _ in burdens(cut)], sum(len(layers) ** 2 for layers in cut)

    while True:
        givers = [stage for stage in ranks[burdens(cut)[0][1]] if len(cut[stage]) > 1]
        best = min(
            (_move(cut, giver, taker) for giver in givers for taker in range(len(cut))),
            key=score,
            default=cut,
        )
        if score(best)[0] >= score(cut)[0]:
            return cut
        cut = best


def _move(cut: list[range], giver: int, taker: int) -> list[range]:
    sizes = [len(layers) - (stage == giver) + (stage == taker) for stage, layers in enumerate(cut)]
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def balance(costs: Sequence[int], stages: int) -> list[range]:
    """Splits the layers so that the costliest stage is as cheap as possible, and the rest are even."""
    if stages == 1:
        return [range(len(costs))]
    limit = bisect.bisect_left(
        range(sum(costs) + 1), True, key=lambda limit: _stages_needed(costs, limit) <= stages
    )
    totals = [0, *itertools.accumulate(costs)]
    starts = [
        start
        for start in range(stages - 1, len(costs))
        if totals[-1] - totals[start] <= limit and _stages_needed(costs[:start], limit) < stages
    ]
    start = min(starts, key=lambda start: abs(totals[-1] - totals[start] - totals[-1] / stages))
    return [*balance(costs[:start], stages - 1), range(start, len(costs))]


def _stages_needed(costs: Sequence[int], limit: int) -> float:
    count, load = 1, 0
    for cost in costs:
        if cost > limit:
            return float("inf")
        count, load = (count, load + cost) if load + cost <= limit else (count + 1, cost)
    return count
