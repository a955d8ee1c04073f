"""Divides the experts, or the packs, of a job that fits in no other way. Both cost traffic in each layer."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from stagerun.common.errors import JobError
from stagerun.planner.cluster import Cluster
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload


def divided_to_fit(work: Workload, cluster: Cluster) -> Workload:
    """The same workload if it fits, or if nothing helps. Otherwise the fastest of the least divided ones."""
    keys, ranks = work.job.parallel, len(cluster.devices)
    if not any(_divisions(replace(work, replicas=ranks))) or not _lacks_memory(work, cluster):
        return work
    is_free = not (keys.pp or keys.cut)
    depths = [it for it in _divisors(ranks) if it <= len(work.costs.layers)] if is_free else [work.ranks]
    found = []
    for stages in (it for it in depths if not ranks // it % keys.least_replicas):
        candidates = list(_divisions(replace(work, ranks=stages, replicas=ranks // stages)))
        # If the most divided one does not fit, none does.
        if candidates and _seconds(candidates[-1], cluster) is not None:
            found.append(next((time, it) for it in candidates if (time := _seconds(it, cluster)) is not None))
    return min(found, key=lambda it: it[0])[1] if found else work


def _divisions(work: Workload) -> Iterator[Workload]:
    """Those that the keys leave open, the least divided first."""
    keys, (experts, heads), sizes = work.job.parallel, work.divisible, _divisors(work.replicas)
    eps = [keys.ep] if keys.ep else [it for it in sizes if it == 1 or (experts and not experts % it)]
    cps = [keys.cp] if keys.cp else [it for it in sizes if it <= heads]
    for ep, cp in sorted(((ep, cp) for ep in eps for cp in cps), key=lambda it: (it[0] * it[1], it[1])):
        if (ep, cp) != (keys.ep or 1, keys.cp or 1):
            yield replace(work, ep=ep, cp=cp)


def _lacks_memory(work: Workload, cluster: Cluster) -> bool:
    """Keys that give no layout at all are the user's to mend. The caller's own planner refuses them."""
    with contextlib.suppress(JobError):
        planner = Planner(work, cluster)
        return work.ranks <= len(work.costs.layers) and not planner.fits(planner.choose())
    return False


def _seconds(work: Workload, cluster: Cluster) -> float | None:
    """For a step, or in inference for a pack. None unless it fits."""
    with contextlib.suppress(JobError):
        planner = Planner(work, cluster)
        if work.ranks <= len(work.costs.layers) and planner.fits(layout := planner.choose()):
            return planner.step_seconds(layout) / (
                1 if work.training else work.packs * work.replicas / work.cp
            )
    return None


def _divisors(number: int) -> list[int]:
    return [it for it in range(1, number + 1) if not number % it]
