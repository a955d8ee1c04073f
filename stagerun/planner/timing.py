"""Estimates how long a step takes, from the ranks' matmul rates and their links."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from stagerun.planner.cluster import PCIE_RATE, Cluster, Device, Link
from stagerun.planner.layout import Layout, MemoryOptions, why_backward_stays_whole
from stagerun.planner.workload import Workload

# Bytes a second: between a GPU and pinned memory, and at most through gloo.
_OFFLOAD_RATE, _GLOO_RATE = PCIE_RATE, 1.5e9
# A pack's copy between a GPU and plain memory, which leaves the GPU with nothing queued.
_HOST_COPY = Link(4e9, 1e-3)
# Used if nothing was measured. Only the ranks' shares of the work matter then, so any rate will do.
_ANY_FLOPS = 1e14
# A byte for each value, and a bf16 scale for each 32.
_INT8_BYTES = 1 + 2 / 32
# Attention's backward pass computes its scores again.
_ATTENTION_BACKWARD = 2.5
# Bytes a second between nodes, for an exchange over a link that is not known: 200 Gbit/s.
_FAST_NETWORK = 25e9
# The share of a step's tokens that are distinct. Natural text has fewer.
_DISTINCT_TOKENS = 0.25


def pack_seconds(work: Workload, layout: Layout, rank: int, device: Device, options: MemoryOptions) -> float:
    """What this rank spends on one pack."""
    costs, tokens = work.costs, work.pack_tokens
    layers, ends = work.parts(layout, rank)
    multiplications = sum(part.passes * part.work for part in layers + ends)
    multiplications += sum(part.work for part in layers[: options.recomputed] if part.saved)
    for index, layer in enumerate(layers):
        passes = 1 + (_ATTENTION_BACKWARD + (index < options.recomputed) if layer.saved else 0)
        multiplications += passes * costs.long_attention(layer, work.document_tokens)
    moved = 0.0
    if "weights" in options.offload:
        moved += (2 if work.training else 1) * sum(work.frozen_layers(layout, rank))
    if "activations" in options.offload:
        kept = options.recomputed * costs.token_bytes + sum(it.saved for it in layers[options.recomputed :])
        moved += 2 * tokens * kept
    return 2 * tokens * multiplications / (device.flops or _ANY_FLOPS) + moved / _OFFLOAD_RATE


def update_seconds(work: Workload, layout: Layout, rank: int, options: MemoryOptions) -> float:
    """What moving an offloaded optimizer's state, there and back, adds to a step."""
    if "optimizer" not in options.offload:
        return 0
    return 2 * work.held(layout, rank, "trainable") * work.costs.trained.offloadable / _OFFLOAD_RATE


def pack_bytes(work: Workload) -> float:
    """What crosses a boundary for one pack, one way."""
    size = work.pack_tokens * work.costs.token_bytes
    return size * _INT8_BYTES / work.costs.value_bytes if work.job.parallel.compress == "int8" else size


def tied_bytes(work: Workload, layout: Layout) -> float:
    """What the first and the last rank exchange in a step for a tied table, each way."""
    costs = work.costs
    if not (costs.tied and costs.head.trainable) or layout.schedule.v_shaped or work.ranks == 1:
        return 0
    if work.is_sharded:
        return 4 * costs.head.trainable / work.replicas
    distinct = _DISTINCT_TOKENS * work.packs * work.job.data.micro_tokens
    return 4 * min(costs.head.trainable, distinct * costs.width)


def step_seconds(work: Workload, layout: Layout, cluster: Cluster, busy: Sequence[float]) -> float:
    """`busy` has each rank's `pack_seconds`."""
    schedule = layout.schedule
    cannot_split = schedule.splits_backward and why_backward_stays_whole(work.job, layout)
    bubble = (1 / 2 if cannot_split else schedule.bubble) * (work.ranks - 1) * max(busy)
    period, crossing = _period_and_crossing(work, layout, cluster, busy)
    seconds = work.packs * period + bubble + crossing
    tied = _Loads(cluster, _pairs(work, layout, 0, work.ranks - 1), tied_bytes(work, layout))
    sums = _Loads(cluster)
    for rank in range(work.ranks):
        ranks = layout.replicas_of(rank, work.replicas)
        ring = zip(ranks, ranks[1:] + ranks[:1], strict=True)
        # A ring's links between two nodes run in opposite directions, and so do not share a rate.
        sums.add(
            {_channel(cluster, *pair): pair for pair in ring}.values(), replica_bytes(work, layout, rank)
        )
    update = max(
        update_seconds(work, layout, rank, layout.memory_options_of(rank)) for rank in range(work.ranks)
    )
    return seconds + tied.seconds + sums.seconds + update


