"""All the documents of a pack in one call of torch's variable-length attention, on a GPU.

It calls the kernel behind `varlen_attn`. That function takes no dropout, nor grouped heads before torch 2.12,
and its arguments would make a compiled layer depend on the number of documents.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.kernels import trial
from stagerun.models.kernels.masks import PackMask, Scoring

_WIDTH_STEP, _WIDEST = 8, 256
_CAUSAL_FROM_TOP_LEFT = 1


def applies(query: Tensor, key: Tensor, value: Tensor, window: int | None, scoring: Scoring) -> bool:
    """The tensors are batch by heads by tokens by width."""
    if window is None or not scoring.is_softmax or not runs_on(query.device):
        return False
    is_flash = query.dtype.itemsize == 2
    # On AMD the shape of the logsumexp depends on the documents, so the kernel stays outside graphs.
    if torch.compiler.is_compiling() and (torch.version.hip or not is_flash):
        return False
    # The fp32 kernel numbers its dropout differently in the backward pass, which gives wrong gradients.
    suits = max(key.shape[3], value.shape[3]) <= _WIDEST if is_flash else not (window or scoring.dropout)
    return suits and _passes(*trial.form_of(query, key, value, bool(window), scoring))


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


@torch.compiler.assume_constant_result
def _passes(*form: Any) -> bool:
    return trial.first_to_pass("varlen attention", (attend,), trial.Form(*form)) is not None


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: PackMask, window: int | None, scoring: Scoring
) -> Tensor:
    """It returns batch by tokens by heads by width."""
    width = -(-max(key.shape[3], value.shape[3]) // _WIDTH_STEP) * _WIDTH_STEP
    q, k, v = (_tokens_first(states, width) for states in (query, key, value))
    left = window - 1 if window else -1
    settings = mask.ends, mask.count_and_longest, scoring.dropout, scoring.scale, left
    if query.dtype.itemsize > 2:
        output = _memory_efficient(q, k, v, mask, scoring)
    elif torch.version.hip:
        # Our operators know only NVIDIA's random state. torch's own backward pass gets AMD's seed and offset.
        output = _forward(q, k, v, *settings)[0]
    else:
        output = _Flash.apply(q, k, v, *settings)
    return (output if width == value.shape[3] else output[..., : value.shape[3]])[None]


def _tokens_first(states: Tensor, width: int) -> Tensor:
    # Squeezing costs the backward pass nothing, and indexing costs it a copy.
    states = states.squeeze(0).transpose(0, 1)
    if states.shape[2] < width:
        states = F.pad(states, (0, width - states.shape[2]))
    return states.contiguous()


def _memory_efficient(q: Tensor, k: Tensor, v: Tensor, mask: PackMask, scoring: Scoring) -> Tensor:
    """Flash attention has no fp32, which is the precision of GPUs before Ampere."""
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    ends, longest = mask.ends[: len(mask.lengths) + 1], max(mask.lengths)
    return torch.ops.aten._efficient_attention_forward(
        *(states[None] for states in (q, k, v)),
        None,
        *(ends, ends, longest, longest),
        scoring.dropout,
        _CAUSAL_FROM_TOP_LEFT,
        torch.is_grad_enabled(),
        scale=scoring.scale,
    )[0].squeeze(0)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, sizes: Tensor, *settings: float
    ) -> Tensor:
        output, logsumexp, rng_state = torch.ops.stagerun.flash(q, k, v, ends, sizes, *settings)
        ctx.save_for_backward(q, k, v, output, logsumexp, rng_state, ends, sizes)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = torch.ops.stagerun.flash_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.settings)
        return *found, None, None, None, None, None


# The operators read the number of documents from a tensor on the host, where no graph sees it. They are
# defined without `custom_op`, whose layers of Python would take longer than the kernels of a short pack.
_LAST_ARGUMENTS = (
    "Tensor ends, Tensor sizes, float dropout, float scale, int left) -> (Tensor, Tensor, Tensor)"
)
torch.library.define("stagerun::flash", f"(Tensor q, Tensor k, Tensor v, {_LAST_ARGUMENTS}")
torch.library.define(
    "stagerun::flash_backward",
    "(Tensor gradient, Tensor q, Tensor k, Tensor v, Tensor output, Tensor logsumexp, Tensor rng_state, "
    + _LAST_ARGUMENTS,
)


def _documents(ends: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, int, int]:
    count, longest = sizes.tolist()
    ends = ends[: count + 1]
    return ends, ends, longest, longest


def _options(scale: float, left: int) -> dict[str, Any]:
    if torch.version.hip and left < 0:
        # AMD's kernel may take -1 for a window, where NVIDIA's takes it for none.
        return {"scale": scale}
    return {"scale": scale, "window_size_left": left, "window_size_right": 0}


def _forward(
    q: Tensor, k: Tensor, v: Tensor, ends: Tensor, sizes: Tensor, dropout: float, scale: float, left: int
) -> tuple[Tensor, ...]:
    return torch.ops.aten._flash_attention_forward.default(
        q, k, v, *_documents(ends, sizes), dropout, True, False, **_options(scale, left)
    )[:3]


torch.library.impl("stagerun::flash", "default", _forward)


@torch.library.impl("stagerun::flash_backward", "default")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, rng_state, ends, sizes, dropout, scale, left = arguments
    # The state holds both seed and offset. The argument after it is not read.
    return torch.ops.aten._flash_attention_backward.default(
        *tensors, *_documents(ends, sizes), dropout, True, rng_state, rng_state, **_options(scale, left)
    )


@torch.library.register_fake("stagerun::flash")
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, ...]:
    logsumexp = q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    return torch.empty_like(q), logsumexp, q.new_empty(2, dtype=torch.uint64)


@torch.library.register_fake("stagerun::flash_backward")
def _backward_shapes(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
