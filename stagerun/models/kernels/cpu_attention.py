"""Causal attention as plain matmuls over blocks of queries, for x86 cores with bf16 units and no AMX.

There torch's fused bf16 kernel is slower than its fp32 one, and took a fifth of a training step. As in that
kernel, scores and softmax are fp32 here, and the other products bf16.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN builds a kernel for each shape, so a document is padded to a multiple of the step.
_BLOCK, _STEP = 96, 16
# The probabilities are kept for the backward pass, and grow with the square of a document's length.
_LONGEST = 1024


def applies(query: Tensor, lengths: tuple[int, ...]) -> bool:
    return query.is_cpu and query.dtype == torch.bfloat16 and max(lengths) <= _LONGEST and _suits_cpu()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: tuple[int, ...],
    scale: float,
    queries: tuple[int, ...] = (),
) -> Tensor:
    """The arguments and the result are as in `tiled.attend`."""
    return _Attention.apply(query[0], key[0], value[0], _plan(lengths, queries or lengths), scale)[None]


@functools.cache
def _suits_cpu() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


class _Places(NamedTuple):
    documents: list[tuple[slice, slice]]
    """Each document's place in the pack, and in the padded pack."""
    padded: int

    def spread(self, states: Tensor, groups: int) -> Tensor:
        """From heads by tokens, to groups by padded tokens by the heads that share a group's keys."""
        grouped = states.unflatten(0, (groups, -1)).transpose(1, 2)
        padded = states.new_zeros(groups, self.padded, *grouped.shape[2:])
        for packed, place in self.documents:
            padded[:, place] = grouped[:, packed]
        return padded

    def join(self, padded: Tensor) -> Tensor:
        """The inverse of `spread`, but it returns tokens by heads."""
        return torch.cat([padded[:, place].transpose(0, 1) for _, place in self.documents]).flatten(1, 2)


class _Plan(NamedTuple):
    queries: _Places
    keys: _Places
    blocks: list[tuple[slice, slice]]
    """Queries and the keys that they see, in their padded packs."""


@functools.lru_cache(maxsize=64)
def _plan(lengths: tuple[int, ...], queries: tuple[int, ...]) -> _Plan:
    of_queries, of_keys, blocks, row, start = [], [], [], 0, 0
    ends = zip(itertools.accumulate(lengths), itertools.accumulate(queries), strict=True)
    for length, own, (keys_end, queries_end) in zip(lengths, queries, ends, strict=True):
        skipped, padded = (length - own) // _STEP * _STEP, -(-length // _STEP) * _STEP
        of_keys.append((slice(keys_end - length, keys_end), slice(start, start + length)))
        # Adding it to a position in the document gives that query's place.
        shift = row - skipped
        of_queries.append(
            (slice(queries_end - own, queries_end), slice(shift + length - own, shift + length))
        )
        for first in range(skipped, padded, _BLOCK):
            last = min(padded, first + _BLOCK)
            blocks.append((slice(shift + first, shift + last), slice(start, start + last)))
        row, start = shift + padded, start + padded
    return _Plan(_Places(of_queries, row), _Places(of_keys, start), blocks)


@functools.cache
def _future(rows: int, sharers: int) -> Tensor:
    return torch.full((rows, rows), -torch.inf).triu(1).repeat_interleave(sharers, 0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: _Plan, scale: float) -> Tensor:
        q = plan.queries.spread(query, len(key))
        k, v = (plan.keys.spread(states, len(key))[:, :, 0] for states in (key, value))
        wide_q, wide_k, sharers = q.float(), k.float() * scale, q.shape[2]
        output, kept = q.new_empty(*q.shape[:3], v.shape[2]), []
        for rows, keys in plan.blocks:
            count = rows.stop - rows.start
            scores = wide_q[:, rows].flatten(1, 2) @ wide_k[:, keys].mT
            scores[..., -count:] += _future(count, sharers)
            probabilities = F.softmax(scores, -1).to(v.dtype)
            output[:, rows] = (probabilities @ v[:, keys]).unflatten(1, (count, sharers))
            kept.append(probabilities)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.plan, ctx.scale = plan, scale
        return plan.queries.join(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, *kept), plan = ctx.saved_tensors, ctx.plan
        gradient = plan.queries.spread(gradient.transpose(0, 1), len(k))
        to_q = torch.empty_like(q)
        to_k, to_v = (torch.zeros_like(states, dtype=torch.float32) for states in (k, v))
        for (rows, keys), probabilities in zip(plan.blocks, kept, strict=True):
            own = gradient[:, rows].flatten(1, 2).contiguous()
            to_v[:, keys] += probabilities.mT @ own
            to_scores = torch.ops.aten._softmax_backward_data(own @ v[:, keys].mT, probabilities, -1, q.dtype)
            to_q[:, rows] = (to_scores @ k[:, keys]).unflatten(1, (-1, q.shape[2]))
            to_k[:, keys] += to_scores.mT @ q[:, rows].flatten(1, 2)
        found = [plan.queries.join(to_q.mul_(ctx.scale))]
        found += [plan.keys.join(it[:, :, None]) for it in (to_k.mul_(ctx.scale), to_v)]
        return *(it.to(q.dtype).transpose(0, 1) for it in found), None, None
