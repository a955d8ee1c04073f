"""In inference, replicas beat a pipeline: they exchange nothing, and no rank waits for another."""

from dataclasses import replace

from stagerun.planner import memory
from stagerun.planner.cluster import Cluster
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload

# Unless replicas take rows as they come free, the slowest sets the pace. A pipeline's cut allows for speeds.
_ALIKE = 0.8


def with_fewest_stages(work: Workload, cluster: Cluster) -> Workload:
    """The shortest pipeline that holds the model and its whole cache, unless a key asks for a pipeline."""
    keys, devices = work.job.parallel, cluster.devices
    if work.training or keys.pp or keys.cut or keys.schedule != "auto" or keys.compress != "none":
        return work
    speeds = [device.flops or 1 for device in devices]
    are_alike = min(speeds) >= _ALIKE * max(speeds)
    if len({device.name for device in devices}) > 1 or not all(device.capacity for device in devices):
        return work
    for ranks in (count for count in range(1, work.ranks) if not work.ranks % count):
        if not (are_alike or (ranks == 1 and work.job.balances_replicas)):
            break
        shorter = replace(work, ranks=ranks, replicas=work.ranks // ranks)
        if _has_room(Planner(shorter, cluster), shorter):
            return shorter
    return work


def _has_room(planner: Planner, work: Workload) -> bool:
    layout = planner.choose()
    if not planner.fits(layout) or any(options.offload for options in layout.memory_options):
        return False
    return not work.generates or all(
        memory.room_for_cache(work, layout, place, planner.device(layout, place))
        >= memory.largest_cache(work, len(layout.layers_of(place)))
        for place in range(layout.ranks)
    )
