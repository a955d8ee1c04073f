"""Attention inside each document of a pack, plugged in through transformers' own interfaces."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from stagerun.models import blocked, flash
from stagerun.models.kv import Turn

NAME = "stagerun"
_lengths: ContextVar[tuple[int, ...]] = ContextVar("document lengths")
_turn: ContextVar[Turn | None] = ContextVar("turn of generation", default=None)


@contextlib.contextmanager
def documents(lengths: tuple[int, ...], turn: Turn | None = None) -> Iterator[None]:
    """With a turn, each document goes on from what its cache holds."""
    tokens = _lengths.set(lengths), _turn.set(turn)
    try:
        yield
    finally:
        _lengths.reset(tokens[0])
        _turn.reset(tokens[1])


def document_lengths() -> tuple[int, ...]:
    return _lengths.get()


def current_turn() -> Turn | None:
    return _turn.get()


@dataclass
class _PackMask:
    """Stands in for a mask tensor, and applies the model's own rule, such as a window, to each document."""

    lengths: tuple[int, ...]
    rule: Callable[..., Any]
    causal_up_to: float
    use_vmap: bool
    _masks: dict[Any, Tensor] = field(default_factory=dict)

    def for_length(self, length: int, device: torch.device) -> Tensor:
        if length not in self._masks:
            self._masks[length] = sdpa_mask(
                batch_size=1,
                q_length=length,
                kv_length=length,
                mask_function=self.rule,
                allow_is_causal_skip=False,
                use_vmap=self.use_vmap,
                device=device,
            )
        return self._masks[length]

    def for_positions(self, key: Any, positions: Tensor, length: int) -> Tensor:
        """What queries at these positions may see of `length` keys, along a new last axis."""
        if key not in self._masks:
            zero, keys = positions.new_zeros(()), torch.arange(length, device=positions.device)
            self._masks[key] = self.rule(zero, zero, positions[..., None], keys) & (
                keys <= positions[..., None]
            )
        return self._masks[key]


def _pack_mask(
    mask_function: Callable[..., Any] = causal_mask_function,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    **_: Any,
) -> _PackMask:
    causal_up_to = (local_size or float("inf")) if allow_is_causal_skip else 0
    return _PackMask(document_lengths(), mask_function, causal_up_to, use_vmap)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _PackMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if position_bias is not None:
        raise NotImplementedError("its attention takes a position bias")
    if turn := _turn.get():
        scored = softcap is not None or s_aux is not None
        slow = functools.partial(
            _attend_with_scores, dropout=0, scaling=scaling, softcap=softcap, sinks=s_aux
        )
        fused = functools.partial(_attend_grouped, scaling=scaling)
        return _attend_to_cache(turn, query, key, value, attention_mask, slow if scored else fused), None
    lengths, plain = attention_mask.lengths, not dropout and softcap is None and s_aux is None
    if plain and max(lengths) <= attention_mask.causal_up_to:
        if flash.applies(query, key, value):
            return flash.attend(query, key, value, lengths, scaling), None
        if blocked.applies(query, lengths):
            return blocked.attend(query, key, value, lengths, scaling), None
    outputs = []
    # Splitting along the axis that is outermost in memory makes the backward pass one plain concatenation.
    pieces = (states.transpose(1, 2).split(attention_mask.lengths, 1) for states in (query, key, value))
    for document in zip(*pieces, strict=True):
        q, k, v = (states.transpose(1, 2) for states in document)
        length = q.shape[2]
        if softcap is not None or s_aux is not None:
            mask = attention_mask.for_length(length, q.device)
            output = _attend_with_scores(q, k, v, mask, dropout, scaling, softcap, s_aux)
        else:
            causal = length <= attention_mask.causal_up_to
            output = F.scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=None if causal else attention_mask.for_length(length, q.device),
                dropout_p=dropout,
                is_causal=causal,
                scale=scaling,
                enable_gqa=q.shape[1] != k.shape[1],
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


def _attend_to_cache(
    turn: Turn, query: Tensor, key: Tensor, value: Tensor, masks: _PackMask, attend: Callable[..., Tensor]
) -> Tensor:
    keys, values = turn.add(key, value)
    outputs, done = [], turn.singles
    if singles := turn.pieces[:done]:
        # One call for all the rows that add one token. A slot between them attends to its first key, in vain.
        first, last = singles[0].slot, singles[-1].slot + 1
        length, places = max(piece.start for piece in singles) + 1, turn.slots[:done] - first
        q, positions = query[0, :, :done].transpose(0, 1), turn.positions[:done]
        if gaps := last - first > done:
            q, positions = (
                it.new_zeros(last - first, *it.shape[1:]).index_copy_(0, places, it) for it in (q, positions)
            )
        mask = masks.for_positions("singles", positions.view(-1, 1, 1), length)
        output = attend(q[:, :, None], keys[first:last, :, :length], values[first:last, :, :length], mask)[
            :, :, 0
        ]
        outputs.append(output[places] if gaps else output)
    for piece in turn.pieces[done:]:
        own, end = slice(done, done := done + piece.length), piece.start + piece.length
        mask = masks.for_positions(piece, turn.positions[own].view(1, 1, -1), end)
        output = attend(
            query[:, :, own], keys[None, piece.slot, :, :end], values[None, piece.slot, :, :end], mask
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)[None]


def _attend_grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: float | None) -> Tensor:
    if q.shape[2] > 1:
        return F.scaled_dot_product_attention(
            q, k, v, mask, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
    # The heads that share keys go as one head's queries, so that the cache is read once.
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    return F.scaled_dot_product_attention(grouped, k, v, mask, scale=scaling).reshape(*q.shape[:3], -1)


def _attend_with_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The fused kernel can neither cap scores nor add a sink."""
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return F.dropout(weights, dropout).to(v.dtype) @ v


# Outside any compiled graph, which so never sees the documents' lengths.
AttentionInterface.register(NAME, torch.compiler.disable(_attend))
AttentionMaskInterface.register(NAME, _pack_mask)
