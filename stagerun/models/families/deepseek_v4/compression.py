"""Pools windows of tokens into entries, for all the documents of a pack at once."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from stagerun.common.transfer import integers_on


class EntrySpan(NamedTuple):
    """The tokens of one document in a pass. Only generation starts anywhere but at 0."""

    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class Compressed(NamedTuple):
    """One compressor's cache for a row that is being generated."""

    entries: Tensor
    tail: Tensor
    """The projected tokens that later entries still need."""


class _Windows(NamedTuple):
    own: Tensor
    """The tokens of each entry that the pass completes."""
    previous: Tensor
    positions: Tensor
    counts: list[int]


def compress(module: Any, hidden: Tensor, spans: tuple[EntrySpan, ...], pasts: list[dict]) -> list[Tensor]:
    """Each document's complete entries. `module` is a compressor or an indexer. Training has no pasts."""
    rate, width = module.compress_rate, module.head_dim
    projected = torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], -1)[0]
    overlaps = projected.shape[1] > 2 * width
    if pasts:
        nothing = Compressed(hidden.new_empty(0, width), projected[:0])
        befores = [past.get(module, nothing) for past in pasts]
        parts = projected.split([span.length for span in spans])
        wholes = [torch.cat([before.tail, part]) for before, part in zip(befores, parts, strict=True)]
        projected = torch.cat(wholes)
    windows = _windows(spans, rate, overlaps, hidden.device)
    entries = list(_pooled(module, projected, windows, overlaps).split(windows.counts))
    for number, past in enumerate(pasts):
        end, whole = spans[number].end, wholes[number]
        entries[number] = torch.cat([befores[number].entries, entries[number]])
        tail = whole[len(whole) - (end - _tail_start(end, rate, overlaps)) :]
        past[module] = Compressed(entries[number], tail.clone())
    return entries


def _pooled(module: Any, projected: Tensor, windows: _Windows, overlaps: bool) -> Tensor:
    def window(tokens: Tensor) -> tuple[Tensor, Tensor]:
        values, gates = projected.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).chunk(2, -1)
        return values, gates + module.position_bias

    (values, gates), width = window(windows.own), module.head_dim
    if overlaps:
        # A token has two halves: the first for the next window's entry, and the second for its own.
        earlier_values, earlier_gates = (it[..., :width] for it in window(windows.previous))
        earlier_gates = earlier_gates.masked_fill(windows.positions[:, None, None] == 0, -torch.inf)
        values = torch.cat([earlier_values, values[..., width:]], 1)
        gates = torch.cat([earlier_gates, gates[..., width:]], 1)
    entries = module.kv_norm((values * gates.softmax(1, dtype=torch.float32).to(values.dtype)).sum(1))[None]
    rotation = module.rotary_emb(entries, position_ids=windows.positions[None], layer_type="compress")
    return apply_rotary_pos_emb(entries[None], *rotation)[0, 0]


def _tail_start(position: int, rate: int, overlaps: bool) -> int:
    return max(0, position // rate - overlaps) * rate


@functools.lru_cache(maxsize=64)
def _windows(spans: tuple[EntrySpan, ...], rate: int, overlaps: bool, device: torch.device) -> _Windows:
    firsts, positions, offset = [], [], 0
    for span in spans:
        held_from = _tail_start(span.start, rate, overlaps)
        positions.append(np.arange(span.start // rate, span.end // rate) * rate)
        firsts.append(positions[-1] - held_from + offset)
        offset += span.end - held_from
    own, starts = np.concatenate(firsts)[:, None] + np.arange(rate), np.concatenate(positions)
    # A document's first window has none before it. It is masked, and must not read a neighbour's tokens.
    previous = own - rate * (starts[:, None] > 0)
    on_device = functools.partial(integers_on, device)
    return _Windows(on_device(own), on_device(previous), on_device(starts), list(map(len, positions)))
