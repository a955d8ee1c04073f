"""A whole pack in one call of FlexAttention, on a GPU: for soft-caps, sinks, and masks that are no window."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from stagerun.common.transfer import integers_on
from stagerun.models.kernels import trial
from stagerun.models.kernels.masks import PackMask, Scoring

_BLOCK, _NARROWEST = 128, 16
# Each length is compiled, so a pack is padded to one of few. The mask skips the padding's blocks.
_LEAST_LENGTH_STEP, _MOST_VARIANTS = 1024, 256


def kernel_for(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> trial.Attend | None:
    """`attend` with the largest tiles that work. The tensors are batch by heads by tokens by width."""
    if not runs_on(query.device) or scoring.dropout:
        return None
    return trial.first_to_pass("flex attention", _KERNELS, trial.form_of(query, key, value, True, scoring))


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackMask,
    window: int | None,
    scoring: Scoring,
    tile: tuple[int, int] | None = None,
) -> Tensor:
    """It returns batch by tokens by heads by width. `tile` is the queries and keys in a kernel's block."""
    tokens = query.shape[2]
    step = max(_LEAST_LENGTH_STEP, 2 ** tokens.bit_length() // 8)
    length = -(-tokens // step) * step
    if ("flex", window) not in mask.cache:
        mask.cache["flex", window] = block_mask(mask, window, length)
    q, k, v = (
        F.pad(states, (0, max(0, _NARROWEST - states.shape[3]), 0, length - tokens)).contiguous()
        for states in (query, key, value)
    )
    # Past its limit of variants, torch would fall back to a whole matrix of scores.
    with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS, suppress_errors=False):
        output = _compiled()(
            q, k, v, mask.cache["flex", window], scoring.scale, scoring.softcap, scoring.sinks, tile
        )
    return output[:, :, :tokens, : value.shape[3]].transpose(1, 2).contiguous()


# torch's own tiles suit an A100. For wide heads they exceed the shared memory of a card such as a 4090.
_KERNELS = tuple(functools.partial(attend, tile=it) for it in (None, (64, 32), (16, 16)))


def block_mask(mask: PackMask, window: int | None, length: int) -> BlockMask:
    """It is worked out on the host from the documents' lengths, and so never looks at each pair of tokens."""
    lengths = np.array([*mask.lengths, *[1] * (length - sum(mask.lengths))])
    ends = np.repeat(lengths.cumsum(), lengths)
    starts, places = ends - np.repeat(lengths, lengths), np.arange(length)
    # Each query sees no key outside its bounds. With a window, it sees all inside.
    first = np.maximum(starts, places - mask.reach + 1) if mask.reach else starts
    stop = places + 1 if mask.causal else ends
    firsts, stops = first.reshape(-1, _BLOCK, 1), stop.reshape(-1, _BLOCK, 1)
    edges = np.arange(0, length, _BLOCK)
    touched = (firsts.min(1) < edges + _BLOCK) & (edges < stops.max(1))
    full = (firsts.max(1) <= edges) & (edges + _BLOCK <= stops.min(1)) & (window is not None)

    def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        counts, indices = blocks.sum(1), np.ascontiguousarray(np.argsort(~blocks, 1, kind="stable"))
        on_device = functools.partial(integers_on, mask.device, dtype=torch.int32)
        return on_device(counts[None, None]), on_device(indices[None, None])

    own_first, own_stop, own_start = (
        integers_on(mask.device, it, torch.int32) for it in (first, stop, starts)
    )
    rule = mask.rule

    def in_bounds(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (own_first[query] <= key) & (key < own_stop[query])

    def by_rule(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        start = own_start[query]
        return in_bounds(batch, head, query, key) & rule(batch, head, query - start, key - start)

    partial = touched & ~full
    tables: list[Any] = [table for it in (partial, full, partial.T, full.T) for table in listed(it)]
    names = [
        f"{kind}_{part}" for kind in ("kv", "full_kv", "q", "full_q") for part in ("num_blocks", "indices")
    ]
    return BlockMask(
        seq_lengths=(length, length),
        BLOCK_SIZE=(_BLOCK, _BLOCK),
        mask_mod=by_rule if window is None else in_bounds,
        **dict(zip(names, tables, strict=True)),
    )


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_attend, dynamic=False, fullgraph=True)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: BlockMask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    tile: tuple[int, int] | None,
) -> Tensor:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap
        return softcap * torch.tanh(score / softcap)

    options: Any = None
    if tile:
        options = {"fwd_BLOCK_M": tile[0], "fwd_BLOCK_N": tile[1], "num_stages": 1, "num_warps": 4}
        options |= {f"bwd_BLOCK_{side}": tile[1] for side in ("M1", "N1", "M2", "N2")}
    score_mod, wanted = capped if softcap else None, AuxRequest(lse=True)
    output, extras = flex_attention(
        q, k, v, score_mod, blocks, scale, enable_gqa=True, kernel_options=options, return_aux=wanted
    )
    if sinks is None:
        return output
    assert extras.lse is not None
    # A sink is one more score in the softmax, so it only scales the output down.
    return (output * torch.sigmoid(extras.lse - sinks.float()[:, None])[..., None]).to(output.dtype)
