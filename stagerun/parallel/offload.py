"""Keeps the layers' frozen weights, or what they save for the backward pass, in host memory.

While one layer runs, what the next one needs is on its way.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stagerun.parallel.host_memory import Arriving, Copier, moved_to_host
from stagerun.parallel.sharding import local

T = TypeVar("T")
# A smaller tensor is not worth a copy, and nor is a buffer of which the layer saves less than this share.
_LEAST_BYTES, _LEAST_SHARE = 2**16, 1 / 4


class _Weights:
    """Two layers' frozen weights are on the device at a time."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self.on_host: dict[int, dict[nn.Parameter, Tensor]] = {}
        self._fetched: dict[int, Arriving] = {}
        self._in_use: tuple[int, int] | None = None

    def take(self, index: int, layer: nn.Module) -> None:
        frozen = [it for it in layer.parameters() if not it.requires_grad and it.ndim > 1]
        self.on_host[index] = {parameter: moved_to_host(parameter.data) for parameter in frozen}
        self._drop(index)

    def use(self, index: int, coming: int) -> None:
        if index not in self.on_host or self._in_use == (index, coming):
            return
        self._in_use = index, coming
        for other in self._fetched.keys() - {index, coming}:
            self._drop(other)
        for wanted in (index, coming):
            if wanted in self.on_host and wanted not in self._fetched:
                self._fetched[wanted] = self._copier.fetch(list(self.on_host[wanted].values()))
        for parameter, copy in zip(self.on_host[index], self._fetched[index].get(), strict=True):
            parameter.data = copy

    def _drop(self, index: int) -> None:
        self._fetched.pop(index, None)
        for parameter, values in self.on_host[index].items():
            parameter.data = values


class _Activations:
    """Host copies of what one call of a layer has saved. They are freed when autograd drops them."""

    def __init__(self, copier: Copier, buffers: list[Tensor], earlier: "_Activations | None") -> None:
        self._start_fetch = copier.stash(buffers)
        self._earlier = earlier and weakref.ref(earlier)
        self._fetched: Arriving | None = None

    def buffer(self, number: int) -> Tensor:
        buffer = self._fetch().get()[number]
        if earlier := self._earlier and self._earlier():
            earlier._fetch()
        return buffer

    def _fetch(self) -> Arriving:
        self._fetched = self._fetched or self._start_fetch()
        return self._fetched


@dataclass
class _Saved:
    """What autograd holds in the place of a tensor."""

    tensor: Tensor | None
    get: Callable[[], Tensor] | None = None

    def point_at(self, buffer: Callable[[], Tensor]) -> None:
        assert self.tensor is not None
        place = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        self.tensor, self.get = None, lambda: buffer().as_strided(*place)


class LayerOffload:
    def __init__(self, device: torch.device, kinds: frozenset[str]) -> None:
        self._kinds, self._copier = kinds, Copier(device)
        self._weights = _Weights(self._copier)
        self._latest: tuple[int, Callable[[], _Activations | None]] = (-2, lambda: None)

    def take(self, index: int, layer: nn.Module) -> None:
        """Call it for each layer, once that is loaded."""
        if "weights" in self._kinds:
            self._weights.take(index, layer)

    def around(self, index: int, layer: nn.Module, run: Callable[[], T]) -> T:
        self._weights.use(index, index + 1)
        if not torch.is_grad_enabled():
            return run()
        saved: list[_Saved] = []
        resident: set[int] = set()

        def pack(tensor: Tensor) -> _Saved:
            if not saved:
                # Look now, since FSDP has the weights gathered only while the layer runs.
                resident.update(_addresses_in(layer))
            saved.append(_Saved(tensor.detach()))
            return saved[-1]

        def unpack(entry: _Saved) -> Any:
            self._weights.use(index, index - 1)
            return entry.get() if entry.get else entry.tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            outputs = run()
        self._offload_saved(index, saved, resident)
        # Autograd keeps `pack`, and would keep these with it.
        saved.clear()
        for output in tree_leaves(outputs) if index in self._weights.on_host else ():
            if isinstance(output, Tensor) and output.requires_grad:
                # A quantized layer saves nothing, and reads its weight again.
                output.register_hook(lambda _: self._weights.use(index, index - 1))
        return outputs

    def _offload_saved(self, index: int, saved: list[_Saved], resident: set[int]) -> None:
        weights = {(_address(it), it.dtype): it for it in self._weights.on_host.get(index, ())}
        by_buffer = defaultdict(list)
        for entry in saved:
            tensor = entry.tensor
            if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_cpu:
                by_buffer[_address(tensor), tensor.dtype].append(entry)
        moving = []
        for key, entries in by_buffer.items():
            if key in weights:
                for entry in entries:
                    entry.point_at(weights[key].detach)
            elif "activations" in self._kinds and key[0] not in resident and _is_worth_moving(entries):
                moving.append(entries)
        if not moving:
            return
        earlier = self._latest[1]() if self._latest[0] == index - 1 else None
        activations = _Activations(self._copier, [_whole_buffer(own[0].tensor) for own in moving], earlier)
        self._latest = index, weakref.ref(activations)
        for number, entries in enumerate(moving):
            for entry in entries:
                entry.point_at(lambda number=number: activations.buffer(number))  # type: ignore[misc]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _addresses_in(layer: nn.Module) -> set[int]:
    sums = [getattr(module, "gradient_sum", None) for module in layer.modules()]
    return {_address(local(it)) for it in (*layer.parameters(), *layer.buffers(), *sums) if it is not None}


def _whole_buffer(tensor: Any) -> Tensor:
    """The tensor's whole storage. Moving that keeps its views' strides, which decide the kernels."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _is_worth_moving(entries: list[Any]) -> bool:
    size = entries[0].tensor.untyped_storage().nbytes()
    return size >= _LEAST_BYTES and sum(entry.tensor.nbytes for entry in entries) >= _LEAST_SHARE * size
