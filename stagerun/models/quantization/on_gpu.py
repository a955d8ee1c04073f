"""Triton's kernels for packed weights. Each is compared with plain torch once for each form of weight."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagerun.models.kernels import trial
from stagerun.models.quantization.packed import PackedWeight

_Comparison = Callable[[PackedWeight, torch.dtype], Any]
_passed: dict[Any, bool] = {}


def unpack(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """As `weight.unpack`, on any device. On a GPU it is one kernel, which writes nothing but the result."""
    return _kernels().unpack(weight, dtype) if unpacks(weight, dtype) else weight.unpack(dtype)


def multiply(input: Tensor, weight: PackedWeight, ends: Tensor | None) -> Tensor:
    return _kernels().multiply(input, weight, ends)


def multiplies(weight: PackedWeight, dtype: torch.dtype) -> bool:
    """It tries the unpacking too, which a later batch with more rows or a backward pass would need."""
    unpacks(weight, dtype)
    return _passes("product", _products, weight, dtype, weight.values.shape)


def unpacks(weight: PackedWeight, dtype: torch.dtype) -> bool:
    # The compiler and bitsandbytes each have one kernel of their own for it.
    is_fused = torch.compiler.is_compiling() or weight.bitsandbytes_unpacks
    if is_fused or not weight.values.is_cuda or weight.encoding.code == "plain" or weight.encoding.rotated:
        return False
    return _passes("unpacking", _unpackings, weight, dtype, weight.values.shape[-1:])


def _kernels() -> Any:
    """Only a CUDA or ROCm build of torch comes with Triton."""
    return importlib.import_module("stagerun.models.kernels.inference.triton_linear")


def _passes(name: str, compare: _Comparison, weight: PackedWeight, dtype: torch.dtype, shape: Any) -> bool:
    encoding = weight.encoding._replace(transposed=False)
    form = name, encoding, shape, dtype, *((key, part.dtype) for key, part in weight.parts.items())
    if form not in _passed:
        stored = PackedWeight(encoding, weight.parts)
        _passed[form] = trial.agrees(f"the {encoding.code} {name}", lambda: compare(stored, dtype))
    return _passed[form]


def _sample(weight: PackedWeight) -> PackedWeight:
    """The first block of the last matrix."""
    return next((weight.matrices(-1) if weight.values.ndim > 2 else weight).blocks_of_rows())


def _unpackings(weight: PackedWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _kernels().unpack(_sample(weight), dtype), _sample(weight).unpack(dtype)


def _products(weight: PackedWeight, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """A few rows, and enough for the other specialisation, all for the last matrix."""
    device, matrices, plain = (
        weight.values.device,
        weight.values.shape[:-2].numel(),
        _sample(weight).unpack(dtype),
    )
    generator, ours, wanted = torch.Generator().manual_seed(0), [], []
    for count in (3, _kernels().FEW_ROWS * matrices + 1):
        rows = (torch.randn(count, weight.encoding.columns, generator=generator)).to(device, dtype)
        ends = torch.tensor([0] * (matrices - 1) + [count], dtype=torch.int32, device=device)
        ours.append(multiply(rows, weight, ends if weight.values.ndim > 2 else None)[:, : len(plain)])
        wanted.append(rows @ plain.T)
    return ours, wanted
