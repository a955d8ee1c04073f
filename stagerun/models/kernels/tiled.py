"""Attention for any device and any model, a document at a time, in memory that is linear in its length."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from stagerun.models.kernels.masks import NO_WINDOW, PackMask, Scoring

# The queries in a tile. A document of one tile saves its scores, and a longer one recomputes them.
_LEAST_ROWS, MOST_ROWS = 16, 256
# Scores in one tile, over all heads.
_CPU_SCORES, _GPU_SCORES = 2**22, 2**26


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackMask,
    window: int | None,
    scoring: Scoring,
    queries: tuple[int, ...] = (),
) -> Tensor:
    """It takes batch by heads by tokens by width, and returns batch by tokens by heads by width.

    If only each document's last tokens have a query, `queries` says how many.
    """
    # Elsewhere torch may fall back to a whole matrix of scores.
    fused = query.is_cpu and scoring.is_softmax and not scoring.dropout and key.shape[3] == value.shape[3]
    outputs = []
    # Splitting along the axis that is outermost in memory makes the backward pass one plain concatenation.
    pieces = [query.transpose(1, 2).split(queries or mask.lengths, 1)]
    pieces += [states.transpose(1, 2).split(mask.lengths, 1) for states in (key, value)]
    for document in zip(*pieces, strict=True):
        q, k, v = (states.transpose(1, 2) for states in document)
        keys = range(k.shape[2])
        if not (rows := keys[len(keys) - q.shape[2] :]):
            continue
        causal = window is not None and (window == NO_WINDOW or len(keys) <= window) and scoring.is_softmax
        if causal and rows == keys and (fused or len(rows) <= MOST_ROWS):
            output = attend_tile(q, k, v, None, scoring)
        elif len(keys) <= MOST_ROWS or (causal and fused and len(rows) <= MOST_ROWS):
            output = attend_tile(q, k, v, mask.tile(rows, keys, window), scoring)
        elif causal and fused and rows.start < len(rows):
            # A few spare queries cost less than a mask does.
            output = attend_tile(F.pad(q, (0, 0, rows.start, 0)), k, v, None, scoring)[:, :, rows.start :]
        else:
            output = _Tiles.apply(q, k, v, scoring.sinks, mask, window, scoring)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


def attend_tile(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scoring: Scoring) -> Tensor:
    """With no mask, it is causal."""
    sharers = q.shape[1] // k.shape[1]
    # A GPU's memory-efficient kernel takes no grouped heads.
    if sharers > 1 and not (q.is_cpu and scoring.is_softmax):
        # A single head, such as a latent, needs no copy for that.
        k, v = (it[:, :, None].expand(-1, -1, sharers, -1, -1).flatten(1, 2) for it in (k, v))
    if scoring.is_softmax:
        return F.scaled_dot_product_attention(
            q,
            k,
            v,
            seen,
            scoring.dropout,
            is_causal=seen is None,
            scale=scoring.scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )
    assert seen is not None
    scores = (q @ k.mT).float() * scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~seen, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return F.dropout(weights, scoring.dropout).to(v.dtype) @ v


def _tiles(q: Tensor, k: Tensor, mask: PackMask, window: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's queries, keys and mask."""
    heads, length, skipped = q.shape[1], k.shape[2], k.shape[2] - q.shape[2]
    most_keys = min(length, (mask.reach or length) + MOST_ROWS)
    count = (_CPU_SCORES if q.is_cpu else _GPU_SCORES) // (heads * most_keys)
    count = min(MOST_ROWS, max(_LEAST_ROWS, count))
    # The largest come first, so that the allocator can use their memory again for the others.
    for start in reversed(range(skipped, length, count)):
        rows = range(start, min(length, start + count))
        keys = mask.keys_seen(rows, length)
        own = slice(rows.start - skipped, rows.stop - skipped)
        yield own, slice(keys.start, keys.stop), mask.tile(rows, keys, window)


class _Tiles(torch.autograd.Function):
    """Keeps only its inputs. The backward pass computes each tile again, with the same dropout."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        mask: PackMask,
        window: int | None,
        scoring: Scoring,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.mask, ctx.window, ctx.scoring = mask, window, scoring
        ctx.cpu_state, (ctx.gpus, ctx.gpu_states) = torch.get_rng_state(), get_device_states(q)
        output = q.new_empty(*q.shape[:3], v.shape[3])
        for rows, keys, seen in _tiles(q, k, mask, window):
            output[:, :, rows] = attend_tile(q[:, :, rows], k[:, :, keys], v[:, :, keys], seen, scoring)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        sinks = None if sinks is None else sinks.detach().float().requires_grad_()
        scoring = ctx.scoring._replace(sinks=sinks)
        sums = [torch.zeros_like(states, dtype=torch.float32) for states in (q, k, v)]
        with torch.random.fork_rng(ctx.gpus), torch.enable_grad():
            torch.set_rng_state(ctx.cpu_state)
            set_device_states(ctx.gpus, ctx.gpu_states)
            for rows, keys, seen in _tiles(q, k, ctx.mask, ctx.window):
                parts = (rows, keys, keys)
                own_q, own_k, own_v = own = [
                    states[:, :, part].detach().requires_grad_()
                    for states, part in zip((q, k, v), parts, strict=True)
                ]
                attend_tile(own_q, own_k, own_v, seen, scoring).backward(gradient[:, :, rows])
                for total, part, states in zip(sums, parts, own, strict=True):
                    total[:, :, part] += states.grad
        return *sums, None if sinks is None else sinks.grad, None, None, None
