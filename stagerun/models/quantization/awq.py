"""AWQ's GEMM format: 4 bits, with a scale and a zero point for each group of inputs."""

import functools
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.models.quantization.packed import Encoding, PackedWeight
from stagerun.models.quantization.settings import ADVICE, Quantization
from stagerun.models.quantization.stored import StoredWeight, Tensors, take

# An int32 holds eight outputs. These are the bits at which each one starts.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_PARTS = (".qweight", ".qzeros", ".scales")
# For some architectures AWQ divides an activation's output, which goes into one of these.
_AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out")


def take_weights(model: str, tensors: Tensors, quantization: Quantization) -> dict[str, StoredWeight]:
    if any(key.endswith(".g_idx") for key in tensors):
        raise JobError(f"The config.json of {model} says awq, but its weights are GPTQ's. {ADVICE}")
    modules = [key.removesuffix(_PARTS[0]) for key in tensors if key.endswith(_PARTS[0])]
    parts = {name: [take(tensors, name + part, model) for part in _PARTS] for name in modules}
    for key in [key for key in tensors if key.endswith(".scales")]:
        takers = [name for leaf in _AFTER_ACTIVATION if (name := f"{key.rsplit('.', 2)[0]}.{leaf}") in parts]
        if not takers:
            raise JobError(f"{model} stores {key}, and no quantized layer is known to follow it. {ADVICE}")
        parts[takers[0]].append(tensors.pop(key))
    group = quantization.schemes[0].block[1]
    return {
        f"{name}.weight": StoredWeight(f"{name} of {model}", functools.partial(_read, group, *own), True)
        for name, own in parts.items()
    }


def _read(group: int, *stored: Any) -> PackedWeight:
    words, zeros, scales, *divisors = (part[...] for part in stored)
    values = _by_output(words)
    parts = {"values": values[:, ::2] | values[:, 1::2] << 4, "zeros": _by_output(zeros), "scales": scales.T}
    if divisors:
        parts["divisors"] = divisors[0].float()[None]
    return PackedWeight(Encoding("uint4", len(words), group if group > 0 else len(words)), parts)


def _by_output(words: Tensor) -> Tensor:
    nibbles = [((words >> shift) & 15).to(torch.uint8) for shift in _SHIFTS]
    return torch.stack(nibbles, -1).flatten(1).T
