"""Which GPUs and shapes a kernel takes differs between releases of torch, so each is tried before its use."""

import functools
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stagerun.models.kernels import tiled
from stagerun.models.kernels.masks import PackMask, Scoring

Results = Callable[[], tuple[Any, Any]]
"""Returns the fast path's result and the plain one: each a tensor, or a list of them."""
Attend = Callable[[Tensor, Tensor, Tensor, PackMask, int | None, Scoring], Tensor]
_LENGTHS, _WINDOW = (5, 130, 1, 300, 33), 20
_TOLERANCE = 0.03


class Form(NamedTuple):
    """All that decides which kernel runs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    windowed: bool = False
    softcap: float | None = None
    has_sinks: bool = False


@functools.cache
def passes(attend: Attend, form: Form) -> bool:
    """Whether its output and gradients are those of plain attention in fp32."""
    generator = torch.Generator().manual_seed(0)
    sizes = [
        (form.heads, form.key_width),
        (form.key_heads, form.key_width),
        (form.key_heads, form.value_width),
    ]
    shapes: list[tuple[int, ...]] = [(1, heads, sum(_LENGTHS), width) for heads, width in sizes]
    if form.has_sinks:
        shapes.append((form.heads,))
    inputs = [
        torch.randn(it, generator=generator).to(form.device, form.dtype).requires_grad_() for it in shapes
    ]
    window = _WINDOW if form.windowed else 0
    mask = PackMask(_LENGTHS, form.device, reach=window or None)
    scoring = Scoring(form.key_width**-0.5, 0.0, form.softcap, inputs[3] if form.has_sinks else None)
    q, k, v = inputs[:3]
    try:
        # Inside recomputation, the trial's saved tensors must not count as the layer's.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda it: it, lambda it: it):
            outputs = (
                attend(q, k, v, mask, window, scoring).float(),
                tiled.attend(q.float(), k.float(), v.float(), mask, window, scoring),
            )
            ours, plain = ((it, *torch.autograd.grad(it.square().sum(), inputs)) for it in outputs)
        pairs = zip(ours, plain, strict=True)
        if all((a - b).float().norm() <= _TOLERANCE * b.float().norm() for a, b in pairs):
            return True
        why = "its results differ"
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        why = str(error).strip().partition("\n")[0]
    name = attend.__module__.rpartition(".")[2]
    print(f"Warning: {name} attention failed its trial, so a slower kind runs: {why}", file=sys.stderr)
    return False


def agrees(
    name: str, ours_and_plain: Results, tolerance: float = _TOLERANCE, instead: str = "a slower kind runs"
) -> bool:
    """Runs a trial. If that fails, one line says so, and says what happens `instead`."""
    if why := failure(ours_and_plain, tolerance):
        warn(name, why, instead)
    return not why


def failure(ours_and_plain: Results, tolerance: float = _TOLERANCE) -> str | None:
    """Why a trial fails, if it does. Triton may lack a compiler, and a card may lack shared memory."""
    try:
        ours, plain = map(tree_leaves, ours_and_plain())
        for a, b in zip(ours, plain, strict=True):
            # Written so that NaN fails.
            if not (a.shape == b.shape and (a.float() - b.float()).norm() <= tolerance * b.float().norm()):
                return "its results differ"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return textwrap.shorten(f"{type(error).__name__}: {error}", 400)
    return None


def warn(name: str, why: str, instead: str = "a slower kind runs") -> None:
    print(f"Warning: {name} failed its trial, so {instead}: {why}", file=sys.stderr)
