"""Convolutions and recurrences inside a packed layer, such as Mamba's and Gated DeltaNet's.

They are causal, so padding after a document changes nothing in it. Each therefore gets the pack's documents
as a few batches of like lengths, while the rest of its layer stays packed. In generation it gets
transformers' own kind of cache, filled with the states of the rows at hand.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stagerun.common.transfer import integers_on
from stagerun.models import attention, capture
from stagerun.models.kv_cache import DecodeBatch

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
# A batch takes further, shorter documents until its padding exceeds both of these.
_PADDING_SHARE, _PADDING_TOKENS = 0.15, 128
_LEAST_CHUNK, _SHORT = 16, 128

Run = Callable[[Callable[[Tensor], Tensor], Any], Tensor]
"""Runs the mixer with a cache or None, after applying the function to each per-token argument."""


class _Batch(NamedTuple):
    documents: list[int]
    tokens: Tensor
    """Documents by positions: where each is in the pack."""
    real: Tensor | None
    """The indices of the real tokens in the flattened batch. None if it has no padding."""
    spread: Tensor
    """Documents by positions: each token's index among the real tokens."""


def find(layers: nn.ModuleList) -> list[Any]:
    """The innermost modules that take a cache and hold a convolution."""
    inside = [module for layer in layers for module in layer.modules() if module is not layer]
    found = {it for it in inside if _cache_name(it) and any(isinstance(m, nn.Conv1d) for m in it.modules())}
    return [it for it in inside if it in found and not any(m in found for m in it.modules() if m is not it)]


def keep_documents_apart(layers: nn.ModuleList) -> None:
    for module in find(layers):
        module.__class__ = _apart(module.__class__, _cache_name(module))


def _cache_name(module: nn.Module) -> str | None:
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in _CACHE_NAMES if name in parameters), None)


@functools.cache
def _apart(kind: Any, cache_name: str) -> type:
    signature = inspect.signature(kind.forward)

    @torch.compiler.disable
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        lengths = attention.document_lengths()
        named = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        named = {name: value for name, value in named.items() if name not in _CACHE_NAMES}
        if "attention_mask" in named:
            named["attention_mask"] = None
        other_outputs: list[int | None] = [None]

        def run(take: Callable[[Tensor], Tensor], cache: Any) -> Tensor:
            own = tree_map_only(
                Tensor, lambda it: take(it[0]) if it.shape[:2] == (1, sum(lengths)) else it, named
            )
            hidden = next(it for it in own.values() if isinstance(it, Tensor))
            if hidden.is_cpu and hidden.shape[1] <= _SHORT and hasattr(module, "head_k_dim"):
                # Gated DeltaNet takes its chunk as an argument. A GPU's kernel for it has a fixed one.
                own["chunk_size"] = _LEAST_CHUNK
            with _set_for(module, hidden.shape[1]):
                output = kind.forward(module, **own, **{cache_name: cache})
            if isinstance(output, Tensor):
                return output
            other_outputs[0] = len(output) - 1
            return output[0]

        if decode_batch := attention.current_decode_batch():
            output = _with_states(module, run, decode_batch)
        else:
            output = _in_batches(module, run, lengths)
        return output[None] if other_outputs[0] is None else (output[None], *[None] * other_outputs[0])

    return type(kind.__name__, (kind,), {"forward": forward})


@contextlib.contextmanager
def _set_for(module: Any, length: int) -> Iterator[None]:
    changes: dict[str, Any] = {}
    if isinstance(chunk := getattr(module, "chunk_size", None), int):
        # Mamba pads each document to a whole chunk, often of 256, and its work grows with the square of that.
        changes["chunk_size"] = min(chunk, max(_LEAST_CHUNK, 1 << (length - 1).bit_length()))
    projection = getattr(module, "out_proj", None)
    if projection is not None and "weight" not in dict(projection.named_parameters(recurse=False)):
        # In training Mamba's fused kernel reads that layer's weight, and would pass over an adapter.
        changes["training"] = False
    usual = {name: getattr(module, name) for name in changes}
    vars(module).update(changes)
    try:
        yield
    finally:
        vars(module).update(usual)


def _in_batches(module: nn.Module, run: Run, lengths: tuple[int, ...]) -> Tensor:
    watch = capture.watch_inside(module)
    batches, places = _batches(lengths, next(module.parameters()).device, bool(watch))
    outputs = []
    for batch in batches:
        own = watch and watch.document(batch.documents[0])
        with (
            capture.watching(own and replace(own, padded=batch.tokens.shape[1])),
            _projecting_no_padding(module, batch),
        ):
            outputs.append(run(functools.partial(_rows_at, batch.tokens), None).flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)


