"""Tensors that wait in host memory, and copies that run beside a GPU's work."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagerun.parallel.sharding import local

# `pin_memory` rounds each size up to a power of two, and reuses a freed block only for that size. So from
# this size a lasting tensor is pinned in place, and what comes and goes is cut into equal pages.
_LEAST_PINNED_BYTES, _PAGE_BYTES = 2**20, 2**22


def room_on_host(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty host tensor like this one. For a GPU it is pinned if possible, so that no copy blocks."""
    if type(tensor) is Tensor and tensor.nbytes < _LEAST_PINNED_BYTES:
        return torch.empty_like(tensor, device="cpu", pin_memory=device.type == "cuda")
    copy = torch.empty_like(tensor, device="cpu")
    room = local(copy)
    if device.type == "cuda" and room.nbytes >= _LEAST_PINNED_BYTES:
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


class _Direction:
    """Copies on a side stream. Each waits for the work that was queued on the device before it."""

    def __init__(self, device: torch.device) -> None:
        self._runtime = torch.get_device_module(device)
        self.stream, self._latest = self._runtime.Stream(), self._runtime.Event()

    def copy(
        self,
        tensors: Sequence[Tensor],
        into: Sequence[Tensor],
        on_device: Sequence[Tensor],
        after: Any = None,
    ) -> Any:
        """Returns the event of its end. `after` is another event to wait for."""
        earlier, self._latest = self._latest, self._runtime.Event()
        self.stream.wait_stream(self._runtime.current_stream())
        with self._runtime.stream(self.stream):
            if after:
                after.wait()
            for room, tensor in zip(into, tensors, strict=True):
                room.copy_(tensor, non_blocking=True)
            self._latest.record()
        for tensor in on_device:
            # Else the allocator could hand its memory out again during the copy.
            tensor.record_stream(self.stream)
        # That memory stays taken until then, so a host that ran far ahead would fill the device.
        earlier.synchronize()
        return self._latest


class Copier:
    """Each direction has a stream, since the link to a GPU carries both at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inward, self._outward = _Direction(device), _Direction(device)

    def fetch(self, tensors: Sequence[Tensor], like: Any = torch.preserve_format) -> Arriving:
        """It sees what was stored only after `finish`."""
        copies = [torch.empty_like(it, device=self._device, memory_format=like) for it in tensors]
        return Arriving(copies, self._inward.copy(tensors, copies, copies))

    def store(self, tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
        self._outward.copy(tensors, into, tensors)

    def finish(self) -> None:
        """After this the host may read what was stored."""
        self._outward.stream.synchronize()

    def stash(self, buffers: Sequence[Tensor]) -> Callable[[], Arriving]:
        """Copies flat tensors to the host. Returns a function that fetches them, and holds that memory."""
        pages, likes = _pages(buffers), [(len(it), it.dtype) for it in buffers]
        on_host = [torch.empty_like(it, device="cpu", pin_memory=it.is_cuda) for it in pages]
        stored = self._outward.copy(pages, on_host, buffers)

        def fetch() -> Arriving:
            copies = [torch.empty(size, dtype=dtype, device=self._device) for size, dtype in likes]
            return Arriving(copies, self._inward.copy(on_host, _pages(copies), copies, after=stored))

        return fetch


def _pages(buffers: Sequence[Tensor]) -> list[Tensor]:
    return [page for buffer in buffers for page in buffer.split(_PAGE_BYTES // buffer.itemsize)]
