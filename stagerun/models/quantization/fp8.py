"""FP8, with a scale for each block, each output or the whole weight, and the FP4 that is stored beside it.

That is DeepSeek-V4's MXFP4, or ModelOpt's NVFP4, whose FP8 scales have a second scale for the whole weight.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagerun.models.quantization.packed import Code, Encoding, PackedWeight
from stagerun.models.quantization.settings import Quantization
from stagerun.models.quantization.stored import StoredWeight, Tensors, scales_by_row

# The ending of a scale's key, and that of its weight's. All of these scales multiply.
_ENDINGS = (("_scale_inv", ""), ("_scale", ""), (".scale", ".weight"), (".qscale_weight", ".weight"))
CODES: dict[torch.dtype, Code] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_TWO_IN_A_BYTE = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def take_weights(model: str, tensors: Tensors, quantization: Quantization) -> dict[str, StoredWeight]:
    blocks = [scheme.block for scheme in quantization.schemes]
    weights = {}
    for key in list(tensors):
        for ending, of_weight in _ENDINGS:
            name = key.removesuffix(ending) + of_weight
            if key.endswith(ending) and name.endswith((".weight", "_proj")) and name in tensors:
                parts = tensors.pop(name), tensors.pop(key), tensors.pop(f"{name}_scale_2", None)
                read = functools.partial(_read, blocks, *parts)
                weights[name] = StoredWeight(f"{name} of {model}", read)
    return weights


def scaled(code: Code, values: Tensor, scales: Tensor, blocks: Sequence[tuple[int, int]]) -> PackedWeight:
    """Packs values that have scales and no zero point."""
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    values = values.view(torch.uint8)
    # Experts that are stored input by output can have a scale for each column. Rows must have their own.
    if code != "e2m1" and values.shape[-1] > 1 and scales.shape[-2:] == (1, values.shape[-1]):
        return scaled(code, values.mT, scales.mT, []).transposed()
    columns = values.shape[-1] * (2 if code == "e2m1" else 1)
    scales, group = scales_by_row(scales, (*values.shape[:-1], columns), blocks)
    return PackedWeight(Encoding(code, columns, group), {"values": values, "scales": scales})


def _read(
    blocks: Sequence[tuple[int, int]], stored_values: Any, stored_scales: Any, second_scale: Any
) -> PackedWeight:
    values, scales = stored_values[...], stored_scales[...]
    if values.dtype not in (*CODES, *_TWO_IN_A_BYTE):
        raise ValueError(f"its values are {values.dtype}")
    is_nvfp4 = values.dtype in _TWO_IN_A_BYTE and scales.dtype == torch.float8_e4m3fn
    if is_nvfp4 and second_scale is None:
        raise ValueError("it is NVFP4, and lacks its weight_scale_2")
    if second_scale is not None and not is_nvfp4:
        raise ValueError("it has a weight_scale_2, and is not NVFP4")
    if values.ndim == 2 and scales.ndim == 4:
        # ModelOpt keeps an axis of length 1 for each side of a block.
        scales = scales.squeeze((1, 3))
    weight = scaled(CODES.get(values.dtype, "e2m1"), values, scales, blocks)
    if is_nvfp4:
        *stack, rows, _ = values.shape
        divisors = 1 / second_scale[...].float().reshape(*stack, 1, 1)
        weight.parts["scale_divisors"] = divisors.expand(*stack, rows, 1)
    return weight
