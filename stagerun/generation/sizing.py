"""How many slots and blocks the cache gets. Every rank arrives at the same numbers."""

import decimal
import math
from typing import NamedTuple

from stagerun.common.errors import JobError
from stagerun.models.kv_cache import KVCache, blocks_for
from stagerun.parallel.mesh import Mesh

_GB = 2**30
# Sampling's copies of the logits, for each of their values.
_SAMPLING_BYTES = 40
# Of the memory that is left. The rest is for a batch of many prompts, and for CUDA graphs.
_CACHE_SHARE = 0.8


class CacheSize(NamedTuple):
    slots: int
    blocks: int
    bytes: float
    """On the rank that has most."""
    is_bound: bool
    """Whether that is less than the rows could use."""


def room_for_cache(free_bytes: float, logits: float) -> float:
    """`logits` is the most that this rank samples from in one batch."""
    room = free_bytes * _CACHE_SHARE
    return max(room - _SAMPLING_BYTES * logits, room / 2)


def slots_that_fit(
    trials: list[KVCache], max_length: int, free_bytes: float, logits: float, cache_gb: float | None
) -> float:
    """How many sequences of `max_length` this rank has room for. `logits` are those for each slot."""
    row = max(1, sum(it.row_bytes(max_length) for it in trials))
    return min(
        free_bytes * _CACHE_SHARE / (row + _SAMPLING_BYTES * logits), (cache_gb or math.inf) * _GB / row
    )


def choose_rings(
    mesh: Mesh, trials: list[KVCache], max_length: int, usual_length: int, room: float, cache_gb: float | None
) -> None:
    """If the longest row would not fit without ring buffers, it gets them however short the others are."""
    room = min(room, (cache_gb or math.inf) * _GB)
    is_too_large = any(mesh.gather(sum(it.row_bytes(max_length) for it in trials) > room))
    for trial in trials:
        trial.plan_rings(max_length, max_length if is_too_large else usual_length)


def size_cache(
    mesh: Mesh,
    trials: list[KVCache],
    slots: int,
    blocks: int,
    max_length: int,
    room: float,
    cache_gb: float | None,
    usual_length: int = 0,
) -> CacheSize:
    """Up to `slots` and `blocks`, within this rank's `room`. There is always enough for one sequence."""
    least = blocks_for(max_length)
    ranks = mesh.gather(
        (sum(it.block_bytes for it in trials), sum(it.slot_bytes(max_length) for it in trials), room)
    )
    one_row = max(block * least + slot for block, slot, _ in ranks)
    if cache_gb and one_row > cache_gb * _GB:
        # Rounded up, so that the number is itself enough.
        needed = decimal.Context(3, decimal.ROUND_UP).create_decimal(one_row / _GB)
        raise JobError(
            f"One row of up to {max_length:,} tokens needs a cache of {needed:f} GB. "
            "Raise infer.cache_gb, or lower infer.max_new_tokens."
        )
    if cache_gb:
        ranks = [(block, slot, min(own, cache_gb * _GB)) for block, slot, own in ranks]
    wanted = slots, blocks
    for block, slot, own in ranks:
        if slot:
            # States and rings must leave blocks for sequences of the usual length, or else half the greatest.
            usual = min(least, blocks_for(usual_length)) or least / 2
            slots = max(1, int(min(slots, own / (slot + block * usual), (own - block * least) / slot)))
    blocks = min(blocks, slots * least)
    for block, slot, own in ranks:
        if block:
            blocks = max(least, int(min(blocks, (own - slot * slots) / block)))
    most = max(block * blocks + slot * slots for block, slot, _ in ranks)
    return CacheSize(slots, blocks, most, (slots, blocks) != wanted)
