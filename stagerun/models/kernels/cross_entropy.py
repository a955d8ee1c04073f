"""Cross-entropy in fp32, with no fp32 copy of all the logits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagerun.models.kernels import trial

# On a CPU, a block that stays in the cache. On a GPU, one that is worth a kernel launch.
_CPU_BLOCK_VALUES, _GPU_BLOCK_VALUES = 2**18, 2**26
_TRIAL_ROWS = 16


def token_losses(logits: Tensor, targets: Tensor, compiled: bool = False, temperature: float = 1.0) -> Tensor:
    """Each target's loss. If compiled, each pass is one kernel that reads the logits once."""
    # torch would compile separate kernels for zero rows and for one.
    if compiled and len(logits) > 1 and temperature == 1:
        return _Compiled.apply(logits, targets)
    return _InBlocks.apply(logits, targets, temperature)


def compiles_right(
    rows: int, vocabulary: int, dtype: torch.dtype, device: torch.device, trains: bool
) -> bool:
    """The trial of the compiled loss. `rows` is the usual number, for which torch then tunes its kernels."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty(rows, vocabulary, dtype=dtype, device=device).normal_(std=4, generator=generator)
    targets = torch.randint(vocabulary, [rows], generator=generator, device=device)

    @torch.enable_grad()
    def results(part: slice, compiled: bool) -> list[Tensor]:
        own = logits[part].requires_grad_(trains)
        losses = token_losses(own, targets[part], compiled)
        gradients = torch.autograd.grad(losses.square().sum(), own) if trains else ()
        return [it[-_TRIAL_ROWS:] for it in (losses, *gradients)]

    return trial.agrees(
        "the compiled loss", lambda: (results(slice(None), True), results(slice(-_TRIAL_ROWS, None), False))
    )


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


def blocks_of(logits: Tensor) -> list[slice]:
    rows = max(1, (_CPU_BLOCK_VALUES if logits.is_cpu else _GPU_BLOCK_VALUES) // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        ctx.temperature = temperature
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        for block in blocks_of(logits):
            logprobs = _scaled(logits[block], temperature).log_softmax(1, dtype=torch.float32)
            losses[block] = -logprobs.gather(1, targets[block, None])[:, 0]
        ctx.save_for_backward(logits, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        weights = _scaled(weights, ctx.temperature)
        gradient = torch.empty_like(logits)
        for block in blocks_of(logits):
            weight = weights[block, None]
            probabilities = _scaled(logits[block], ctx.temperature).softmax(1, dtype=torch.float32)
            gradient[block] = probabilities.mul_(weight).scatter_add_(1, targets[block, None], -weight)
        return gradient, None, None


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        losses, normalizers = _for_any_rows(_losses)(logits, targets)
        ctx.save_for_backward(logits, targets, normalizers)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        return _for_any_rows(_gradient)(*ctx.saved_tensors, weights), None


def _losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    normalizers = logits.float().logsumexp(1)
    return normalizers - logits.gather(1, targets[:, None])[:, 0].float(), normalizers


def _gradient(logits: Tensor, targets: Tensor, normalizers: Tensor, weights: Tensor) -> Tensor:
    probabilities = (logits.float() - normalizers[:, None]).exp()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return ((probabilities - is_target.float()) * weights[:, None]).to(logits.dtype)


@functools.cache
def _for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function)

    def run(*tensors: Tensor) -> Any:
        tensors = tuple(tensor.detach().contiguous() for tensor in tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return run
