"""Attention in which an image's tokens see each other both ways, as in Gemma 3 and 4.

Any causal kernel runs first. Only the images' own queries are then computed again.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stagerun.models.kernels import tiled
from stagerun.models.kernels.masks import Scoring
from stagerun.models.vision.segments import Block

KeysOf = Callable[[Block, range], Sequence[Tensor]]
"""Gives the keys and the values at these positions of a block's document, with heads before tokens."""


def with_blocks(
    causal: Tensor, query: Tensor, keys_of: KeysOf, blocks: Sequence[Block], window: int, scoring: Scoring
) -> Tensor:
    """`causal` is the usual output, with tokens before heads."""
    output, device = causal.clone(), query.device
    for block in blocks:
        rows = block.positions
        keys = range(max(0, rows.start - window + 1) if window else 0, rows.stop)
        seen = torch.ones(len(rows), len(keys), dtype=torch.bool, device=device)
        if window:
            seen.triu_(rows.start - keys.start - window + 1)
        key, value = keys_of(block, keys)
        own = tiled.attend_tile(query[:, :, block.queries], key, value, seen, scoring)
        output[:, block.queries] = own.transpose(1, 2)
    return output