def replica_bytes(work: Workload, layout: Layout, rank: int) -> float:
    """What a rank sends to another replica in a step: for summing gradients, and for FSDP's gathers."""
    parts = [part for own in work.parts(layout, rank) for part in own]
    gradients = 4 * sum(part.trainable for part in parts)
    size: float = 2 * gradients
    if work.is_sharded:
        weights = sum(part.frozen + part.trainable * work.costs.value_bytes for part in parts)
        size = weights + gradients
        if not layout.stays_gathered:
            size = work.packs * (size + (weights if work.training else 0))
    of_experts = 8 * sum(part.trainable for part in work.experts(layout, rank))
    return size * (work.replicas - 1) / work.replicas + of_experts * (1 - work.ep / work.replicas)


def exchange_bytes(work: Workload, layout: Layout, rank: int) -> tuple[float, float]:
    """What a rank sends for one pack inside its layers: to the experts and back, and around attention."""
    costs, layers = work.costs, work.parts(layout, rank)[0]
    passes = (2 + layout.memory_options_of(rank).recomputed / len(layers)) if work.training else 1
    to_experts = 2 * costs.active_experts * costs.width * costs.value_bytes * len(work.experts(layout, rank))
    to_heads = (2 * costs.attention_width * costs.value_bytes + costs.cache_bytes) * len(layers)
    tokens = passes * work.pack_tokens
    return tokens * to_experts * (1 - 1 / work.ep), tokens * to_heads * (1 - 1 / work.cp)


def exchange_seconds(work: Workload, layout: Layout, rank: int, cluster: Cluster) -> float:
    """At the rate of the slowest link within a group."""
    ranks, seconds = layout.replicas_of(rank, work.replicas), 0.0
    for size, count in zip(exchange_bytes(work, layout, rank), (work.ep, work.cp), strict=True):
        pairs = (it for place, it in enumerate(itertools.pairwise(ranks), 1) if place % count)
        seconds += size and size / min(_exchange_rate(cluster, *it) for it in pairs)
    return seconds


def _exchange_rate(cluster: Cluster, one: int, other: int) -> float:
    """Unlike a pipeline's traffic, an exchange is too large to count as free where the link is unknown."""
    if (rate := cluster.link(one, other).rate) < math.inf:
        return rate
    first, second = cluster.devices[one], cluster.devices[other]
    return min(first.peer_rate, second.peer_rate, math.inf if first.node == second.node else _FAST_NETWORK)


class _Loads:
    """Transfers that run at once. All those between two nodes share one link."""

    def __init__(self, cluster: Cluster, pairs: Iterable[tuple[int, int]] = (), size: float = 0) -> None:
        self._cluster = cluster
        self._seconds: dict[Hashable, float] = defaultdict(float)
        self.add(pairs, size)

    def add(self, pairs: Iterable[tuple[int, int]], size: float, most_rate: float = math.inf) -> None:
        for pair in pairs if size else ():
            self._seconds[_channel(self._cluster, *pair)] += size / min(
                self._cluster.link(*pair).rate, most_rate
            )

    @property
    def seconds(self) -> float:
        return max(self._seconds.values(), default=0)


def _channel(cluster: Cluster, one: int, other: int) -> Hashable:
    nodes = frozenset((cluster.devices[one].node, cluster.devices[other].node))
    return nodes if len(nodes) > 1 else (min(one, other), max(one, other))


def _pairs(work: Workload, layout: Layout, one: int, other: int) -> list[tuple[int, int]]:
    """In each pipeline, the ranks at these two places."""
    return list(
        zip(layout.replicas_of(one, work.replicas), layout.replicas_of(other, work.replicas), strict=True)
    )


def _period_and_crossing(
    work: Workload, layout: Layout, cluster: Cluster, busy: Sequence[float]
) -> tuple[float, float]:
    """The time from one pack to the next once the pipeline is full, and the time that a pack is on links."""
    rank_of = {stage: rank for rank in range(work.ranks) for stage in layout.stages_of(rank)}
    size, ways, schedule = pack_bytes(work), 2 if work.training else 1, layout.schedule
    occupied, crossing, loads = list(busy), 0.0, _Loads(cluster)
    most_rate = _GLOO_RATE if layout.through_host else math.inf
    for ends in itertools.pairwise(rank_of[stage] for stage in range(len(layout.cut))):
        if ends[0] == ends[1]:
            continue
        pairs, own = _pairs(work, layout, *ends), _Loads(cluster)
        own.add(pairs, size, most_rate)
        loads.add(pairs, size, most_rate)
        transfer = own.seconds + max(cluster.link(*pair).delay for pair in pairs)
        crossing += ways * transfer
        # With NCCL, torch's schedules compute nothing while they wait for a transfer.
        for rank in ends if cluster.uses_nccl else ():
            occupied[rank] += ways * _HOST_COPY.seconds(size) if layout.through_host else transfer
    flying = schedule.in_flight(0, work.ranks, work.packs) if schedule.stages_per_rank == 1 else work.ranks
    # A further pack starts only when an earlier one is back.
    round_trip = (sum(busy) + crossing) / flying if work.training and flying < work.packs else 0
    return max(*occupied, loads.seconds, round_trip), crossing
