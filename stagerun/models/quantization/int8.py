"""model.quantize=int8: 8-bit weights times 8-bit activations (W8A8), on the device's integer units.

A weight has a scale for each output, and an input one for each token, so no token depends on its batch.
Both are rotated first. Without that, a token's few outliers would leave its other values only a few levels.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.kernels import trial
from stagerun.models.kernels.inference import native
from stagerun.models.quantization import hadamard
from stagerun.models.quantization.packed import Encoding, PackedWeight

LEVELS = 127
_VALUES_AT_ONCE, _SUMS_AT_ONCE = 2**20, 2**25
# CUDA's product needs more than 16 rows, and sides that are multiples of 8.
_ROW_STEP, _SIDE_STEP = 32, 8


def to_int8(weight: Tensor, device: torch.device, rotates: bool) -> PackedWeight:
    """`weight` is output by input. Experts are not rotated, since their kernels dequantize the weights."""
    (*_, count, columns), start = weight.shape, 0
    values = torch.empty(weight.shape, dtype=torch.uint8, device=device)
    scales = torch.empty(*weight.shape[:-1], 1, device=device)
    while start < count:
        rows = (..., slice(start, start := start + max(1, _VALUES_AT_ONCE // columns)), slice(None))
        some = weight.detach()[rows].to(device, torch.float32)
        values[rows], scales[rows] = quantized_rows(some) if rotates else _rounded(some, LEVELS)
    encoding = Encoding("int8", columns, columns, rotated=rotates)
    return PackedWeight(encoding, {"values": values, "scales": scales})


def unrotated(weight: PackedWeight) -> PackedWeight:
    """The weight for inputs that have been rotated."""
    return replace(weight, encoding=weight.encoding._replace(rotated=False))


def quantized_rows(rows: Tensor, levels: int = LEVELS, zero: int = 0) -> tuple[Tensor, Tensor]:
    """A matrix's rotated rows as bytes to which `zero` is added, and a column of their scales."""
    has_kernel = rows.is_cpu and rows.dtype in (torch.float32, torch.bfloat16) and native.library()
    if not has_kernel or rows.shape[1] % hadamard.BLOCK:
        values, scales = _rounded(hadamard.rotated(rows).float(), levels)
        return values + zero, scales
    library: Any = native.library()
    rows, values, scales = (
        rows.contiguous(),
        torch.empty(rows.shape, dtype=torch.uint8),
        torch.empty(len(rows), 1),
    )
    pointers = rows.data_ptr(), values.data_ptr(), scales.data_ptr()
    library.quantize_rows(*pointers, *rows.shape, rows.itemsize == 2, levels, zero, torch.get_num_threads())
    return values, scales


def multiplies(weight: PackedWeight) -> bool:
    """Whether this device has the integer product. If not, the weight is dequantized for each product."""
    outputs, inputs = weight.values.shape
    return not (outputs % _SIDE_STEP or inputs % _SIDE_STEP) and _has_product(
        weight.values.device, inputs, outputs
    )


def multiply(input: Tensor, weight: PackedWeight) -> Tensor:
    output = input.new_empty(*input.shape[:-1], len(weight.values))
    # The sums take several times the output's memory, so they are made a block of rows at a time.
    count = max(_ROW_STEP, _SUMS_AT_ONCE // len(weight.values))
    for rows, room in zip(
        *(it.reshape(-1, it.shape[-1]).split(count) for it in (input, output)), strict=True
    ):
        values, scales = quantized_rows(rows)
        sums = _product(values.view(torch.int8), weight.values.view(torch.int8))
        torch.mul(sums * scales, weight.parts["scales"].T, out=room)
    return output


def _rounded(rows: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    # A row with a NaN has a NaN for its scale, so its products stay NaN.
    scales = rows.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / levels
    return (rows / scales).round_().to(torch.int8).view(torch.uint8), scales


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    padded = rows if rows.is_cpu else F.pad(rows, (0, 0, 0, _ROW_STEP - len(rows) % _ROW_STEP))
    return torch._int_mm(padded, weight.T)[: len(rows)]


@functools.cache
def _has_product(device: torch.device, inputs: int, outputs: int) -> bool:
    if device.type != "cuda":
        # On other CPUs torch multiplies in a plain loop.
        return device.type == "cpu" and torch.cpu._is_vnni_supported()

    def results() -> tuple[Tensor, Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        rows, weight = (
            torch.randint(-LEVELS, LEVELS, (it, inputs), generator=generator, dtype=torch.int8, device=device)
            for it in (3, outputs)
        )
        return _product(rows, weight)[:, -_ROW_STEP:].float(), rows.float() @ weight[-_ROW_STEP:].float().T

    return trial.agrees("the 8-bit product", results)
