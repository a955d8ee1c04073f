"""Compares a compiled layer with the same layer uncompiled, forward and backward, on a real call's shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models import compiling
from stagerun.models.kernels import trial
from stagerun.models.kernels.fast_linear import FastLinear
from stagerun.models.seeds import seed_by

Run = Callable[[Callable[..., Any], Tensor], Any]
"""Calls a version of the layer on a hidden state."""

# A compiled layer rounds less often. In bf16 that is enough to send a few tokens to other experts.
_FP32_TOLERANCE, _BF16_TOLERANCE, _EXPERTS_TOLERANCE = 0.01, 0.1, 0.3
# A small input, so that the residual connection does not hide what the layer adds.
_INPUT_SCALE = 0.02


def failure(
    layer: Any, compiled: Callable[..., Any], run: Run, input: Tensor, is_sharded: bool, on_noise: bool
) -> str | None:
    """With gradients enabled, the step's gradient sums must be zero. It leaves them so."""
    plain = layer
    if is_sharded:
        # The call that follows would gather these weights anyway. The trial bypasses FSDP's hooks, so the
        # replicas' collectives match however it ends.
        layer.unshard()
        plain, compiled = layer.forward, compiling.compiled(layer.forward)
    tolerance = _EXPERTS_TOLERANCE if any(it.ndim > 2 for it in layer.parameters()) else _BF16_TOLERANCE
    if not any(it.dtype == torch.bfloat16 for it in (input, *layer.parameters())):
        tolerance = _FP32_TOLERANCE

    def results() -> tuple[list[Tensor], list[Tensor]]:
        # The plain layer goes first, so that its kernels have their trials outside the compiler.
        expected = _results(layer, lambda: run(plain, input), input)
        return _results(layer, lambda: run(compiled, input), input), expected

    with trial.keeping_random_state(input.device):
        if on_noise:
            seed_by(input.device, "trial input")
            input = torch.randn_like(input).mul_(_INPUT_SCALE).requires_grad_(input.requires_grad)
        return trial.failure(results, tolerance)


def _results(layer: nn.Module, forward: Callable[[], Any], input: Tensor) -> list[Tensor]:
    """Samples of the output, and of the gradients of the input, of all vectors and of all matrices."""
    output = forward()
    output = output if isinstance(output, Tensor) else output[0]
    if not output.requires_grad:
        return [trial.sample(output)]
    sources = [it for it in (input, *layer.parameters()) if it.requires_grad]
    linears = (it for it in layer.modules() if isinstance(it, FastLinear))
    sums = {it.weight: it.gradient_sum for it in linears if it.gradient_sum is not None}
    # Weights are compared together, since some gradients are only rounding noise, as a key bias's is.
    groups: dict[str, list[Tensor]] = {"output": [trial.sample(output)]}
    seed_by(input.device, "trial gradient")
    try:
        gradients = torch.autograd.grad(output, sources, torch.randn_like(output), allow_unused=True)
        for source, gradient in zip(sources, gradients, strict=True):
            parts = [trial.sample(it) for it in (gradient, sums.get(source)) if it is not None]
            group = "input" if source is input else "matrices" if source.ndim > 1 else "vectors"
            groups.setdefault(group, []).append(sum(parts, trial.sample(source).zero_()))
    finally:
        for total in sums.values():
            total.zero_()
    return [torch.cat(it) for it in groups.values()]
