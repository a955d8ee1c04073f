"""One product for all the experts of a layer, each with its own rows of the input."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.kernels import trial

ALIGNMENT = 8
"""torch's kernel wants both sides of a matrix to be multiples of this."""
# Up to so many rows, a matrix takes about as long to read as to multiply by them all.
_FEW_ROWS, _MOST_PRODUCT_VALUES = 256, 2**27
_has_failed = False


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has one kernel for it. Elsewhere it waits for the GPU, and loops over the matrices."""
    if _has_failed or device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16:
        return False
    # Hopper and the data centre's Blackwell, but not the RTX 50 series.
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def grouped_matmul(input: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is matrices by inputs by outputs. `ends` has where each one's rows end, as int32."""
    aligned = not any(side % ALIGNMENT for side in weights.shape[1:])
    few = len(input) <= min(_FEW_ROWS, _MOST_PRODUCT_VALUES // (len(weights) * weights.shape[2]))
    if few and not (
        input.is_cpu or torch.is_grad_enabled() or (aligned and is_native(input.device, input.dtype))
    ):
        # Every matrix multiplies every row, so the host need not know `ends`, and a CUDA graph can hold it.
        rows = torch.arange(len(input), dtype=ends.dtype, device=input.device)
        products = torch.bmm(input.expand(len(weights), -1, -1), weights)
        return products[torch.searchsorted(ends, rows, right=True), rows.long()]
    # torch's loop is quicker than the one below.
    if aligned and _torch_has_it(input.device) and not _has_failed:
        return F.grouped_mm(input, weights, offs=ends)
    return _in_a_loop(input, weights, ends)


@functools.cache
def fails_its_trial(device: torch.device, dtype: torch.dtype, trains: bool) -> bool:
    """Tries torch's grouped matmul, which transformers' experts call too. If it fails, ours avoids it."""
    global _has_failed
    if trial.runs_on(device) and _torch_has_it(device) and not _has_failed:
        with torch.set_grad_enabled(trains):
            _has_failed = not trial.agrees("torch's grouped matmul", lambda: _results(device, dtype))
    return _has_failed


def _results(device: torch.device, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    def run(multiply: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        input, weights = sources = [it.detach().requires_grad_() for it in tensors[:2]]
        output = multiply(input, weights, offs=tensors[2].to(input.device))
        gradients = torch.autograd.grad(output, sources, output) if output.requires_grad else ()
        return [it.detach().cpu() for it in (output, *gradients)]

    ours, plain, generator = [], [], torch.Generator().manual_seed(0)
    input = torch.randn(600, 256, generator=generator).to(dtype)
    # A stack of experts and one of adapters, which get different kernels.
    stacks = torch.randn(4, 384, 256, generator=generator).mT, torch.randn(4, 256, 16, generator=generator)
    for weights in (it.to(dtype) for it in stacks):
        # Some kernels leave the gradient of an expert with no rows unwritten, so one call dirties it first.
        for ends in torch.tensor([[150, 300, 450, 600], [0, 3, 3, 600]], dtype=torch.int32):
            ours += run(F.grouped_mm, input.to(device), weights.to(device), ends)
            plain += run(_in_a_loop, input.float(), weights.float(), ends)
    return ours, plain


def _torch_has_it(device: torch.device) -> bool:
    return device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    )


def _in_a_loop(input: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    parts = input.tensor_split(offs[:-1].tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, weights.unbind(), strict=True)])
