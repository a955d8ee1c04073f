"""Attention inside each document of a pack, plugged in through transformers' own interfaces."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from stagerun.models import latent_attention
from stagerun.models.context_parallel import Context
from stagerun.models.kernels import cpu_attention, flex, image_attention, tiled, trial, varlen
from stagerun.models.kernels.inference import paged_attention
from stagerun.models.kernels.masks import NO_WINDOW, PackMask, Scoring
from stagerun.models.kv_cache import DecodeBatch
from stagerun.models.shared_prefixes import SharedPrefixes
from stagerun.models.vision.segments import Block

NAME = "stagerun"
_ONLY_INFERS = "stagerun_only_infers"
_lengths: ContextVar[tuple[int, ...]] = ContextVar("document lengths")
_decode_batch: ContextVar[DecodeBatch | None] = ContextVar("decode batch", default=None)
_shared: ContextVar[SharedPrefixes | None] = ContextVar("shared prefixes", default=None)
_context: ContextVar[Context | None] = ContextVar("context parallelism", default=None)
_blocks: ContextVar[tuple[Sequence[Block], bool]] = ContextVar("blocks", default=((), False))


@contextlib.contextmanager
def documents(
    lengths: tuple[int, ...],
    decode_batch: DecodeBatch | None = None,
    shared: SharedPrefixes | None = None,
    context: Context | None = None,
) -> Iterator[None]:
    """Tells attention the pack's documents. In generation, each continues from its cached keys."""
    tokens = (
        _lengths.set(lengths),
        _decode_batch.set(decode_batch),
        _shared.set(shared),
        _context.set(context),
    )
    try:
        yield
    finally:
        _lengths.reset(tokens[0])
        _decode_batch.reset(tokens[1])
        _shared.reset(tokens[2])
        _context.reset(tokens[3])


@contextlib.contextmanager
def both_ways(blocks: Sequence[Block], only_sliding: bool) -> Iterator[None]:
    """In the masks that a model makes meanwhile, the tokens of each block all see each other."""
    token = _blocks.set((blocks, only_sliding))
    try:
        yield
    finally:
        _blocks.reset(token)


def use_inference_kernels(model: nn.Module) -> None:
    """Not for a model that trains: its reference pass must round as its training pass does."""
    for module in model.modules():
        setattr(module, _ONLY_INFERS, True)


def document_lengths() -> tuple[int, ...]:
    if _shared.get() or _context.get():
        # This error tells the self-check that the model can neither share prefixes nor divide a pack.
        raise NotImplementedError("more than its attention depends on where a document begins")
    return _lengths.get()


def own_and_whole_lengths() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the documents. With context parallelism, this rank has only some of their tokens."""
    if context := _context.get():
        return context.own_lengths(_lengths.get()), _lengths.get()
    return document_lengths(), document_lengths()


def own_positions() -> np.ndarray:
    """Where each of this rank's tokens stands in its document."""
    context, decode_batch, lengths = _context.get(), _decode_batch.get(), own_and_whole_lengths()[1]
    starts = np.array([chunk.start for chunk in decode_batch.chunks]) if decode_batch else 0
    positions = np.arange(sum(lengths)) + np.repeat(starts - np.cumsum([0, *lengths[:-1]]), lengths)
    return positions[context.rank :: context.size] if context else positions


def current_decode_batch() -> DecodeBatch | None:
    return _decode_batch.get()


