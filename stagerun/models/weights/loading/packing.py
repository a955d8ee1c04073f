"""Reads a layer's weights in their quantized form, one stored matrix at a time."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.core_model_loading import Transpose
from transformers.pytorch_utils import Conv1D

from stagerun.models.experts import stacked as experts
from stagerun.models.quantization import bnb, holding, int8
from stagerun.models.quantization.packed import Encoding, PackedWeight
from stagerun.models.quantization.stored import StoredWeight, Tensors, UnlikeParts, joined, stacked
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.names import Origin


class Quantizer(NamedTuple):
    """What model.quantize does."""

    method: str
    device: torch.device

    def __call__(self, weight: torch.Tensor, module: nn.Module, transposes: bool = False) -> PackedWeight:
        """Its blocks run along the inputs. With `transposes`, `weight` is the module's transposed."""
        flips = _is_input_by_output(module) != transposes
        rows = weight.mT if flips else weight
        if self.method == "int8":
            return int8.to_int8(rows, self.device, holding.is_linear(module)).transposed(flips)
        return bnb.to_nf4(rows, self.device).transposed(flips)


def as_stored(origin: Origin, tensors: Tensors, shape: torch.Size) -> PackedWeight | None:
    """None if it is stored plain, or is fused in a way that only plain weights can be."""
    if not all(isinstance(tensors[key], StoredWeight) for key in origin.all_keys):
        return None
    return _assembled(origin, shape, lambda key, _: tensors[key].packed())


def as_quantized(
    origin: Origin, tensors: Tensors, module: nn.Module, shape: torch.Size, quantizer: Quantizer
) -> PackedWeight | None:
    def read(key: str, transposes: bool) -> PackedWeight:
        stored = tensors[key]
        if len(shape) == 3 and isinstance(stored, StoredTensor) and len(stored.shape) == 3:
            matrices = (matrix for some in stored.slices() for matrix in some)
            return stacked((quantizer(matrix, module, transposes) for matrix in matrices), stored.shape[0])
        return quantizer(stored[...], module, transposes)

    return _assembled(origin, shape, read)


def in_16_bits(origin: Origin, tensors: Tensors) -> PackedWeight | None:
    """Keeps a 16-bit weight as stored, which in an fp32 job halves its memory and loses nothing."""
    stored = tensors[origin.all_keys[0]]
    if origin.converter or isinstance(stored, StoredWeight) or not stored.is_16_bit:
        return None
    values = stored[...]
    return PackedWeight(Encoding("plain", values.shape[-1], values.shape[-1]), {"values": values})


@torch.no_grad()
def round_as_quantized(module: nn.Module, leaf: str, quantizer: Quantizer) -> None:
    """Gives a plain weight the values that it has when quantized."""
    weight = getattr(module, leaf)
    for matrix in weight if weight.ndim == 3 else [weight]:
        matrix.copy_(quantizer(matrix, module).unpack_in_blocks(matrix.dtype))


def quantized_leaves(module: nn.Module) -> list[str]:
    """The module's own weights that `model.quantize` applies to."""
    if holding.is_linear(module):
        return ["weight"]
    return experts.weights_of(module)


def quantize_the_rest(
    prefix: str, layer: nn.Module, dtype: torch.dtype, kept_plain: Container[str], quantizer: Quantizer
) -> None:
    """Quantizes the weights that were initialised at random, or could only be loaded plain."""
    for name, module in list(layer.named_modules(prefix=prefix.rstrip("."))):
        for leaf in quantized_leaves(module):
            if leaf not in getattr(module, "held", ()) and f"{name}.{leaf}" not in kept_plain:
                hold(module, leaf, quantizer(getattr(module, leaf), module), dtype)


def quantize_head(head: Any, dtype: torch.dtype, quantizer: Quantizer) -> None:
    """If it is tied, the embedding keeps the original."""
    if isinstance(head, holding.Holder) and head.packed("weight").encoding.code == "plain":
        weight = head.packed("weight").values
        holding.release(head, nn.Linear)
        head.weight = nn.Parameter(weight, requires_grad=False)
    if type(head) is nn.Linear:
        hold(head, "weight", quantizer(head.weight, head), dtype)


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
