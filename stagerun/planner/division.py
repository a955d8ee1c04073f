"""Divides the experts, or the packs, of a job that does not fit, or that would lose more time by offloading.

Both cost traffic in each layer, so a job that fits without offloading is left as it is.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from stagerun.common.errors import JobError
from stagerun.planner.cluster import Cluster
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload

# Divided layers are not compiled, which the estimates leave out. So dividing at all must gain this much.
_LEAST_GAIN = 1.2
# And each further halving of a rank's share must gain this much.
_LEAST_FURTHER_GAIN = 1.03


class _Outcome(NamedTuple):
    """The smaller, the better."""

    overflow: float = math.inf
    seconds: float = math.inf
    """For a step, or in inference for a pack."""
    offloads: bool = False


def divided_to_fit(work: Workload, cluster: Cluster) -> Workload:
    """The same workload if it needs no division, or if none helps. Otherwise the fastest that was found."""
    job, ranks = work.job, len(cluster.devices)
    depths = [work.ranks]
    if not (job.parallel.pp or job.parallel.cut or job.code.task):
        depths = [
            it for it in _divisors(ranks // job.parallel.least_replicas) if it <= len(work.costs.layers)
        ]
    shapes = [replace(work, ranks=it, replicas=ranks // it) for it in depths]
    shapes = [it for it in shapes if any(len(sizes) > 1 for sizes in _sizes(it))]
    if not shapes:
        return work
    own = _outcome(work, cluster)
    # Keys that give no layout at all are the user's to fix. The caller's own planner refuses them.
    if own.overflow == math.inf or not (own.overflow or (own.offloads and not work.generates)):
        return work
    best, divided = min((_best_division(it, cluster) for it in shapes), key=lambda it: it[0])
    return (
        divided if not best.overflow and (own.overflow or _LEAST_GAIN * best.seconds < own.seconds) else work
    )


def _best_division(work: Workload, cluster: Cluster) -> tuple[_Outcome, Workload]:
    """Walks from the least divided to whichever neighbour is best, until none is better."""
    eps, cps = _sizes(work)

    @functools.cache
    def outcome(place: tuple[int, int]) -> _Outcome:
        ep, cp = eps[place[0]], cps[place[1]]
        found = _outcome(replace(work, ep=ep, cp=cp), cluster)
        return found._replace(seconds=found.seconds * _LEAST_FURTHER_GAIN ** math.log2(ep * cp))

    def neighbours(ep: int, cp: int) -> Iterator[tuple[int, int]]:
        around = (ep + 1, cp), (ep, cp + 1), (ep - 1, cp), (ep, cp - 1)
        return (it for it in around if 0 <= it[0] < len(eps) and 0 <= it[1] < len(cps))

    place = len(eps) - 1, len(cps) - 1
    # If the most divided one does not fit, none does.
    if not outcome(place).overflow:
        fitting, place = place, (0, 0)
        while outcome(nearby := min(neighbours(*place), key=outcome)) < outcome(place):
            place = nearby
        place = min(place, fitting, key=outcome)
    return outcome(place), replace(work, ep=eps[place[0]], cp=cps[place[1]])


def _sizes(work: Workload) -> tuple[list[int], list[int]]:
    """Those of `ep` and of `cp` that the keys and the model allow."""
    keys, (experts, heads), sizes = work.job.parallel, work.divisible, _divisors(work.replicas)
    eps = [keys.ep] if keys.ep else [it for it in sizes if it == 1 or (experts and not experts % it)]
    return eps, [keys.cp] if keys.cp else [it for it in sizes if it <= heads]


def _outcome(work: Workload, cluster: Cluster) -> _Outcome:
    try:
        planner = Planner(work, cluster)
        layout = planner.choose()
    except JobError:
        return _Outcome()
    packs = 1 if work.training else work.packs * work.replicas / work.cp
    return _Outcome(
        0 if planner.fits(layout) else planner.overflow(layout),
        planner.step_seconds(layout) / packs,
        any(it.offload for it in layout.memory_options),
    )


def _divisors(number: int) -> list[int]:
    return [it for it in range(1, number + 1) if not number % it]
