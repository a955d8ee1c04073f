"""Shows a quantized checkpoint as a plain one, whose quantized weights are `StoredWeight`s."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.models.quantization import awq, bnb, compressed_tensors, fp8, gptq, mxfp4
from stagerun.models.quantization.settings import ADVICE, MODELOPT_FILE, Quantization
from stagerun.models.quantization.stored import StoredWeight, Tensors

Format = Callable[[str, Tensors, Quantization], dict[str, StoredWeight]]
"""Removes the parts of each quantized weight from a model's tensors, and returns those weights."""

_FORMATS: dict[str, Format] = {
    "awq": awq.take_weights,
    "bitsandbytes": bnb.take_weights,
    "compressed-tensors": compressed_tensors.take_weights,
    "fbgemm_fp8": fp8.take_weights,
    "fp8": fp8.take_weights,
    "gptq": gptq.take_weights,
    "modelopt": fp8.take_weights,
    "mxfp4": mxfp4.take_weights,
    "mxfp8": fp8.take_weights,
}
_SIGNS = (".qweight", ".weight_packed", ".weight_scale", "_scale_inv", ".absmax", ".SCB", "_proj_blocks")
# Only the weights are quantized here. Activations, keys and values keep the job's precision.
OF_ACTIVATIONS = (
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "input_global_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_zero_point",
    ".v_zero_point",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
    ".prob_output_scale",
)


def as_plain(model: str, stored: Tensors, quantization: Quantization | None) -> Tensors:
    tensors = dict(stored)
    weights = _FORMATS[quantization.method](model, tensors, quantization) if quantization else {}
    # Without its scales, a quantized weight would load as numbers that mean nothing.
    if left := next((key for key in tensors if key.endswith(_SIGNS)), None):
        said = f"says {quantization.method}" if quantization else "has no quantization_config"
        raise JobError(f"{model} stores {left}, but its config.json {said}. {ADVICE}")
    if not quantization:
        return tensors
    if not weights:
        raise JobError(
            f"The config of {model} says {quantization.method}, but no weight is stored so. If the weights "
            f"are plain, remove its quantization_config, and any {MODELOPT_FILE}."
        )
    kept = {key: tensor for key, tensor in tensors.items() if not key.endswith(OF_ACTIVATIONS)}
    return {key: Unscaled(f"{key} of {model}", tensor) for key, tensor in kept.items()} | weights


@dataclass(frozen=True)
class Unscaled:
    """A tensor of a quantized checkpoint that has no scales, and so must be plain."""

    name: str
    stored: Any

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.stored[index]
        if tensor.itemsize == 1 and tensor.ndim > 1 and tensor.dtype != torch.bool:
            raise JobError(
                f"{self.name} is stored as {tensor.dtype}, but with no scales. Is the model whole?"
            )
        return tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored, name)
