"""DoRA, on a layer that peft has given plain LoRA.

peft's DoRA builds the whole adapted weight in each pass, to get its row norms. Here the norms come from
products as thin as the adapter, so the frozen weight may be quantized or repacked.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MAGNITUDE = "lora_magnitude_vector"


def attach(layer: Any) -> None:
    """The magnitudes start as the frozen weight's row norms, so the layer's output is unchanged."""
    base = layer.base_layer
    lengths = torch.linalg.vector_norm(base.weight.detach().float(), dim=0 if isinstance(base, Conv1D) else 1)
    layer.register_buffer("frozen_squares", lengths.square(), persistent=False)
    setattr(layer, MAGNITUDE, nn.ModuleDict({"default": nn.ParameterDict({"weight": nn.Parameter(lengths)})}))
    layer.__class__ = _with_dora(layer.__class__)


def rescale(weight: Tensor, magnitudes: Tensor) -> None:
    """Applies the magnitudes to a weight (outputs by inputs) that LoRA has been merged into."""
    weight.mul_((magnitudes / torch.linalg.vector_norm(weight, dim=1))[:, None])


@functools.cache
def _with_dora(kind: type) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward})


def _forward(layer: Any, input: Tensor) -> Tensor:
    base, dropout, scaling = layer.base_layer, layer.lora_dropout["default"], layer.scaling["default"]
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    output = base(input)
    if layer.training and not isinstance(dropout, nn.Identity):
        input = dropout(input)
        frozen = _without_bias(base, base.forward(input))
    else:
        frozen = _without_bias(base, output)
    scale = getattr(layer, MAGNITUDE)["default"]["weight"] / _lengths(layer, down.weight, up.weight, scaling)
    update = (scale - 1).to(output.dtype) * frozen + (scale * scaling).to(output.dtype) * up(down(input))
    return output + update


@torch.no_grad()
def _lengths(layer: Any, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    """The row norms of W + s B A. As in the DoRA paper, no gradient flows through them."""
    a, b, base = a.contiguous(), scaling * b.float(), layer.base_layer
    through_frozen = _without_bias(base, base.forward(a)).T.float()
    squares = layer.frozen_squares + ((2 * through_frozen + b @ (a.float() @ a.float().T)) * b).sum(1)
    return squares.clamp(min=1e-24).sqrt()


def _without_bias(base: Any, output: Tensor) -> Tensor:
    return output if base.bias is None else output - base.bias
