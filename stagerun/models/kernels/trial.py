"""Before its first use, each fast path on a GPU is compared with the plain one, and dropped if it fails.

A trial waits for the GPU, so none may start in the middle of a step. So a kernel tries all its variants
at its first call, which comes in `TransformersRankModel.warm_up` or as the generation engine starts.
A trial runs no collective, so ranks may reach different verdicts.
"""

import contextlib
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
from stagerun.models.seeds import seed_by

Results = Callable[[], tuple[Any, Any]]
"""Returns the fast path's result and the plain one: each a tensor, or a list of them."""
Attend = Callable[[Tensor, Tensor, Tensor, PackMask, int | None, Scoring], Tensor]
DIFFERS = "its results differ"
_TOLERANCE, _SAMPLE_VALUES = 0.03, 2**20
_LENGTHS, _WINDOW, _DROPOUT = (5, 130, 1, 300, 33), 20, 0.5


def runs_on(device: torch.device) -> bool:
    return device.type != "cpu"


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
                return DIFFERS
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return textwrap.shorten(f"{type(error).__name__}: {error}", 400)
    return None


def warn(name: str, why: str, instead: str = "a slower kind runs") -> None:
    print(f"Warning: {name} failed its trial, so {instead}: {why}", file=sys.stderr)


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced values, so that a trial need not hold a large result twice."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE_VALUES | 1].to(torch.float32, copy=True)


def keeping_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


class Form(NamedTuple):
    """All that decides which attention kernel runs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    windowed: bool
    softcap: float | None
    has_sinks: bool
    has_dropout: bool
    has_backward: bool


def form_of(query: Tensor, key: Tensor, value: Tensor, windowed: bool, scoring: Scoring) -> Form:
    """The tensors are batch by heads by tokens by width."""
    sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
    kind = windowed, scoring.softcap, scoring.sinks is not None, scoring.dropout > 0
    trains = any(it is not None and it.requires_grad for it in (query, key, value, scoring.sinks))
    return Form(query.device, query.dtype, *sizes, *kind, trains and torch.is_grad_enabled())


@functools.cache
def first_to_pass(name: str, kernels: tuple[Attend, ...], form: Form) -> Attend | None:
    """The first kernel whose output and gradients are those of plain attention in fp32."""
    for attend in kernels:
        with (
            keeping_random_state(form.device),
            torch.set_grad_enabled(form.has_backward),
            # Inside recomputation, the trial's saved tensors must not count as the layer's.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda it: it),
        ):
            why = failure(functools.partial(_attention_results, attend, form))
        if not why:
            return attend
    warn(name, str(why), "a slower kind runs" + " in training" * form.has_backward)
    return None


def _attention_results(attend: Attend, form: Form) -> tuple[list[Tensor], list[Tensor]]:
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
        torch.randn(it, generator=generator).to(form.device, form.dtype).requires_grad_(form.has_backward)
        for it in shapes
    ]
    window = _WINDOW if form.windowed else 0
    mask = PackMask(_LENGTHS, form.device, reach=window or None)
    sinks = inputs[3] if form.has_sinks else None
    scoring = Scoring(form.key_width**-0.5, _DROPOUT * form.has_dropout, form.softcap, sinks)

    def seeded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        seed_by(form.device, "trial")
        return attend(q, k, v, mask, window, scoring).float()

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output, *(torch.autograd.grad(output.square().sum(), inputs) if form.has_backward else ())]

    q, k, v = inputs[:3]
    if form.has_dropout:
        seen = torch.block_diag(*(mask.tile(range(it), range(it), window) for it in _LENGTHS))
        keys, values = (it.float().repeat_interleave(form.heads // form.key_heads, 1) for it in (k, v))
        weights = (q.float() @ keys.mT * scoring.scale).masked_fill(~seen, -torch.inf).softmax(-1)
        plain = (weights * _kept_by(seeded, q, k, v) / (1 - _DROPOUT) @ values).transpose(1, 2)
    else:
        plain = tiled.attend(q.float(), k.float(), v.float(), mask, window, scoring)
    return with_gradients(seeded(q, k, v)), with_gradients(plain)


@torch.no_grad()
def _kept_by(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A kernel's dropout mask. With one-hot values, its output is some columns of the attention weights."""
    tokens, width = v.shape[2:]
    one_hot = torch.eye(tokens, -(-tokens // width) * width, dtype=v.dtype, device=v.device)
    columns = [attend(torch.zeros_like(q), k, part.expand_as(v)) > 0 for part in one_hot.split(width, 1)]
    return torch.cat(columns, 3)[..., :tokens].transpose(1, 2)
