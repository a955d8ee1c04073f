"""Causal attention over a paged cache, on a GPU. One launch serves the prompts and the single tokens alike.

All that it knows of the rows is in tensors, so a CUDA graph of it holds for any rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagerun.models.kernels.masks import Scoring
from stagerun.models.kv_cache import BLOCK, TILE, DecodeBatch


def attend(
    batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, window: int, scoring: Scoring
) -> Tensor:
    """The query and the output are tokens by heads by width."""
    (tokens, heads, key_width), key_heads, value_width = query.shape, keys.shape[1], values.shape[3]
    sharers, output = heads // key_heads, query.new_empty(tokens, heads, value_width)
    # Shared memory holds some steps' keys and values, and the smallest cards have 64 KB of it.
    step = 64 if max(key_width, value_width) * query.element_size() <= 256 else 16
    rows = min(64, max(16, step, triton.next_power_of_2(sharers)))
    _attend[len(batch.tiles), key_heads, triton.cdiv(TILE * sharers, rows)](
        query,
        keys,
        values,
        output,
        batch.table,
        batch.tiles,
        scoring.sinks,
        *query.stride()[:2],
        batch.table.stride(0),
        scoring.scale,
        scoring.softcap or 0.0,
        window,
        sharers,
        key_heads,
        key_width,
        value_width,
        max(16, triton.next_power_of_2(key_width)),
        max(16, triton.next_power_of_2(value_width)),
        BLOCK,
        rows,
        step,
        "ieee" if query.dtype == torch.float32 else "tf32",
        num_stages=2,
    )
    return output


@triton.jit(do_not_specialize=["table_stride"])
def _attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    output,
    table,
    tiles,
    sinks,
    token_stride,
    head_stride,
    table_stride,
    scale,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_ROOM: tl.constexpr,
    VALUE_ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A tile's queries that share a head of keys are numbered token by token. A program has ROWS of them."""
    tile, key_head, first_row = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    count = tl.load(tile + 1).to(tl.int32)
    if first_row >= count * SHARERS:
        return
    slot, start = tl.load(tile + 2), tl.load(tile + 3).to(tl.int32)
    # Rows past the tile's last do its work again, and store nothing.
    wanted = first_row + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, count * SHARERS - 1)
    token, head = tl.load(tile) + rows // SHARERS, key_head * SHARERS + rows % SHARERS
    position, end = start + rows // SHARERS, start + count
    in_key, in_value = tl.arange(0, KEY_ROOM), tl.arange(0, VALUE_ROOM)
    is_key, is_value = in_key[None, :] < KEY_WIDTH, in_value[None, :] < VALUE_WIDTH
    q = tl.load(query + (token * token_stride + head * head_stride)[:, None] + in_key[None, :], is_key, 0.0)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + head).to(tl.float32), total + 1
    sums = tl.zeros([ROWS, VALUE_ROOM], tl.float32)
    begin = 0
    if WINDOW:
        begin = tl.maximum(0, start + 1 - WINDOW) // BLOCK * BLOCK
    for first_key in range(begin, end, STEP):
        at = first_key + tl.arange(0, STEP)
        # Past the row's end a block holds what its last user left, which may be NaN.
        exists = at < end
        block = tl.load(table + slot * table_stride + at // BLOCK, exists, 0)
        place = ((block * KEY_HEADS + key_head) * BLOCK + at % BLOCK)[:, None]
        k = tl.load(keys + place * KEY_WIDTH + in_key[None, :], exists[:, None] & is_key, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        seen = at[None, :] <= position[:, None]
        if WINDOW:
            seen &= at[None, :] > position[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        v = tl.load(values + place * VALUE_WIDTH + in_value[None, :], exists[:, None] & is_value, 0.0)
        sums = sums * fading[:, None] + tl.dot(weights.to(v.dtype), v, input_precision=PRECISION)
        top, total = new_top, total * fading + tl.sum(weights, 1)
    own = output + ((token * KEY_HEADS * SHARERS + head) * VALUE_WIDTH)[:, None] + in_value[None, :]
    tl.store(own, sums / total[:, None], (wanted == rows)[:, None] & is_value)
