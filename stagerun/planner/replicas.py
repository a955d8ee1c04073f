"""Finds where replicas beat a pipeline.

In inference they always do: they exchange nothing, and no rank waits for another. In training they take more
memory and traffic, and pay only if the pipeline would be idle for long, as behind a vision tower.
"""

from dataclasses import replace

from stagerun.planner import memory
from stagerun.planner.cluster import Cluster
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload

# Unless replicas take rows as they come free, the slowest sets the pace. A pipeline's cut allows for speeds.
_ALIKE = 0.8
_LEAST_GAIN_IN_TRAINING = 1.2


def with_fewest_stages(work: Workload, cluster: Cluster) -> Workload:
    """The shortest pipeline that holds the model and its whole cache, unless a key asks for a pipeline."""
    keys, devices = work.job.parallel, cluster.devices
    if keys.pp or keys.least_replicas > 1 or keys.cut or keys.schedule != "auto" or keys.compress != "none":
        return work
    speeds = [device.flops or 1 for device in devices]
    are_alike = min(speeds) >= _ALIKE * max(speeds)
    if len({device.name for device in devices}) > 1 or not all(device.capacity for device in devices):
        return work
    if work.training and not all(device.flops for device in devices):
        return work
    for ranks in (count for count in range(1, work.ranks) if not work.ranks % count):
        if not (are_alike or (ranks == 1 and work.job.balances_replicas and not work.training)):
            break
        shorter = replace(work, ranks=ranks, replicas=len(devices) // ranks)
        if _has_room(Planner(shorter, cluster), shorter) and (
            not work.training or _gains(shorter, work, cluster)
        ):
            return shorter
    return work


def _gains(shorter: Workload, work: Workload, cluster: Cluster) -> bool:
    new, old = (it.step_seconds(it.choose()) for it in (Planner(shorter, cluster), Planner(work, cluster)))
    return _LEAST_GAIN_IN_TRAINING * new <= old


def _has_room(planner: Planner, work: Workload) -> bool:
    layout = planner.choose()
    if not planner.fits(layout) or any(
        options.offload or options.recomputed for options in layout.memory_options
    ):
        return False
    return not work.generates or all(
        memory.room_for_cache(work, layout, place, planner.device(layout, place))
        >= memory.largest_cache(work, len(layout.layers_of(place)))
        for place in range(layout.ranks)
    )
