"""Causal attention over a paged cache, on a GPU. One launch serves the prompts, and one the single tokens.

The grids and buffers follow from the number of tokens, and all else about the rows is in tensors. So a CUDA
graph of it holds for any rows. The batch never decides which specialisations run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagerun.models.kernels.masks import Scoring
from stagerun.models.kv_cache import BLOCK, TILE, DecodeBatch

# In a small batch, a single token's context is split over programs, until there are enough to fill a GPU.
_ENOUGH_PROGRAMS, _MOST_SPLITS, _LEAST_KEYS = 2048, 32, 256
# The rows of one matrix instruction.
_LEAST_ROWS = 16


def attend(
    batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, window: int, scoring: Scoring
) -> Tensor:
    """The query and the output are tokens by heads by width, and contiguous."""
    (tokens, heads, key_width), key_heads, value_width = query.shape, keys.shape[1], values.shape[3]
    sharers, output = heads // key_heads, query.new_empty(tokens, heads, value_width)
    key_room, value_room = (max(16, triton.next_power_of_2(it)) for it in (key_width, value_width))
    positions = batch.table.shape[1] * BLOCK
    reach = min(window or positions, positions)
    # Shared memory holds some steps' keys and values, and the smallest cards have 64 KB of it.
    step = 16 if query.dtype == torch.float32 else max(16, min(64, 8192 // max(key_room, value_room)))
    single_programs = key_heads * triton.cdiv(sharers, _LEAST_ROWS)
    splits = max(1, min(_ENOUGH_PROGRAMS // (tokens * single_programs), _MOST_SPLITS, reach // _LEAST_KEYS))
    split_tokens = tokens if splits > 1 else 1
    partials = query.new_empty(split_tokens, heads, splits, value_width, dtype=torch.float32)
    log_totals = query.new_empty(split_tokens, heads, splits, dtype=torch.float32)
    prompt_rows = min(step, triton.next_power_of_2(TILE * sharers))
    for rows, grid, buffers in (
        (prompt_rows, (tokens, key_heads * triton.cdiv(TILE * sharers, prompt_rows)), (None, None)),
        (_LEAST_ROWS, (tokens, single_programs, splits), (partials, log_totals)),
    ):
        _attend[grid](
            query,
            keys,
            values,
            output,
            *buffers,
            batch.table,
            batch.tiles,
            scoring.sinks,
            batch.table.stride(0),
            reach,
            float(scoring.scale),
            float(scoring.softcap or 0),
            sharers,
            key_heads,
            key_width,
            value_width,
            key_room,
            value_room,
            BLOCK,
            rows,
            step,
            num_stages=2,
        )
    if splits > 1:
        _join[tokens, heads](
            partials, log_totals, output, batch.tiles, splits, value_width, value_room, _MOST_SPLITS
        )
    return output


@triton.jit(do_not_specialize=["table", "tiles", "sinks", "table_stride", "window"])
def _attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    output,
    partials,
    log_totals,
    table,
    tiles,
    sinks,
    table_stride,
    window,
    scale,
    CAP: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_ROOM: tl.constexpr,
    VALUE_ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """A tile's queries that share a head of keys are numbered token by token. A program has ROWS of them.

    With `partials` it takes the tiles of one token, and without them the longer ones.
    """
    tile, split, splits = tiles + 4 * tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    key_head, first_row = tl.program_id(1) % KEY_HEADS, tl.program_id(1) // KEY_HEADS * ROWS
    count = tl.load(tile + 1).to(tl.int32)
    if ((count == 1) == (partials is None)) | (first_row >= count * SHARERS):
        return
    slot, start = tl.load(tile + 2), tl.load(tile + 3).to(tl.int32)
    # Rows past the tile's last do its work again, and store nothing.
    wanted = first_row + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, count * SHARERS - 1)
    head, position = key_head * SHARERS + rows % SHARERS, start + rows // SHARERS
    own = (tl.load(tile) + rows // SHARERS) * KEY_HEADS * SHARERS + head
    in_key, in_value = tl.arange(0, KEY_ROOM)[None, :], tl.arange(0, VALUE_ROOM)[None, :]
    is_key, is_value = in_key < KEY_WIDTH, in_value < VALUE_WIDTH
    q = tl.load(query + own[:, None] * KEY_WIDTH + in_key, is_key, 0.0)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), top)
        total += (split == 0).to(tl.float32)
    sums = tl.zeros([ROWS, VALUE_ROOM], tl.float32)
    begin = tl.maximum(0, start + 1 - window) // BLOCK * BLOCK
    span = tl.cdiv(start + count - begin, splits * STEP) * STEP
    end = tl.minimum(start + count, begin + (split + 1) * span)
    for first_key in range(begin + split * span, end, STEP):
        at = first_key + tl.arange(0, STEP)
        # Past the row's end a block holds what its last user left, which may be NaN.
        exists = at < end
        block = tl.load(table + slot * table_stride + at // BLOCK, exists, 0)
        place = ((block * KEY_HEADS + key_head) * BLOCK + at % BLOCK)[:, None]
        k = tl.load(keys + place * KEY_WIDTH + in_key, exists[:, None] & is_key, 0.0)
        # ieee keeps fp32 from being rounded to tf32, and changes nothing for 16 bits.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        distance = position[:, None] - at[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        v = tl.load(values + place * VALUE_WIDTH + in_value, exists[:, None] & is_value, 0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * fading[:, None], input_precision="ieee")
        top, total = new_top, total * fading + tl.sum(weights, 1)
    # A split that saw no key keeps its top of -1e30, and so gets no weight.
    total = tl.where(total == 0, 1.0, total)
    result, is_stored = sums / total[:, None], (wanted == rows)[:, None] & is_value
    if splits == 1:
        tl.store(output + own[:, None] * VALUE_WIDTH + in_value, result, is_stored)
    elif partials is not None:
        tl.store(partials + (own * splits + split)[:, None] * VALUE_WIDTH + in_value, result, is_stored)
        tl.store(log_totals + own * splits + split, top + tl.log(total), wanted == rows)


@triton.jit(do_not_specialize=["tiles", "splits"])
def _join(  # type: ignore[no-untyped-def]
    partials, log_totals, output, tiles, splits, WIDTH: tl.constexpr, ROOM: tl.constexpr, SPLITS: tl.constexpr
):
    """A program averages the splits of one head of a single token, each by its share of the softmax."""
    tile = tiles + 4 * tl.program_id(0)
    if tl.load(tile + 1) != 1:
        return
    own, split = tl.load(tile) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, SPLITS)
    logs = tl.load(log_totals + own * splits + split, split < splits, float("-inf"))
    weights, at = tl.exp(logs - tl.max(logs, 0)), tl.arange(0, ROOM)
    places = (own * splits + split)[:, None] * WIDTH + at[None, :]
    results = tl.load(partials + places, (split < splits)[:, None] & (at < WIDTH)[None, :], 0.0)
    tl.store(
        output + own * WIDTH + at, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), at < WIDTH
    )
