"""Attention over the paged cache: through attention.c, through Triton, or else in plain torch."""

import array
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.models.kernels import tiled, trial
from stagerun.models.kernels.inference import native
from stagerun.models.kernels.masks import PackMask, Scoring
from stagerun.models.kv_cache import BLOCK, BatchLayout, DecodeBatch, KVCache, PromptChunk, blocks_for

_TRIAL_LENGTHS, _TRIAL_WINDOW, _TRIAL_POSITIONS = (20, 545), 512, 768


def attend(
    batch: DecodeBatch, query: Tensor, key: Tensor, value: Tensor, rule: int | PackMask, scoring: Scoring
) -> Tensor:
    """Stores the keys and values. It takes batch by heads by tokens by width, and swaps heads and tokens.

    `rule` is the sliding window, 0 for none, or a mask that follows some other rule.
    """
    if isinstance(rule, int) and query.dtype == key.dtype == value.dtype:
        if has_c_kernel(query, key, value):
            return _through_c(batch, query, key, value, rule, scoring)
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        kind = rule > 0, scoring.softcap, None if scoring.sinks is None else scoring.sinks.dtype
        if query.is_cuda and _triton_works(query.device, query.dtype, sizes, *kind):
            return through_triton(batch, query, key, value, rule, scoring)
    return plainly(batch, query, key, value, rule, scoring)


def has_c_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_known = query.dtype == key.dtype == value.dtype and query.dtype in (torch.float32, torch.bfloat16)
    return query.is_cpu and is_known and native.library() is not None


def attend_to_pack(
    query: Tensor, key: Tensor, value: Tensor, mask: PackMask, window: int, scoring: Scoring
) -> Tensor:
    """With no backward pass, attention.c beats torch. Its cache holds one layer at a time."""
    if (form := ("paged", key.shape, value.shape, key.dtype)) not in mask.cache:
        sizes = list(map(blocks_for, mask.lengths))
        cache = KVCache(len(sizes), max(mask.lengths), sum(sizes), query.device)
        firsts = torch.tensor([1, *sizes[:-1]]).cumsum(0)
        cache.table[:-1] = firsts[:, None] + torch.arange(cache.table.shape[1])
        chunks = [PromptChunk(slot, 0, length, length) for slot, length in enumerate(mask.lengths)]
        mask.cache[form] = DecodeBatch(
            cache, BatchLayout(chunks, np.zeros(query.shape[2], int), np.zeros(0, int))
        )
    return _through_c(mask.cache[form].fork(), query, key, value, window, scoring)


def plainly(
    batch: DecodeBatch, query: Tensor, key: Tensor, value: Tensor, rule: int | PackMask, scoring: Scoring
) -> Tensor:
    """The torch version. It gathers keys once for all one-token rows, and once for each prompt."""
    pair, outputs = batch.add(key, value, rule if isinstance(rule, int) else 0), []
    for call in batch.calls():
        own = slice(call.start, call.start + call.rows * call.length)
        k, v = (held[batch.places_seen(call)].transpose(1, 2) for held in pair)
        q = query[0, :, own].unflatten(1, (call.rows, call.length)).transpose(0, 1)
        if (call, rule) not in batch.memo:
            batch.memo[call, rule] = _seen(batch.positions[own].view(call.rows, 1, -1, 1), call.end, rule)
        if call.length == 1 and scoring.sinks is None:
            # The heads that share keys go as one head's queries, so that the keys are read once.
            q = q[:, :, 0].unflatten(1, (k.shape[1], -1))
        output = tiled.attend_tile(q, k, v, batch.memo[call, rule], scoring)
        output = output.reshape(call.rows, query.shape[1], call.length, -1)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None]


def through_triton(
    batch: DecodeBatch, query: Tensor, key: Tensor, value: Tensor, window: int, scoring: Scoring
) -> Tensor:
    from stagerun.models.kernels.inference import triton_attention

    keys, values = batch.add(key, value, window)
    tokens_first = query[0].transpose(0, 1).contiguous()
    return triton_attention.attend(batch, tokens_first, keys, values, window, scoring)[None]


