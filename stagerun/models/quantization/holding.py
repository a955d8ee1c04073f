"""Puts a packed weight in the place of a module's parameter.

Its parts become parameters of bytes, which FSDP shards and never casts. The module keeps its class's name
and attributes, and reading the weight gives the plain one.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from stagerun.models.kernels.lazy_weight import LazyWeight
from stagerun.models.quantization import matmul, on_gpu
from stagerun.models.quantization.packed import Encoding, PackedWeight, small_integers

_KERNEL_GROUPS, _KERNEL_ROWS = (32, 64, 128, 256), 16


class _Held(NamedTuple):
    encoding: Encoding
    part_dtypes: dict[str, torch.dtype]
    dtype: torch.dtype
    """The dtype of the parameter that it replaced."""


class Holder(nn.Module):
    """A mixin for a module that holds packed weights."""

    held: dict[str, _Held]

    def packed(self, leaf: str) -> PackedWeight:
        held = self.held[leaf]
        parts = {
            name: getattr(self, f"{leaf}_{name}").view(dtype) for name, dtype in held.part_dtypes.items()
        }
        return PackedWeight(held.encoding, parts)

    def plain(self, leaf: str) -> Tensor:
        weight, dtype = self.packed(leaf), self.held[leaf].dtype
        if torch.compiler.is_compiling():
            return weight.unpack(dtype)
        return LazyWeight(
            weight.shape, dtype, weight.values.device, lambda: on_gpu.unpack(self.packed(leaf), dtype)
        )


def is_linear(module: nn.Module) -> bool:
    """False for subclasses, such as some routers, which have their own forward."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def hold(module: Any, leaf: str, weight: PackedWeight, dtype: torch.dtype) -> None:
    delattr(module, leaf)
    for name, part in weight.parts.items():
        octets = part.contiguous().flatten().view(torch.uint8).view(*part.shape[:-1], -1)
        module.register_parameter(f"{leaf}_{name}", nn.Parameter(octets, requires_grad=False))
    part_dtypes = {name: part.dtype for name, part in weight.parts.items()}
    vars(module).setdefault("held", {})[leaf] = _Held(weight.encoding, part_dtypes, dtype)
    module.__class__ = _holding(module.__class__, leaf, is_linear(module))


def release(module: Any, kind: type[nn.Linear]) -> None:
    """Drops a linear layer's packed weight, and makes it a `kind`. It keeps its bias and its hooks."""
    for name in vars(module).pop("held")["weight"].part_dtypes:
        delattr(module, f"weight_{name}")
    module.__class__ = kind


def use_cpu_kernel(layer: nn.Module) -> None:
    """Switches 4-bit layers to torch's bf16 kernel, which is faster for up to about 100 tokens."""
    for name, module in list(layer.named_modules()):
        if isinstance(module, Holder) and type(module) is _holding(nn.Linear, "weight", True):
            weight = module.packed("weight")
            if _KernelLinear.takes(weight):
                layer.set_submodule(name, _KernelLinear(weight, module.bias))


@functools.cache
def _holding(kind: Any, leaf: str, multiplies: bool) -> type:
    def linear(module: Any, input: Tensor) -> Tensor:
        product = matmul.rotated_linear if module.held[leaf].encoding.rotated else matmul.linear
        output = product(input, lambda: module.packed(leaf).transposed(kind is Conv1D))
        return output if module.bias is None else output + module.bias

    def embedding(module: Any, input: Tensor) -> Tensor:
        return module.packed(leaf).matrices(input).unpack(module.held[leaf].dtype)

    def recomputed(module: Any, *args: Any, **kwargs: Any) -> Any:
        """Checkpointed, so that no unpacked weight is saved for the backward pass."""
        run = functools.partial(kind.forward, module, **kwargs)
        return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)

    members: dict[str, Any] = {leaf: property(lambda module: module.plain(leaf))}
    if issubclass(kind, Holder):
        return type(kind.__name__, (kind,), members)
    if not getattr(kind, "reads_packed_weights", False):
        members["forward"] = embedding if kind is nn.Embedding else linear if multiplies else recomputed
    return type(kind.__name__, (kind, Holder), members)


class _KernelLinear(nn.Linear):
    @staticmethod
    def takes(weight: PackedWeight) -> bool:
        encoding = weight.encoding
        return (
            encoding.code == "uint4"
            and weight.parts.keys() <= {"values", "scales", "zeros"}
            and encoding.group in _KERNEL_GROUPS
            and not (encoding.columns % encoding.group or len(weight.values) % _KERNEL_ROWS)
        )

    def __init__(self, weight: PackedWeight, bias: Any) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self._values = torch._convert_weight_to_int4pack_for_cpu(small_integers(weight.values, 4).int(), 1)
        scales = weight.parts["scales"].float()
        zeros = weight.parts["zeros"].float() if "zeros" in weight.parts else weight.encoding.zero
        # The kernel computes (value - 8) * scale + offset.
        self._groups = torch.stack([scales.T, ((8 - zeros) * scales).T], -1).bfloat16().contiguous()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._product(torch.eye(self.in_features, dtype=torch.bfloat16)).T

    def forward(self, input: Tensor) -> Tensor:
        output = self._product(input.reshape(-1, self.in_features).contiguous()).view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias

    def _product(self, rows: Tensor) -> Tensor:
        group = self.in_features // len(self._groups)
        return torch._weight_int4pack_mm_for_cpu(rows, self._values, group, self._groups)
