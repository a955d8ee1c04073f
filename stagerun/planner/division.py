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
    """The smaller, the better. Bytes are those of all the ranks."""

    overflow: float = math.inf
    seconds: float = math.inf
    """For a step, or in inference for a pack."""
    offloaded: float = 0


def divided_to_fit(work: Workload, cluster: Cluster) -> Workload:
    """The fastest division that was found, or the same workload if it needs none, or if none helps.

    If nothing fits, it is a division that comes much closer, so that a refusal can speak of that.
    """
    if not (shapes := _shapes(work, cluster)):
        return work
    own = _outcome(work, cluster)
    # Keys that give no layout at all are the user's to fix. The caller's own planner refuses them.
    if own.overflow == math.inf or not (own.overflow or (own.offloaded and not work.generates)):
        return work
    # The hosts' room may be unknown, so a gain in speed must not need more of it.
    most_offloaded = math.inf if own.overflow else own.offloaded
    best, divided = min((_best_division(it, cluster, most_offloaded) for it in shapes), key=lambda it: it[0])
    if own.overflow:
        return divided if best.overflow < own.overflow / 2 else work
    return divided if not best.overflow and _LEAST_GAIN * best.seconds < own.seconds else work


def most_divided(work: Workload, cluster: Cluster) -> Iterator[Workload]:
    """For each depth, the deepest first. If none of these fits, no division does."""
    for shape in reversed(_shapes(work, cluster)):
        eps, cps = _sizes(shape)
        yield replace(shape, ep=eps[-1], cp=cps[-1])


def _shapes(work: Workload, cluster: Cluster) -> list[Workload]:
    """With each depth of the pipeline that the keys allow, and that leaves a choice of divisions."""
    job, ranks = work.job, len(cluster.devices)
    depths = [work.ranks]
    if not (job.parallel.pp or job.parallel.cut or job.code.task):
        depths = [
            it for it in _divisors(ranks // job.parallel.least_replicas) if it <= len(work.costs.layers)
        ]
    shapes = (replace(work, ranks=it, replicas=ranks // it) for it in depths)
    return [it for it in shapes if any(len(sizes) > 1 for sizes in _sizes(it))]


def _best_division(work: Workload, cluster: Cluster, most_offloaded: float) -> tuple[_Outcome, Workload]:
    """Walks from the least divided to whichever neighbour is best, until none is better."""
    eps, cps = _sizes(work)

    @functools.cache
    def outcome(place: tuple[int, int]) -> _Outcome:
        ep, cp = eps[place[0]], cps[place[1]]
        overflow, seconds, offloaded = _outcome(replace(work, ep=ep, cp=cp), cluster)
        seconds *= _LEAST_FURTHER_GAIN ** math.log2(ep * cp)
        return _Outcome(overflow + max(0, offloaded - most_offloaded), seconds, offloaded)

    def neighbours(ep: int, cp: int) -> Iterator[tuple[int, int]]:
        around = (ep + 1, cp), (ep, cp + 1), (ep - 1, cp), (ep, cp - 1)
        return (it for it in around if 0 <= it[0] < len(eps) and 0 <= it[1] < len(cps))

    place = len(eps) - 1, len(cps) - 1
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
        0 if planner.fits(layout) else work.replicas * planner.overflow(layout),
        planner.step_seconds(layout) / packs,
        work.replicas * sum(planner.memory(layout, it).host for it in range(layout.ranks)),
    )


def _divisors(number: int) -> list[int]:
    return [it for it in range(1, number + 1) if not number % it]