def _seen(positions: Tensor, length: int, rule: int | PackMask) -> Tensor:
    zero, keys = positions.new_zeros(()), torch.arange(length, device=positions.device)
    if isinstance(rule, PackMask):
        return (keys <= positions) & rule.rule(zero, zero, positions, keys)
    return (keys <= positions) & (keys > positions - rule) if rule else keys <= positions


def _with_dense_heads(states: Tensor) -> Tensor:
    return states if states.stride(3) == 1 else states.contiguous()


def _through_c(
    batch: DecodeBatch, query: Tensor, key: Tensor, value: Tensor, window: int, scoring: Scoring
) -> Tensor:
    (keys, values), is_new = batch.next_layer(key, value, window)
    (_, heads, tokens, key_width), value_width = query.shape, value.shape[3]
    if key.shape[2] != len(batch.tokens) or tokens != len(batch.tokens) or keys.shape[3] != key_width:
        raise ValueError("its attention has other tokens or widths than the cache")
    q, k, v = map(_with_dense_heads, (query, key, value))
    sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
    output = torch.empty(1, tokens, heads, blocks_for(value_width) * BLOCK, dtype=torch.float32)
    call = array.array("q", [q.data_ptr(), q.stride(2), q.stride(1)])
    call.extend(
        [k.data_ptr() if is_new else 0, k.stride(2), k.stride(1), v.data_ptr(), v.stride(2), v.stride(1)]
    )
    call.extend([keys.data_ptr(), values.data_ptr(), batch.table.data_ptr(), batch.tiles.data_ptr()])
    call.extend([0 if sinks is None else sinks.data_ptr(), output.data_ptr(), tokens, batch.table.shape[1]])
    call.extend([heads, k.shape[1], key_width, value_width, window, q.itemsize == 2, torch.get_num_threads()])
    library: Any = native.library()
    library.attention(call.buffer_info()[0], scoring.scale, scoring.softcap or 0)
    if value_width % BLOCK:
        output = output[..., :value_width].contiguous()
    return output.to(query.dtype)


@functools.cache
def _triton_works(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int, int],
    is_windowed: bool,
    softcap: float | None,
    sinks_dtype: torch.dtype | None,
) -> bool:
    """Tries two prompts, and then a single token for each, whose context is long enough to be split."""
    heads, key_heads, key_width, value_width = sizes
    shapes = [(heads, key_width), (key_heads, key_width), (key_heads, value_width)]
    prompts = [PromptChunk(slot, 0, length, length) for slot, length in enumerate(_TRIAL_LENGTHS)]
    singles = [PromptChunk(slot, length, 1, length + 1) for slot, length in enumerate(_TRIAL_LENGTHS)]

    def run(kernel: Callable[..., Tensor]) -> list[Tensor]:
        generator, each, outputs = torch.Generator().manual_seed(0), blocks_for(_TRIAL_POSITIONS), []
        sinks = torch.randn(heads, generator=generator).to(device, sinks_dtype) if sinks_dtype else None
        scoring = Scoring(key_width**-0.5, 0.0, softcap, sinks)
        cache = KVCache(len(prompts), _TRIAL_POSITIONS, len(prompts) * each, device)
        cache.table[:-1] = torch.arange(1, cache.blocks + 1, device=device).view(-1, each)
        for chunks in (prompts, singles):
            tokens = sum(chunk.length for chunk in chunks)
            batch = DecodeBatch(cache, BatchLayout(chunks, np.zeros(tokens, int), np.zeros(0, int)))
            states = [torch.randn(1, count, tokens, width, generator=generator) for count, width in shapes]
            window = _TRIAL_WINDOW if is_windowed else 0
            outputs.append(kernel(batch, *(it.to(device, dtype) for it in states), window, scoring))
        # The long context's output is the smallest, so it is compared by itself.
        return [outputs[0], *outputs[1].unbind(1)]

    return trial.agrees("paged attention", lambda: (run(through_triton), run(plainly)))
