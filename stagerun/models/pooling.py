"""One vector for each document, from the last hidden states of its real tokens."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stagerun.common.transfer import integers_on


def described(modes: Sequence[str], skipped: int = 0) -> str:
    """The `how` for `pool`: modes to concatenate, and how many leading tokens to skip."""
    return "+".join(modes) + (f":{skipped}" if skipped else "")


def pool(
    hidden: Tensor, tokens: np.ndarray, lengths: Sequence[int], how: str, pad_token: int | None
) -> Tensor:
    """`hidden` may end in padding. Pooling by `last` takes the last token that is not `pad_token`."""
    modes, _, skipped = how.partition(":")
    positions = np.concatenate([np.zeros(0, int), *map(np.arange, lengths)])
    if skipped and lengths:
        # A document keeps its last token in any case.
        lengths_left = [max(1, length - int(skipped)) for length in lengths]
        kept = np.flatnonzero(positions >= np.repeat(np.subtract(lengths, lengths_left), lengths))
        hidden, tokens, positions = hidden[integers_on(hidden.device, kept)], tokens[kept], positions[kept]
        lengths = lengths_left
    vectors = [_pool(hidden, tokens, positions, lengths, mode, pad_token) for mode in modes.split("+")]
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)


def _pool(
    hidden: Tensor,
    tokens: np.ndarray,
    positions: np.ndarray,
    lengths: Sequence[int],
    how: str,
    pad_token: int | None,
) -> Tensor:
    if how in ("mean", "mean_sqrt_len") and lengths:
        counts = integers_on(hidden.device, lengths)[:, None]
        return sum_by_document(hidden.float(), lengths) / (counts if how == "mean" else counts.sqrt())
    if how == "weighted_mean" and lengths:
        weights = integers_on(hidden.device, positions + 1, torch.float32)[:, None]
        return sum_by_document(hidden[: len(weights)] * weights, lengths) / sum_by_document(weights, lengths)
    if how == "max" and lengths:
        counts = integers_on(hidden.device, lengths)
        return torch.segment_reduce(hidden[: sum(lengths)].float(), "max", lengths=counts, unsafe=True)
    spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
    places = [
        start if how == "first" else start + max(np.flatnonzero(tokens[start:end] != pad_token), default=0)
        for start, end in spans
    ]
    return hidden[integers_on(hidden.device, places)].float()


def sum_by_document(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Sums in one deterministic kernel. `values` has a row for each token, and may end in padding."""
    # Checking the lengths would make the host wait for the GPU.
    counts = integers_on(values.device, lengths)
    return torch.segment_reduce(values[: sum(lengths)], "sum", lengths=counts, unsafe=True)
