"""Divides a host's cores and GPUs among the ranks on it."""

from collections.abc import Mapping

from stagerun.common.environment import NODE_RANKS
from stagerun.common.signals import LOCAL_JOB


def host_share(
    environment: Mapping[str, str], nodes: int, processes: int, cores: int, gpus: int
) -> dict[str, str]:
    """The variables that confine one node's ranks. On a local scheduler, all nodes share one host."""
    local = environment.get("TORCHX_JOB_ID", "").startswith("local") or LOCAL_JOB in environment
    neighbours = nodes if local else 1
    # A container sees all of its host's cores, although it may use only its quota.
    cores = min(cores, neighbours * int(environment.get("STAGERUN_CORES", cores)))
    sizes = [processes] * neighbours
    if local and NODE_RANKS in environment:
        sizes = [int(size) for size in environment[NODE_RANKS].split(",")]
    share = {"OMP_NUM_THREADS": environment.get("OMP_NUM_THREADS", str(max(1, cores // sum(sizes))))}
    if neighbours > 1 and gpus >= sum(sizes):
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        node, spare = int(environment["STAGERUN_NODE"]), (gpus - sum(sizes)) // neighbours
        start = sum(sizes[:node]) + node * spare
        share["CUDA_VISIBLE_DEVICES"] = ",".join(visible[start : start + sizes[node] + spare])
    return share
