"""Estimates what a rank will hold, and finds the least that it must recompute or offload in order to fit."""

import bisect
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from stagerun.planner.cluster import GB, Device
from stagerun.planner.layout import Layout, MemoryOptions
from stagerun.planner.sizes import CPU_BASE, GPU_BASE
from stagerun.planner.workload import Workload
from stagerun.spec.lists import OFFLOADABLE, offloaded
from stagerun.spec.sampling import ROWS_IN_FLIGHT

# What the allocator holds for each byte in use.
_FRAGMENTATION = 1.05
# The pieces of offloaded optimizer state that are on a GPU at once.
_MOST_IN_AN_UPDATE = 0.5 * GB
# Of a layer's experts: the gate and the up projection are one stack.
_LARGER_STACK = 2 / 3
# The gradients that a layer's backward pass holds at once, as a share of its activations.
_IN_BACKWARD = 0.75
# A KV cache of this size is enough: no weights are offloaded, and no job is refused, for a larger one.
_ENOUGH_CACHE = 1 * GB


class Memory(NamedTuple):
    state: float
    """Weights, gradients and optimizer state."""
    activations: float
    host: float = 0
    """What is offloaded."""

    @property
    def total(self) -> float:
        return self.state + self.activations


def peak(memory: Memory, device: Device) -> float:
    return memory.total * _FRAGMENTATION + (GPU_BASE if device.on_gpu else CPU_BASE)


def room_for_tensors(device: Device) -> float:
    return ((device.capacity or math.inf) - peak(Memory(0, 0), device)) / _FRAGMENTATION


def overflow(memory: Memory, device: Device) -> float:
    on_device = peak(memory, device) - device.capacity if device.capacity else 0
    on_host = memory.host - device.host_room if device.host_room else 0
    return max(0, on_device) + max(0, on_host)


def estimate(work: Workload, layout: Layout, rank: int, device: Device, options: MemoryOptions) -> Memory:
    state, state_on_host = _state(work, layout, rank, options)
    activations, activations_on_host = _activations(work, layout, rank, options)
    if work.long_held_out:
        evaluating = replace(work, training=False, long_packs=work.long_held_out)
        activations = max(activations, _pass_activations(evaluating, layout, rank, options)[0])
    if work.generates:
        room = room_for_tensors(device) - state - activations
        activations += _cache(work, len(layout.layers_of(rank)), room)
    if not device.on_gpu:
        state, state_on_host = state + state_on_host, 0
        # The layers load before the ends do, and before there are any activations.
        ends = sum(part.frozen for part in work.parts(layout, rank)[1])
        activations = max(activations, work.costs.loading_bytes - ends)
    return Memory(state, activations, state_on_host + activations_on_host)


def saved_bytes(work: Workload, layout: Layout, rank: int) -> float:
    """The rank's part of a checkpoint."""
    whole = sum(part.trainable for parts in work.parts(layout, rank) for part in parts)
    whole += work.ep * sum(part.trainable for part in work.experts(layout, rank))
    return whole * work.costs.trained.in_checkpoint / work.replicas


def cheapest_options(
    work: Workload, layout: Layout, rank: int, device: Device, may_recompute: bool
) -> MemoryOptions:
    """The cheapest options that fit and that the keys allow. If none fit, those that come closest."""
    asked, depth = work.job.parallel.recompute, len(layout.layers_of(rank))
    least = depth if asked and work.training else 0
    most = depth if asked is None and work.training and may_recompute else least

    def over(options: MemoryOptions) -> float:
        return overflow(estimate(work, layout, rank, device, options), device)

    candidates = [MemoryOptions(most, offload) for offload in _offloads(work, device)]
    best = next((it for it in candidates if not over(it)), None)
    if best is None:
        return min(candidates, key=over)
    if "activations" in best.offload and work.job.parallel.offload is None:
        # A recomputed layer has only its input to move, which takes far less time and host memory.
        return best
    count = bisect.bisect_left(
        range(most), True, least, key=lambda it: not over(MemoryOptions(it, best.offload))
    )
    return MemoryOptions(count, best.offload)


def _offloads(work: Workload, device: Device) -> list[frozenset[str]]:
    """The sets of things that may be offloaded, cheapest first."""
    asked = work.job.parallel.offload
    can = {"activations", "optimizer"} if work.training else set()
    if any(layer.frozen for layer in work.costs.layers) and not work.is_sharded:
        can.add("weights")
    if not device.on_gpu:
        can.clear()
    if asked is not None:
        return [offloaded(asked) & can]
    kinds = [kind for kind in OFFLOADABLE if kind in can]
    candidates = [
        set(some) for count in range(len(kinds) + 1) for some in itertools.combinations(kinds, count)
    ]
    return [frozenset(it) for it in sorted(candidates, key=lambda it: ("weights" in it, "optimizer" in it))]


def room_for_cache(work: Workload, layout: Layout, rank: int, device: Device) -> float:
    options = layout.memory_options_of(rank)
    used = _state(work, layout, rank, options)[0]
    # Training generates between its steps, when it holds no activations.
    used += _activations(replace(work, training=False), layout, rank, options)[0]
    return room_for_tensors(device) - used


