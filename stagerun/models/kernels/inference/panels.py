"""Frozen fp32 linear layers on a CPU, with their weights laid out once for linear.c.

A BLAS rearranges its weight in every call, which for a few rows takes about as long as the product.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagerun.models.kernels import code_cache
from stagerun.models.kernels.fast_linear import FastLinear
from stagerun.models.kernels.inference import native
from stagerun.models.kernels.lazy_weight import LazyWeight

_LEAST_OUTPUTS = 16
# A weight is rearranged in parts of so many values, so that doing so takes little memory.
_VALUES_AT_ONCE = 2**20


def gains(generates: bool) -> bool:
    """Whether to use it. For scoring it is known to beat MKL only on AMD cores."""
    return (generates or "AuthenticAMD" in code_cache.cpu_description()) and native.library() is not None


def lay_out(model: nn.Module) -> None:
    """Repacks the weights. One whose values all fit bf16, as most published ones do, takes half the bytes."""
    for name, module in model.named_modules():
        if type(module) is not FastLinear or "lora_" in name:
            continue
        weight = module.weight
        if (
            isinstance(weight, nn.Parameter)
            and weight.dtype == torch.float32
            and len(weight) >= _LEAST_OUTPUTS
        ):
            del module.weight
            module.__class__ = PanelLinear  # type: ignore[assignment]
            module.panels = nn.Parameter(_panels(weight.data), requires_grad=False)


class PanelLinear(nn.Linear):
    panels: Tensor
    """Panels by inputs by a panel's outputs. With bf16 weights, each of its words holds two."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = torch.Size((self.out_features, self.in_features))
        return LazyWeight(shape, torch.float32, self.panels.device, self._plain_weight)

    def forward(self, input: Tensor) -> Tensor:
        product: Any = torch.ops.stagerun.panel_linear if torch.compiler.is_compiling() else _product
        output = product(input, self.panels, self.out_features)
        return output if self.bias is None else output + self.bias

    def _plain_weight(self) -> Tensor:
        panels = self.panels
        if panels.shape[2] < _width():
            panels = panels.view(torch.bfloat16).unflatten(2, (-1, 2)).mT.flatten(2).float()
        return panels.mT.flatten(0, 1)[: self.out_features]


def _width() -> int:
    library = native.library()
    assert library
    return library.panel_width()


def _panels(weight: Tensor) -> Tensor:
    width, inputs = _width(), weight.shape[1]
    at_once = max(1, _VALUES_AT_ONCE // (width * inputs))
    parts = weight.contiguous().split(at_once * width)
    # A number fits bf16 if the lower half of its bits is zero.
    narrow = not any(part.view(torch.int16)[:, ::2].count_nonzero() for part in parts)
    panels = weight.new_empty(-(-len(weight) // width), inputs, width // 2 if narrow else width)
    for part, place in zip(parts, panels.split(at_once), strict=True):
        whole = F.pad(part, (0, 0, 0, spare)) if (spare := -len(part) % width) else part
        own = (whole.view(torch.bfloat16)[:, 1::2] if narrow else whole).unflatten(0, (-1, width)).mT
        if narrow:
            place.view(torch.bfloat16).unflatten(2, (-1, 2)).copy_(own.unflatten(2, (2, -1)).mT)
        else:
            place.copy_(own)
    return panels


def _product(input: Tensor, panels: Tensor, outputs: int) -> Tensor:
    _, inputs, words = panels.shape
    if input.dtype != torch.float32 or input.shape[-1] != inputs:
        raise ValueError(f"A layer of {inputs} fp32 inputs got {input.dtype} in {list(input.shape)}.")
    library: Any = native.library()
    input, output = input.contiguous(), input.new_empty(*input.shape[:-1], outputs)
    if rows := input.numel() // inputs:
        narrow = words < library.panel_width()
        pointers = input.data_ptr(), panels.data_ptr(), output.data_ptr()
        library.linear(*pointers, rows, inputs, outputs, narrow, torch.get_num_threads())
    return output


torch.library.define("stagerun::panel_linear", "(Tensor input, Tensor panels, int outputs) -> Tensor")
torch.library.impl("stagerun::panel_linear", "cpu", _product)
torch.library.register_fake(
    "stagerun::panel_linear", lambda input, _, outputs: input.new_empty(*input.shape[:-1], outputs)
)
