"""compressed-tensors, which llm-compressor writes: packed integers, INT8, FP8, NVFP4 and MXFP4."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagerun.models.quantization import fp8
from stagerun.models.quantization.packed import UNSIGNED_CODES, Code, Encoding, PackedWeight, small_integers
from stagerun.models.quantization.settings import Quantization
from stagerun.models.quantization.stored import StoredWeight, Tensors, scales_by_row, take

_OPTIONAL = ("weight_zero_point", "weight_shape", "weight_g_idx", "weight_global_scale")


def take_weights(model: str, tensors: Tensors, quantization: Quantization) -> dict[str, StoredWeight]:
    blocks = [scheme.block for scheme in quantization.schemes]
    weights = {}
    for name in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        parts = {part: tensors.pop(key) for part in _OPTIONAL if (key := f"{name}.{part}") in tensors}
        parts["values"] = tensors.pop(f"{name}.weight_packed", None) or take(tensors, f"{name}.weight", model)
        parts["scales"] = tensors.pop(f"{name}.weight_scale")
        read = functools.partial(_read, blocks, parts, ".experts." in name)
        weights[f"{name}.weight"] = StoredWeight(f"{name} of {model}", read)
    return weights


def _read(blocks: Sequence[tuple[int, int]], stored: dict[str, Any], of_expert: bool) -> PackedWeight:
    tensors = {name: part[...] for name, part in stored.items()}
    values, scales = tensors["values"], tensors["scales"]
    if values.dtype == torch.int32:
        weight = _packed_integers(tensors, blocks)
    else:
        codes: dict[torch.dtype, Code] = {torch.int8: "int8", torch.uint8: "e2m1", **fp8.CODES}
        if values.dtype not in codes:
            raise ValueError(f"its values are {values.dtype}")
        weight = fp8.scaled(codes[values.dtype], values, scales, blocks)
        if values.dtype == torch.int8 and "weight_zero_point" in tensors:
            weight.parts["zeros"] = scales_by_row(tensors["weight_zero_point"], values.shape, blocks)[0]
    if "weight_global_scale" in tensors:
        weight.parts["scale_divisors"] = tensors["weight_global_scale"].float().expand(len(values), 1)
    # Unused groups are stored as -1.
    if "weight_g_idx" in tensors and tensors["weight_g_idx"].min() >= 0:
        weight.parts["groups"] = tensors["weight_g_idx"].int()[None]
    # transformers rounds each weight to the dtype of its scales, except those of FP8 experts.
    if of_expert and values.dtype in fp8.CODES:
        return weight
    rounding = scales.dtype if scales.itemsize > 1 else torch.bfloat16
    return PackedWeight(weight.encoding._replace(rounding=rounding), weight.parts)


def _packed_integers(tensors: dict[str, Tensor], blocks: Sequence[tuple[int, int]]) -> PackedWeight:
    words = tensors["values"]
    outputs, inputs = tensors["weight_shape"].tolist()
    fitting = [bits for bits in UNSIGNED_CODES if -(-inputs * bits // 32) == words.shape[1]]
    if not fitting:
        raise ValueError(f"{words.shape[1]} words are not {inputs} values of 2, 4 or 8 bits")
    bits = fitting[0]
    scales, group = scales_by_row(tensors["scales"], (outputs, inputs), blocks)
    parts = {"values": words.view(torch.uint8), "scales": scales}
    # Values and zero points are signed, and are packed with half their range added.
    middle = 2 ** (bits - 1)
    if (zeros := tensors.get("weight_zero_point")) is not None:
        if zeros.dtype == torch.int32:
            zeros = small_integers(zeros.T, bits)[:, :outputs].T
        else:
            zeros = (zeros.int() + middle).to(torch.uint8)
        parts["zeros"] = scales_by_row(zeros, (outputs, inputs), blocks)[0]
    return PackedWeight(Encoding(UNSIGNED_CODES[bits], inputs, group, middle), parts)
