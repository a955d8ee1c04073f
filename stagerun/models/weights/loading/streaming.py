"""Fills a large tensor a slice at a time, so that the host never holds a second copy of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stagerun.common.errors import JobError
from stagerun.models.experts.share import Share
from stagerun.models.quantization.stored import Tensors
from stagerun.models.weights import files
from stagerun.models.weights.names import Origin


def is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > files.VALUES_AT_ONCE


def read_in_slices(origin: Origin, tensors: Tensors, like: Tensor, device: torch.device) -> Tensor | None:
    """None unless the tensor is stored plain, whole or expert by expert, in the shape of `like`."""
    if origin.converter:
        return _stacked(origin, tensors, like, device)
    stored = tensors[origin.all_keys[0]]
    if not isinstance(stored, files.StoredTensor) or stored.shape != like.shape:
        return None
    return stored.copied_to(torch.empty(like.shape, dtype=like.dtype, device=device))


def _stacked(origin: Origin, tensors: Tensors, like: Tensor, device: torch.device) -> Tensor | None:
    if not (origin.is_stack and (by_matrix := origin.keys_by_matrix(like.shape))):
        return None
    stack = torch.empty(like.shape, dtype=like.dtype, device=device)
    for room, keys in zip(stack, by_matrix, strict=True):
        parts = [tensors[key][...] for key in keys]
        if any(part.shape[1:] != room.shape[1:] for part in parts) or sum(map(len, parts)) != len(room):
            return None
        room.copy_(torch.cat(parts))
    return stack


class NotNormalError(Exception):
    pass


class SamplingAsInFp32(TorchDispatchMode):
    """Gives a bf16 tensor the rounded random numbers that an fp32 one would get. Only for `normal_`."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        target, kind = args[0] if args else None, operator.overloadpacket
        changes_one = kind.__name__.endswith("_") and getattr(target, "dtype", None) == torch.bfloat16
        if not changes_one or kind in (torch.ops.aten.zero_, torch.ops.aten.fill_):
            return operator(*args, **kwargs or {})
        assert isinstance(target, Tensor)
        # torch samples 16 numbers at a time, so slices of whole sixteens get the same as the whole tensor.
        if kind is not torch.ops.aten.normal_ or target.numel() % 16 or not target.is_contiguous():
            raise NotNormalError
        for part in target.detach().view(-1).split(files.VALUES_AT_ONCE):
            part.copy_(operator(torch.empty(len(part)), *args[1:], **kwargs or {}))
        return target


class SamplingShares(TorchDispatchMode):
    """Gives a share of a stack of experts the random numbers that it would get in the whole stack."""

    def __init__(self, tensors: Iterable[Tensor], share: Share) -> None:
        super().__init__()
        self._addresses, self._share = {it.data_ptr() for it in tensors}, share

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if not (is_random and isinstance(target, Tensor) and target.data_ptr() in self._addresses):
            return operator(*args, **kwargs or {})
        if (
            operator.overloadpacket not in (torch.ops.aten.normal_, torch.ops.aten.uniform_)
            or target.numel() % 16
        ):
            raise JobError(
                "This model's experts cannot get their random weights a share at a time. Set parallel.ep=1."
            )
        for rank in range(self._share.size):
            for part in target.detach().view(-1).split(files.VALUES_AT_ONCE):
                operator(
                    part if rank == self._share.rank else torch.empty_like(part), *args[1:], **kwargs or {}
                )
        return target