@contextlib.contextmanager
def _projecting_no_padding(module: nn.Module, batch: _Batch) -> Iterator[None]:
    """Most of a mixer's work is in its linear layers, which need not see the padding."""

    def project(usual: Callable[[Tensor], Tensor], real: Tensor, input: Tensor) -> Tensor:
        if input.ndim != 3 or input.shape[:2] != batch.tokens.shape:
            return usual(input)
        return _rows_at(batch.spread, usual(input.flatten(0, 1).index_select(0, real)))

    linears = [child for child in module.children() if hasattr(child, "in_features")]
    for linear in linears if batch.real is not None else ():
        vars(linear)["forward"] = functools.partial(project, linear.forward, batch.real)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def _rows_at(tokens: Tensor, rows: Tensor) -> Tensor:
    return rows.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)


@functools.lru_cache(maxsize=64)
def _batches(lengths: tuple[int, ...], device: torch.device, singly: bool) -> tuple[list[_Batch], Tensor]:
    """The batches, and each token's index in their flattened, concatenated outputs."""
    groups: list[list[int]] = []
    for document in sorted(range(len(lengths)), key=lambda it: -lengths[it]):
        together = [lengths[it] for it in (*(groups[-1] if groups else ()), document)]
        padding = len(together) * together[0] - sum(together)
        if groups and not singly and padding <= max(_PADDING_TOKENS, _PADDING_SHARE * sum(together)):
            groups[-1].append(document)
        else:
            groups.append([document])
    starts, places, done = np.cumsum([0, *lengths]), np.empty(sum(lengths), np.int64), 0
    batches = []
    for group in groups:
        longest = lengths[group[0]]
        # A document is padded with its own last token, so no neighbour's NaN can reach it.
        sizes = np.array([lengths[it] for it in group])[:, None]
        positions = np.minimum(np.arange(longest), sizes - 1)
        real = (
            integers_on(device, np.flatnonzero(np.arange(longest) < sizes)) if sizes.min() < longest else None
        )
        tokens, spread = starts[group, None] + positions, sizes.cumsum(0) - sizes + positions
        batches.append(_Batch(group, integers_on(device, tokens), real, integers_on(device, spread)))
        for it in group:
            places[starts[it] : starts[it + 1]] = done + np.arange(lengths[it])
            done += longest
    return batches, integers_on(device, places)


def _with_states(module: Any, run: Run, decode_batch: DecodeBatch) -> Tensor:
    states, outputs = decode_batch.states(module), []
    for start, rows, length, _ in decode_batch.calls():
        slots, own = decode_batch.slots[start : start + rows], slice(start, start + rows * length)
        cache = _cache_with(module, {key: state[slots] for key, state in states.items()})
        outputs.append(run(functools.partial(_rows_in, own, rows), cache).flatten(0, 1))
        for key, state in _states_in(cache).items():
            if key not in states:
                states[key] = state.new_zeros(decode_batch.cache.slots, *state.shape[1:])
            states[key][slots] = state
    return torch.cat(outputs)


def _rows_in(tokens: slice, count: int, rows: Tensor) -> Tensor:
    return rows[tokens].unflatten(0, (count, -1))


def _cache_with(module: Any, states: dict[Any, Tensor]) -> Any:
    """A transformers cache with these states. A new row's states are zero, which equals having none."""
    from transformers.cache_utils import Cache, LinearAttentionLayer

    layer = LinearAttentionLayer(number_of_states=sum(isinstance(it, nn.Conv1d) for it in module.modules()))
    for (kind, index), state in states.items():
        layer.has_previous_state[index] = True
        if kind == "conv":
            layer.conv_states[index], layer.conv_kernel_size[index] = state, state.shape[-1]
            layer.is_conv_states_initialized[index] = True
        else:
            layer.recurrent_states[index], layer.is_recurrent_states_initialized[index] = state, True
    return Cache(layers=[layer] * (module.layer_idx + 1))


def _states_in(cache: Any) -> dict[Any, Tensor]:
    layer = cache.layers[0]
    kinds = {"conv": layer.conv_states, "recurrent": layer.recurrent_states}
    return {(kind, i): state for kind, own in kinds.items() for i, state in own.items() if state is not None}
