"""Tensors that wait in host memory, and copies that run beside a GPU's work."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagerun.parallel.sharding import local

_LEAST_PINNED_BYTES = 2**20


def room_on_host(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty host tensor like this one. For a GPU it is pinned if possible, to speed up copies."""
    copy = torch.empty_like(tensor, device="cpu")
    room = local(copy)
    if device.type == "cuda" and room.nbytes >= _LEAST_PINNED_BYTES:
        # `pin_memory` would round each size up to a power of two.
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(room.data_ptr(), room.nbytes, 0)):
            # Pinning failed. Clear CUDA's error now, or the next kernel launch would raise it.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device).add_(1)
        else:
            weakref.finalize(
                room.untyped_storage(), runtime.cudaHostUnregister, room.data_ptr()
            ).atexit = False
    return copy


def moved_to_host(tensor: Tensor) -> Tensor:
    return room_on_host(tensor, tensor.device).copy_(tensor)


class Arriving:
    def __init__(self, tensors: list[Tensor], done: Any) -> None:
        self._tensors, self._done = tensors, done

    def get(self) -> list[Tensor]:
        """The tensors. The device's stream waits for their copies, and the host does not."""
        self._done.wait()
        return self._tensors


class Copier:
    """Copies on a side stream. Each copy waits for the work that was queued before it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.Stream()

    def fetch(self, tensors: Sequence[Tensor], like: Any = torch.preserve_format) -> Arriving:
        copies = [torch.empty_like(it, device=self._device, memory_format=like) for it in tensors]
        done = self._runtime.Event()
        with self._copying(copies):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
            done.record()
        return Arriving(copies, done)

    def store(self, tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
        with self._copying(tensors):
            for room, tensor in zip(into, tensors, strict=True):
                room.copy_(tensor, non_blocking=True)

    def finish(self) -> None:
        """After this the host may read what was stored."""
        self._stream.synchronize()

    @contextlib.contextmanager
    def _copying(self, on_device: Sequence[Tensor]) -> Iterator[None]:
        self._stream.wait_stream(self._runtime.current_stream())
        with self._runtime.stream(self._stream):
            yield
        for tensor in on_device:
            # Else the allocator could hand its memory out again during the copy.
            tensor.record_stream(self._stream)