def _pack_mask(
    mask_function: Callable[..., Any] = causal_mask_function,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> PackMask:
    shared = _shared.get()
    lengths = None if _decode_batch.get() else shared.whole_lengths if shared else _lengths.get()
    mask = PackMask(lengths, torch.device(device), mask_function, allow_is_causal_skip, local_size, use_vmap)
    blocks, only_sliding = _blocks.get()
    mask.blocks = blocks if local_size or not only_sliding else ()
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if position_bias is not None:
        raise NotImplementedError("its attention takes a position bias")
    scoring = Scoring(query.shape[3] ** -0.5 if scaling is None else scaling, dropout, softcap, s_aux)
    window = attention_mask.window(sliding_window)
    if attention_mask.blocks:
        return _attend_with_blocks(query, key, value, attention_mask, window, scoring), None
    if attention_mask.is_for_cache:
        if torch.compiler.is_compiling() and window is not None:
            return torch.ops.stagerun.attend_to_cache(
                query, key, value, s_aux, window, scoring.scale, softcap
            ), None
        rule = attention_mask if window is None else window
        if absorbed := latent_attention.absorbed_in(module):
            return absorbed.attend(query, lambda it: _attend_to_cache(it, key, value, rule, scoring)), None
        return _attend_to_cache(query, key, value, rule, scoring), None
    # Only this kernel can be part of a compiled layer's graph.
    if torch.compiler.is_compiling() and varlen.applies(query, key, value, window, scoring):
        return varlen.attend(query, key, value, attention_mask, window, scoring), None
    only_infers = getattr(module, _ONLY_INFERS, False)
    if context := _context.get():

        def on_whole_documents(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            return _attend_outside_graphs(
                q, k, v, attention_mask, window, scoring._replace(sinks=sinks), only_infers
            )

        return context.attend(on_whole_documents, query, key, value, s_aux), None
    return _attend_outside_graphs(query, key, value, attention_mask, window, scoring, only_infers), None


@torch.compiler.disable
def _attend_outside_graphs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackMask,
    window: int | None,
    scoring: Scoring,
    only_infers: bool,
) -> Tensor:
    shared = _shared.get()
    if only_infers and window is not None and not shared and paged_attention.has_c_kernel(query, key, value):
        return paged_attention.attend_to_pack(query, key, value, mask, window, scoring)
    # It is chosen even for short documents, so that its trial does not wait for the first long one.
    kernel = _gpu_kernel(query, key, value, window, scoring)
    if mask.reach and max(mask.lengths) <= mask.reach:
        window, kernel = NO_WINDOW, _gpu_kernel(query, key, value, NO_WINDOW, scoring)
    if kernel and shared:
        q, k, v = map(shared.whole, (query, key, value))
        return kernel(q, k, v, mask, window, scoring).index_select(1, shared.computed)
    if kernel:
        return kernel(query, key, value, mask, window, scoring)
    own = shared.own_lengths if shared else mask.lengths
    if shared:
        key, value = shared.whole(key), shared.whole(value)
    plain = window == NO_WINDOW and scoring.is_softmax and not scoring.dropout
    if plain and cpu_attention.applies(query, mask.lengths):
        return cpu_attention.attend(query, key, value, mask.lengths, scoring.scale, own)
    return tiled.attend(query, key, value, mask, window, scoring, own)


@torch.compiler.disable
def _attend_with_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: PackMask, window: int | None, scoring: Scoring
) -> Tensor:
    if window is None:
        raise NotImplementedError("its mask follows a rule of its own")
    if batch := _decode_batch.get():
        forked, causal = batch.fork(), _attend_to_cache(query, key, value, window, scoring)
        held = forked.next_layer(key, value, window)[0]

        def keys_of(block: Block, own: range) -> list[Tensor]:
            positions = torch.arange(own.start, own.stop, device=query.device)
            places = forked.places(torch.full_like(positions, block.keys), positions)
            return [it[places].transpose(0, 1)[None] for it in held]

    else:
        causal = _attend_outside_graphs(query, key, value, mask, window, scoring, False)
        held = list(map(shared.whole, (key, value))) if (shared := _shared.get()) else [key, value]

        def keys_of(block: Block, own: range) -> list[Tensor]:
            return [it[:, :, block.keys + own.start : block.keys + own.stop] for it in held]

    return image_attention.with_blocks(causal, query, keys_of, mask.blocks, window, scoring)


def _gpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, scoring: Scoring
) -> trial.Attend | None:
    if varlen.applies(query, key, value, window, scoring):
        return varlen.attend
    return flex.kernel_for(query, key, value, scoring)


@torch.compiler.disable
def _attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, rule: int | PackMask, scoring: Scoring
) -> Tensor:
    batch = _decode_batch.get()
    assert batch
    return paged_attention.attend(batch, query, key, value, rule, scoring._replace(dropout=0.0))


# The operator looks the batch and the cache up itself, so a compiled layer depends on neither.
torch.library.define(
    "stagerun::attend_to_cache",
    "(Tensor query, Tensor key, Tensor value, Tensor? sinks, int window, float scale, float? cap) -> Tensor",
)


@torch.library.impl("stagerun::attend_to_cache", "default")
def _operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    window: int,
    scale: float,
    cap: float | None,
) -> Tensor:
    batch = _decode_batch.get()
    assert batch
    return paged_attention.attend(batch, query, key, value, window, Scoring(scale, 0.0, cap, sinks))


@torch.library.register_fake("stagerun::attend_to_cache")
def _operator_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _pack_mask)