def room_beside_training(work: Workload, layout: Layout, rank: int, device: Device) -> float:
    """For a cache that lasts through the steps. Its graphs keep a forward pass's activations too."""
    training = estimate(work, layout, rank, device, layout.memory_options_of(rank)).activations
    return room_for_cache(work, layout, rank, device) - training


def largest_cache(work: Workload, layers: int) -> float:
    """The KV cache's bytes with every row in flight at its longest."""
    keys = work.job.infer
    return min(
        (keys.cache_gb or math.inf) * GB, _cache_of_rows(work, layers, keys.rows_in_flight or ROWS_IN_FLIGHT)
    )


def _cache_of_rows(work: Workload, layers: int, rows: int) -> float:
    return (work.tokens_in(rows) + rows * work.job.infer.max_new_tokens) * layers * work.costs.cache_bytes


def _cache(work: Workload, layers: int, room: float) -> float:
    """The KV cache to plan for. Running down to a quarter of the rows at once beats offloading."""
    largest = largest_cache(work, layers)
    least = max(min(largest / 4, _ENOUGH_CACHE), _cache_of_rows(work, layers, work.ranks))
    # A byte is left over, so that rounding cannot make it overflow.
    return min(largest, max(room - 1, least))


def _state(work: Workload, layout: Layout, rank: int, options: MemoryOptions) -> tuple[float, float]:
    """Bytes on the device, and on the host."""
    costs, (layers, ends) = work.costs, work.parts(layout, rank)
    trainable, state, host = work.held(layout, rank, "trainable"), work.held(layout, rank, "resident"), 0.0
    if work.is_sharded:
        sizes = sorted(part.gathered for part in layers)
        state += sum(sizes if layout.stays_gathered else sizes[-2:])
        state += sum(part.gathered for part in ends)
    if work.keeps_starting_weights:
        # FSDP's shards are in fp32.
        size = 4 if work.is_sharded else costs.value_bytes
        host += trainable * size
    if "optimizer" in options.offload:
        moved = trainable * costs.trained.offloadable
        state, host = state - moved + min(moved / 2, _MOST_IN_AN_UPDATE), host + moved
    if "weights" in options.offload:
        frozen = sorted(work.frozen_layers(layout, rank))
        # One layer runs while the next arrives.
        state, host = state - sum(frozen[:-2]), host + sum(frozen)
    return state, host


def _activations(work: Workload, layout: Layout, rank: int, options: MemoryOptions) -> tuple[float, float]:
    """Bytes on the device, and on the host."""
    if not work.generates:
        return _pass_activations(work, layout, rank, options)
    # A long prompt goes through the cache in pieces.
    largest = max(part.activations for part in work.parts(layout, rank)[0])
    return largest / 2 * work.job.data.micro_tokens, 0


def _pass_activations(
    work: Workload, layout: Layout, rank: int, options: MemoryOptions
) -> tuple[float, float]:
    costs, schedule, one_pack = work.costs, layout.schedule, work.tokens_in(1)
    layers, _ = work.parts(layout, rank)
    microbatches = schedule.microbatches(work.packs, work.ranks)
    largest = max(part.activations for part in layers)
    total, on_host, reused = largest / 2 * one_pack, 0.0, 0.0
    if work.training:
        flying = schedule.in_flight(rank, work.ranks, work.packs) if work.ranks > 1 else 1
        kept: float = options.recomputed * costs.token_bytes
        kept += sum(part.saved for part in layers[options.recomputed :])
        kept += costs.tower.saved if 0 in layout.stages_of(rank) else 0
        kept *= work.tokens_in(flying / schedule.stages_per_rank)
        if "activations" in options.offload:
            staying = 2 * (costs.token_bytes if options.recomputed == len(layers) else largest)
            kept, on_host = min(kept, staying * one_pack), kept
        # A recomputed layer builds its activations again. Offloaded ones arrive while another layer runs.
        is_rebuilt = bool(options.recomputed) or "activations" in options.offload
        working = (is_rebuilt + _IN_BACKWARD) * largest * one_pack
        total = kept + working
        # A stack's gradient is built whole, and then added to the step's sum.
        stack = (
            _LARGER_STACK
            * costs.value_bytes
            * max((it.trainable for it in work.experts(layout, rank)), default=0)
        )
        total += stack
        if work.ranks == 1:
            # The logits are freed before the layers' backward pass, which then takes the same memory.
            reused = stack + (working if options.recomputed == len(layers) else 0)
    if len(layout.cut) - 1 in layout.stages_of(rank):
        waiting = work.packs if schedule.name in ("gpipe", "looped_bfs") and work.ranks > 1 else 1
        with_logits = min(one_pack * work.cp, costs.head_tokens)
        total += max(0, costs.head.activations * with_logits * (waiting + 1 if work.training else 1) - reused)
    # torch keeps a buffer for each microbatch that a stage receives, in both directions.
    if work.ranks > 1:
        total += 2 * schedule.stages_per_rank * costs.token_bytes * work.tokens_in(microbatches)
    return total, on_host
