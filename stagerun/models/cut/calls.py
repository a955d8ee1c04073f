"""Turns a microbatch into calls of the model's forward: one for the whole pack, or one for each document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.models.context_parallel import Context
from stagerun.models.cut.rank_model import Work
from stagerun.models.kv_cache import DecodeBatch
from stagerun.models.shared_prefixes import SharedPrefixes, without_repeats
from stagerun.models.vision.segments import Segment, segments_of

LENGTH_STEP = 32
"""A pack is padded to a multiple of this, so that kernels see few shapes."""


@dataclass(frozen=True)
class Call:
    """The arrays of a decode batch are on the device. All others are numpy's."""

    work: Work
    received: Sequence[Tensor]
    """The hidden state, and then any carried tensors. The first stage receives nothing."""
    tokens: Any
    positions: Tensor | None
    """None for a single document, whose positions the model makes itself."""
    predictors: Any
    """The positions whose logits are wanted."""
    targets: Any
    """For each predictor: the token that follows it, or its row of `Pack.targets`."""
    lengths: tuple[int, ...]
    """The length of each document, and then of any padding."""
    documents: int
    decode_batch: DecodeBatch | None = None
    shared: SharedPrefixes | None = None
    context: Context | None = None
    """If set, the call has only this rank's tokens and predictors. `lengths` are still the whole ones."""
    segments: Sequence[Segment] = ()
    """Its documents that have images."""
    is_first: bool = True
    """Whether it is the microbatch's first call, which the backward pass reaches last."""
    is_filler: bool = False
    """A filler only keeps sharded replicas in step. Its output is thrown away."""


def decoding(work: Work, received: Sequence[Tensor]) -> Call:
    batch = work.inputs
    arrays = batch.tokens, batch.positions, batch.predictors, batch.targets
    return Call(work, received, *arrays, batch.lengths, len(batch.lengths), batch, segments=batch.segments)


def packed(work: Work, received: Sequence[Tensor], length: int, shares: bool, device: torch.device) -> Call:
    """Pads the pack to `length`. With `shares`, a prefix that documents have in common is kept only once."""
    pack, shared = work.inputs, None
    tokens, lengths, (predictors, targets) = pack.tokens, pack.lengths, _predictors_and_targets(work)
    positions = np.concatenate([np.zeros(0, int), *map(np.arange, lengths)])
    if shares:
        computed, places, lengths = without_repeats(pack.sources, pack.lengths)
        tokens, positions, predictors = tokens[computed], positions[computed], places[predictors]
        shared = SharedPrefixes.of(places, pack.lengths, length - len(tokens), LENGTH_STEP, device)
    padding = length - len(tokens)
    return Call(
        work,
        [_with_length(tensor, length) for tensor in received],
        np.pad(tokens, (0, padding)),
        integers_on(device, np.pad(positions, (0, padding))),
        predictors,
        targets,
        (*lengths, padding) if padding else tuple(lengths),
        len(pack.lengths),
        shared=shared,
        segments=segments_of(pack, tuple(lengths)) if pack.images else (),
    )


def divided(
    work: Work, received: Sequence[Tensor], length: int, context: Context, device: torch.device
) -> Call:
    """This rank's `length` tokens of the pack."""
    whole, own = (
        packed(work, (), length * context.size, False, device),
        slice(context.rank, None, context.size),
    )
    assert whole.positions is not None
    is_own = whole.predictors % context.size == context.rank
    return replace(
        whole,
        received=[_with_length(tensor, length) for tensor in received],
        tokens=whole.tokens[own],
        positions=whole.positions[own].contiguous(),
        predictors=whole.predictors[is_own] // context.size,
        targets=whole.targets[is_own],
        context=context,
    )


def one_by_one(work: Work, received: Sequence[Tensor]) -> Iterator[Call]:
    pack, (predictors, targets), start = work.inputs, _predictors_and_targets(work), 0
    for number in range(max(1, len(pack.lengths), work.documents)):
        real = number < len(pack.lengths)
        # A filler takes the first received row, because it must still be part of the autograd graph.
        part = slice(start, start + pack.lengths[number]) if real else slice(0, 1)
        tokens = pack.tokens[part] if real else np.zeros(1)
        inside = (part.start <= predictors) & (predictors < part.stop) & real
        yield Call(
            replace(work, key=(*work.key, number), watch=work.watch and work.watch.document(number)),
            [tensor[part] for tensor in received],
            tokens,
            None,
            predictors[inside] - part.start,
            targets[inside],
            (len(tokens),),
            int(real),
            is_first=not number,
            is_filler=not real,
        )
        start = part.stop


def _predictors_and_targets(work: Work) -> tuple[np.ndarray, np.ndarray]:
    pack = work.inputs
    if work.predictors is None:
        return np.flatnonzero(pack.labelled) - 1, pack.targets
    # In generation the last token is a predictor, and has no target yet.
    return work.predictors, np.append(pack.tokens, 0)[work.predictors + 1]


def _with_length(tensor: Tensor, length: int) -> Tensor:
    if len(tensor) >= length:
        return tensor[:length]
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
