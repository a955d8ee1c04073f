"""The `weight` attribute of a module that stores its weight quantized or repacked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ATTRIBUTES = ("device", "dtype", "is_meta", "ndim", "requires_grad", "shape")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    Tensor.__len__,
    Tensor.dim,
    Tensor.size,
}


class LazyWeight(Tensor):
    """Every operation unpacks it, except reading its metadata, as peft and some models do."""

    unpack: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, unpack: Callable[[], Tensor]
    ) -> "LazyWeight":
        lazy: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy.unpack = unpack
        return lazy

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            with torch.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.unpack(), (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(function, _, args, kwargs)
