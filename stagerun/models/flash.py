"""All the documents of a pack in one call of flash attention, on a GPU where that proves to be right."""

import functools
import inspect
import itertools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.transfer import integers_on

_TRIAL_LENGTHS = (5, 130, 1, 33)
_TOLERANCE = 0.03


def applies(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The tensors are batch by heads by tokens by width."""
    if not query.is_cuda or query.dtype.itemsize != 2 or torch.are_deterministic_algorithms_enabled():
        return False
    width = query.shape[3]
    return value.shape[3] == width and proves_right(
        query.device, query.dtype, query.shape[1], key.shape[1], width
    )


def attend(
    query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], scaling: float | None
) -> Tensor:
    """Causal within each document. It returns batch by tokens by heads by width."""
    from torch.nn.attention import varlen

    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    options: dict[str, Any] = {"enable_gqa": True} if _shares_heads() else {}
    if not options:
        k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    ends, longest = _ends(lengths, q.device), max(lengths)
    output: Any = varlen.varlen_attn(
        q, k, v, ends, ends, longest, longest, scale=scaling, window_size=(-1, 0), **options
    )
    return output[None]


@functools.cache
def proves_right(device: torch.device, dtype: torch.dtype, heads: int, shared_heads: int, width: int) -> bool:
    """Which GPUs and shapes the kernel takes differs between releases of torch, so it is tried once."""
    draw, tokens = torch.Generator().manual_seed(0), sum(_TRIAL_LENGTHS)
    q, k, v = inputs = [
        torch.randn(1, count, tokens, width, generator=draw).to(device, dtype).requires_grad_()
        for count in (heads, shared_heads, shared_heads)
    ]
    try:
        # Inside recomputation, the trial's saved tensors must not count as the layer's.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda it: it, lambda it: it):
            documents = zip(
                *(states.float().split(list(_TRIAL_LENGTHS), 2) for states in inputs), strict=True
            )
            plain = [_plain(*document) for document in documents]
            outputs = (attend(q, k, v, _TRIAL_LENGTHS, 0.1).float(), torch.cat(plain, 2).transpose(1, 2))
            ours, theirs = ((it, *torch.autograd.grad(it.square().sum(), inputs)) for it in outputs)
        if all(
            (a - b).float().norm() <= _TOLERANCE * b.float().norm() for a, b in zip(ours, theirs, strict=True)
        ):
            return True
        why = "its results differ"
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        why = str(error).strip().partition("\n")[0]
    print(
        f"Attention runs a document at a time, since flash attention failed its trial: {why}", file=sys.stderr
    )
    return False


def _plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1, enable_gqa=True)


@functools.cache
def _shares_heads() -> bool:
    from torch.nn.attention import varlen

    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


@functools.lru_cache(maxsize=64)
def _ends(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return integers_on(device, [0, *itertools.accumulate(lengths)]).int()
