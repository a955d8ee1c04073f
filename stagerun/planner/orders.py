"""The orders of the ranks that are worth comparing."""

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence

from torch.distributed import new_group

from stagerun.planner.cluster import Cluster

# Up to this many ranks, every order is tried.
_MOST_PERMUTED = 4


def orders(cluster: Cluster, replicas: int) -> list[tuple[int, ...]]:
    """The plain order comes first. In it, neighbouring ranks are the replicas of a stage."""
    found = []
    for chain in _chains(cluster):
        stages = len(chain) // replicas
        # Along a chain lie either the replicas of each stage, or the stages of each pipeline.
        by_stage = [chain[start : start + replicas] for start in range(0, len(chain), replicas)]
        by_pipeline = [chain[stage::stages] for stage in range(stages)]
        found += [tuple(rank for own in it for rank in sorted(own)) for it in (by_stage, by_pipeline)]
    return list(dict.fromkeys(found))


def is_possible(order: Sequence[int], replicas: int) -> bool:
    """In older releases of torch, the ranks of each pipeline must ascend."""
    if "sort_ranks" in inspect.signature(new_group).parameters:
        return True
    return all(before < after for before, after in zip(order, order[replicas:], strict=False))


def _chains(cluster: Cluster) -> Iterator[Sequence[int]]:
    devices = cluster.devices
    ranks = range(len(devices))
    if len(ranks) <= _MOST_PERMUTED:
        yield from itertools.permutations(ranks)
        return
    yield ranks
    yield _along_fast_links(cluster)
    sizes = [(device.capacity or math.inf, device.flops or 0) for device in devices]
    if len(set(sizes)) > 1:
        largest = {it.node: max(sizes[r] for r in ranks if devices[r].node == it.node) for it in devices}
        whole_nodes = sorted(ranks, key=lambda it: (largest[devices[it].node], devices[it].node, sizes[it]))
        for chain in (sorted(ranks, key=sizes.__getitem__), whole_nodes):
            yield chain
            yield chain[::-1]


def _along_fast_links(cluster: Cluster) -> list[int]:
    chain, left = [0], list(range(1, len(cluster.devices)))
    while left:
        chain.append(max(left, key=lambda rank: cluster.link(chain[-1], rank).rate))
        left.remove(chain[-1])
    return chain
