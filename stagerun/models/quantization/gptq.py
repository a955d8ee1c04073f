"""GPTQ: 2, 4 or 8 bits, with a scale and a zero point for each group of inputs."""

import functools
from typing import Any

import torch

from stagerun.models.quantization.packed import UNSIGNED_CODES, Encoding, PackedWeight, small_integers
from stagerun.models.quantization.settings import Quantization
from stagerun.models.quantization.stored import StoredWeight, Tensors, scales_by_row, take

_ONE_IN_EACH = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def take_weights(model: str, tensors: Tensors, quantization: Quantization) -> dict[str, StoredWeight]:
    weights = {}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        parts = [take(tensors, f"{name}.{part}", model) for part in ("qweight", "qzeros", "scales")]
        read = functools.partial(_read, quantization, tensors.pop(f"{name}.g_idx", None), *parts)
        weights[f"{name}.weight"] = StoredWeight(f"{name} of {model}", read, True)
    return weights


def _read(quantization: Quantization, stored_groups: Any, *stored: Any) -> PackedWeight:
    words, zeros, scales = (part[...] for part in stored)
    settings, outputs = quantization.settings, words.shape[1]
    # From the shapes, since a config can give single layers other bits and groups.
    bits = 32 * zeros.shape[1] // outputs
    if bits not in UNSIGNED_CODES:
        raise ValueError(f"it has {bits} bits")
    groups = stored_groups[...] if stored_groups else None
    inputs = 32 * len(words) // bits if groups is None else len(groups)
    scales, group = scales_by_row(scales.T, (outputs, inputs), [quantization.schemes[0].block])
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        # The first version stores each zero point less one.
        zeros = zeros + _ONE_IN_EACH[bits]
    parts = {
        "values": words.T.contiguous().view(torch.uint8),
        "scales": scales,
        "zeros": small_integers(zeros, bits)[:, :outputs].T,
    }
    if groups is not None and (settings.get("desc_act") or (groups != torch.arange(inputs) // group).any()):
        parts["groups"] = groups.int()[None]
    return PackedWeight(Encoding(UNSIGNED_CODES[bits], inputs, group), parts)
