"""Fills a large tensor a slice at a time, so that the host never holds a second copy of it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.core_model_loading import Concatenate, MergeModulelist

from stagerun.models.quantization.stored import Tensors
from stagerun.models.weights import source
from stagerun.models.weights.names import Origin

aten = torch.ops.aten


def is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > source.VALUES_AT_ONCE


def read_in_slices(origin: Origin, tensors: Tensors, like: Tensor, device: torch.device) -> Tensor | None:
    """None unless it is stored whole and plain, or expert by expert, and in the shape of `like`."""
    if origin.converter:
        return _stacked(origin, tensors, like, device)
    stored = tensors[origin.all_keys[0]]
    if not isinstance(stored, source.StoredTensor) or stored.shape != like.shape:
        return None
    return stored.copied_to(torch.empty(like.shape, dtype=like.dtype, device=device))


def _stacked(origin: Origin, tensors: Tensors, like: Tensor, device: torch.device) -> Tensor | None:
    steps = [(type(it), getattr(it, "dim", None)) for it in origin.converter.operations]
    lists = [origin.keys[pattern] for pattern in origin.converter.source_patterns if pattern in origin.keys]
    if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
        return None
    if {len(keys) for keys in lists} != {len(like)}:
        return None
    stack = torch.empty(like.shape, dtype=like.dtype, device=device)
    for room, keys in zip(stack, zip(*lists, strict=True), strict=True):
        parts = [tensors[key][...] for key in keys]
        if any(part.shape[1:] != room.shape[1:] for part in parts) or sum(map(len, parts)) != len(room):
            return None
        room.copy_(torch.cat(parts))
    return stack


class NotANormalDraw(Exception):
    pass


class DrawingAsInFp32(TorchDispatchMode):
    """A bf16 tensor gets the numbers that an fp32 one would, rounded. It knows only normal draws."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        target, kind = args[0] if args else None, operator.overloadpacket
        changes_one = kind.__name__.endswith("_") and getattr(target, "dtype", None) == torch.bfloat16
        if not changes_one or kind in (aten.zero_, aten.fill_):
            return operator(*args, **kwargs or {})
        assert isinstance(target, Tensor)
        # torch draws 16 numbers at a time, so slices of whole sixteens get the same as the whole tensor.
        if kind is not aten.normal_ or target.numel() % 16 or not target.is_contiguous():
            raise NotANormalDraw
        for part in target.detach().view(-1).split(source.VALUES_AT_ONCE):
            part.copy_(operator(torch.empty(len(part)), *args[1:], **kwargs or {}))
        return target
