"""Reads a layer's weights in their quantized form, one stored matrix at a time."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import Transpose
from transformers.pytorch_utils import Conv1D

from stagerun.models.experts import stacked as experts
from stagerun.models.quantization import bnb, holding
from stagerun.models.quantization.packed import Encoding, PackedWeight
from stagerun.models.quantization.stored import StoredWeight, Tensors, UnlikeParts, joined, stacked
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.names import Origin


def as_stored(origin: Origin, tensors: Tensors, shape: torch.Size) -> PackedWeight | None:
    """None if it is stored plain, or is fused in a way that only plain weights can be."""
    if not all(isinstance(tensors[key], StoredWeight) for key in origin.all_keys):
        return None
    return _assembled(origin, shape, lambda key, _: tensors[key].packed())


def as_nf4(
    origin: Origin, tensors: Tensors, module: nn.Module, shape: torch.Size, device: torch.device
) -> PackedWeight | None:
    def read(key: str, transposes: bool) -> PackedWeight:
        stored, flips = tensors[key], _is_input_by_output(module) != transposes
        if len(shape) == 3 and isinstance(stored, StoredTensor) and len(stored.shape) == 3:
            matrices = (matrix for some in stored.slices() for matrix in some)
            return stacked((nf4_of(matrix, flips, device) for matrix in matrices), stored.shape[0])
        return nf4_of(stored[...], flips, device)

    return _assembled(origin, shape, read)


def in_16_bits(origin: Origin, tensors: Tensors) -> PackedWeight | None:
    """Keeps a 16-bit weight as stored, which in an fp32 job halves its memory and loses nothing."""
    stored = tensors[origin.all_keys[0]]
    if origin.converter or isinstance(stored, StoredWeight) or not stored.is_16_bit:
        return None
    values = stored[...]
    return PackedWeight(Encoding("plain", values.shape[-1], values.shape[-1]), {"values": values})


def nf4_of(weight: torch.Tensor, input_by_output: bool, device: torch.device) -> PackedWeight:
    """Quantizes to NF4, with blocks that run along the inputs."""
    return bnb.to_nf4(weight.mT if input_by_output else weight, device).transposed(input_by_output)


@torch.no_grad()
def round_to_nf4(module: nn.Module, leaf: str, device: torch.device) -> None:
    """Gives a plain weight the values that it has in NF4."""
    weight = getattr(module, leaf)
    for matrix in weight if weight.ndim == 3 else [weight]:
        matrix.copy_(nf4_of(matrix, _is_input_by_output(module), device).unpack_in_blocks(matrix.dtype))


def nf4_leaves(module: nn.Module) -> list[str]:
    """The module's own weights that `model.quantize` applies to."""
    if holding.is_linear(module):
        return ["weight"]
    return experts.weights_of(module)


def quantize_the_rest(prefix: str, layer: nn.Module, dtype: torch.dtype, kept_plain: Container[str]) -> None:
    """Quantizes the weights that were initialised at random, or could only be loaded plain."""
    for name, module in list(layer.named_modules(prefix=prefix.rstrip("."))):
        for leaf in nf4_leaves(module):
            if leaf not in getattr(module, "held", ()) and f"{name}.{leaf}" not in kept_plain:
                weight = getattr(module, leaf)
                hold(module, leaf, nf4_of(weight, _is_input_by_output(module), weight.device), dtype)


def hold(module: nn.Module, leaf: str, weight: PackedWeight, dtype: torch.dtype) -> None:
    if experts.weights_of(module):
        experts.take_over(module)
    holding.hold(module, leaf, weight, dtype)


def _is_input_by_output(module: nn.Module) -> bool:
    return isinstance(module, Conv1D) or experts.is_input_by_output(module)


def _assembled(
    origin: Origin, shape: torch.Size, read: Callable[[str, bool], PackedWeight]
) -> PackedWeight | None:
    """Does to packed rows what the origin's converter does to plain ones.

    `read` gets a key, and whether its matrix is the transpose of the model's.
    """
    operations = list(origin.converter.operations) if origin.converter else []
    if len(operations) == 1 and isinstance(operations[0], Transpose):
        return _transposed(operations[0], origin.all_keys[0], shape, read)
    if not (by_matrix := origin.keys_by_matrix(shape)):
        return None
    matrices = (joined([read(key, False) for key in keys]) for keys in by_matrix)
    try:
        weight = stacked(matrices, shape[0]) if origin.is_stack else next(matrices)
    except UnlikeParts:
        return None
    # The plain loader then reports the shape that does not fit.
    return weight if weight.shape == shape else None


def _transposed(
    operation: Any, key: str, shape: torch.Size, read: Callable[[str, bool], PackedWeight]
) -> PackedWeight | None:
    if {operation.dim0 % len(shape), operation.dim1 % len(shape)} != {len(shape) - 2, len(shape) - 1}:
        return None
    weight = read(key, True)
    if operation.check_dims and weight.shape == shape:
        return read(key, False)
    return weight.transposed() if weight.transposed().shape == shape else None
