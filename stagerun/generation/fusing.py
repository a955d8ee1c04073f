"""Compiles sampling's chains of operations on the logits, so that a GPU reads those once for each chain."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagerun.models.kernels import trial

# With a smaller vocabulary, compiling takes longer than it saves.
LEAST_VOCABULARY = 2**14
_TOLERANCE = 1e-4


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function's first argument is rows by vocabulary. It must not change its arguments."""
    compiled, passed = functools.cache(lambda: torch.compile(function, dynamic=False)), dict[Any, bool]()

    def fast(*args: Any) -> Tensor:
        args = tuple(it.detach() if isinstance(it, Tensor) else it for it in args)
        for tensor in args:
            if isinstance(tensor, Tensor) and len(tensor) > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*args)

    def run(logits: Tensor, *args: Any) -> Tensor:
        # torch would compile another kernel for a single row.
        if logits.shape[1] < LEAST_VOCABULARY or len(logits) < 2 or not runs_on(logits.device):
            return function(logits, *args)
        variant = (logits.dtype, logits.stride(), *(it for it in args if not isinstance(it, Tensor)))
        if variant not in passed:
            passed[variant] = trial.agrees(
                "fused sampling",
                lambda: (finite(fast(logits, *args)), finite(function(logits, *args))),
                _TOLERANCE,
            )
        return (fast if passed[variant] else function)(logits, *args)

    return run


def finite(values: Tensor) -> Tensor:
    """For a trial on real rows, which may have a NaN or an infinity on both sides."""
    return values.float().nan_to_num(0, 0, 0)
