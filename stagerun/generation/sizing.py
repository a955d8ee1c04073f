"""How many rows and blocks the cache gets. Every rank arrives at the same numbers."""

import decimal
from typing import NamedTuple

from stagerun.common.errors import JobError
from stagerun.models.kv_cache import KVCache, blocks_for
from stagerun.parallel.mesh import Mesh

_GB = 2**30


class CacheSize(NamedTuple):
    slots: int
    blocks: int
    bytes: float
    """On the rank that has most."""
    is_bound: bool
    """Whether that is less than the rows could use."""


def size_cache(
    mesh: Mesh,
    trials: list[KVCache],
    slots: int,
    blocks: int,
    positions: int,
    room: float,
    cache_gb: float | None,
) -> CacheSize:
    """Up to `slots` and `blocks`, within the `room` that this rank has left. One row always gets its own."""
    least = blocks_for(positions)
    ranks = mesh.gather(
        (sum(it.block_bytes for it in trials), sum(it.slot_bytes(positions) for it in trials), room)
    )
    one_row = max(block * least + slot for block, slot, _ in ranks)
    if cache_gb and one_row > cache_gb * _GB:
        # Rounded up, so that the figure is itself enough.
        needed = decimal.Context(3, decimal.ROUND_UP).create_decimal(one_row / _GB)
        raise JobError(
            f"One row of up to {positions:,} tokens needs a cache of {needed:f} GB. "
            "Raise infer.cache_gb, or lower infer.max_new_tokens."
        )
    if cache_gb:
        ranks = [(block, slot, min(own, cache_gb * _GB)) for block, slot, own in ranks]
    wanted = slots, blocks
    for block, slot, own in ranks:
        if slot:
            # Recurrent states leave room for rows of half the longest's length.
            slots = max(
                1, int(min(slots, min(own / (slot + block * least / 2), (own - block * least) / slot)))
            )
    blocks = min(blocks, slots * least)
    for block, slot, own in ranks:
        if block:
            blocks = max(least, int(min(blocks, (own - slot * slots) / block)))
    most = max(block * blocks + slot * slots for block, slot, _ in ranks)
    return CacheSize(slots, blocks, most, (slots, blocks) != wanted)
