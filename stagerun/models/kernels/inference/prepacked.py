"""Frozen bf16 and int8 linear layers on an x86 CPU, with their weights laid out once for oneDNN."""

import functools
import platform
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.kernels.fast_linear import FastLinear
from stagerun.models.kernels.lazy_weight import LazyWeight
from stagerun.models.kernels.onednn_linear import limit_kernel_cache
from stagerun.models.quantization import hadamard, int8
from stagerun.models.quantization.holding import Holder, release

_LEAST_WEIGHTS = 2**12


def lay_out_bf16(model: nn.Module) -> None:
    if not (_has_onednn() and torch.cpu._is_avx512_bf16_supported()):
        return
    for name, module in model.named_modules():
        weight = module.weight if type(module) is FastLinear and "lora_" not in name else None
        if (
            isinstance(weight, nn.Parameter)
            and weight.dtype == torch.bfloat16
            and weight.numel() >= _LEAST_WEIGHTS
        ):
            del module.weight
            module.__class__ = Bf16Linear
            module.packed = torch.ops.mkldnn._reorder_linear_weight(weight.data.contiguous(), None)


def lay_out_int8(model: nn.Module) -> None:
    for module in model.modules() if _has_onednn() else ():
        is_held = isinstance(module, Holder) and isinstance(module, nn.Linear)
        if isinstance(module, Holder) and is_held and module.packed("weight").encoding.rotated:
            weight, dtype = module.packed("weight"), module.held["weight"].dtype
            release(module, Int8Linear)
            Int8Linear.hold(module, weight.values.view(torch.int8), weight.parts["scales"][:, 0], dtype)


class Prepacked(nn.Linear):
    packed: Tensor
    """An opaque tensor of oneDNN's, which torch cannot compile."""


class Bf16Linear(Prepacked):
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return LazyWeight(self.packed.shape, torch.bfloat16, self.packed.device, self.packed.to_dense)

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(input, self.packed, self.bias, "none", [], "")


class Int8Linear(Prepacked):
    def hold(self: Any, values: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        limit_kernel_cache()
        self.packed, self._dtype = torch.ops.onednn.qlinear_prepack(values, None), dtype
        self._scales, self._zeros = scales.contiguous(), torch.zeros(len(scales), dtype=torch.long)
        # oneDNN is quick only on unsigned inputs. This takes out what their zero point adds.
        zero = torch.full((1, values.shape[1]), _levels() + 1, dtype=torch.uint8)
        self._correction = -_product(zero, self.packed, self._scales, self._zeros, None, torch.float32)[0]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        def unpack() -> Tensor:
            return hadamard.rotated(self.packed.to_dense().T * self._scales[:, None]).to(self._dtype)

        return LazyWeight(
            torch.Size((self.out_features, self.in_features)), self._dtype, self.packed.device, unpack
        )

    def forward(self, input: Tensor) -> Tensor:
        shape = (*input.shape[:-1], self.out_features)
        if not input.numel():
            return input.new_empty(shape)
        rows, scales = int8.quantized_rows(input.reshape(-1, self.in_features), _levels(), _levels() + 1)
        output = _product(rows, self.packed, self._scales, self._zeros, self._correction, input.dtype)
        output = output.mul_(scales.to(input.dtype)).view(shape)
        return output if self.bias is None else output.add_(self.bias)


def _product(
    rows: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    product = torch.ops.onednn.qlinear_pointwise.default
    return product(rows, 1.0, 0, packed, scales, zeros, bias, 1.0, 0, dtype, "none", [], "")


@functools.cache
def _levels() -> int:
    """Without VNNI, oneDNN adds pairs of products in 16 bits. So that none overflows, inputs get 7."""
    rows, weight = torch.full((16, 64), 255, dtype=torch.uint8), torch.full((16, 64), 127, dtype=torch.int8)
    packed, ones = torch.ops.onednn.qlinear_prepack(weight, None), torch.ones(16)
    sums = _product(rows, packed, ones, torch.zeros(16, dtype=torch.long), None, torch.float32)
    return int8.LEVELS if (sums == 255 * 127 * 64).all() else int8.LEVELS // 2


def _has_onednn() -> bool:
    return platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
