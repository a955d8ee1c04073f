"""The hardware that a layout is chosen for: each rank's device, and the links between the ranks."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from stagerun.spec.job import Parallel
from stagerun.spec.lists import numbers

GB = 2**30
MBIT = 1e6 / 8
PCIE_RATE = 10e9


@dataclass(frozen=True)
class Device:
    name: str
    on_gpu: bool
    node: int = 0
    capacity: float | None = None
    """The bytes that the rank may use in all."""
    is_pooled: bool = False
    """Whether the capacity is an even share of a host's free memory, which a rank may exceed."""
    host_room: float | None = None
    """For a GPU: the rank's share of its host's free memory."""
    flops: float | None = None
    """Its sustained matmul rate."""
    peer_rate: float = PCIE_RATE
    """Bytes a second to another device of its node, if that link is not measured."""


class Link(NamedTuple):
    rate: float = math.inf
    """Bytes a second each way, while both ways are busy."""
    delay: float = 0.0
    """Seconds, one way."""

    def seconds(self, size: float) -> float:
        return size / self.rate + self.delay


@dataclass(frozen=True)
class Cluster:
    devices: Sequence[Device]
    """By rank."""
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)
    """The known links, keyed by the lower and the higher rank."""
    uses_nccl: bool = False

    def link(self, one: int, other: int) -> Link:
        """An unknown link is taken to be as slow as the slowest known one of its kind."""
        if known := self.links.get((min(one, other), max(one, other))):
            return known
        nodes = frozenset((self.devices[one].node, self.devices[other].node))
        if nodes in self._slowest:
            return self._slowest[nodes]
        return min((link for own, link in self._slowest.items() if len(own) == len(nodes)), default=Link())

    def with_keys(self, keys: Parallel, listed: Sequence[int]) -> Self:
        """Applies what the user's keys state. `listed` has the ranks in the order of the keys' lists."""
        devices = list(self.devices)
        for rank, gigabytes in zip(listed, itertools.cycle(numbers(keys.memory_gb))):
            devices[rank] = replace(devices[rank], capacity=gigabytes * GB, is_pooled=False)
        for rank, tflops in zip(listed, itertools.cycle(numbers(keys.tflops))):
            devices[rank] = replace(devices[rank], flops=tflops * 1e12)
        links, rates = dict(self.links), numbers(keys.link_mbit)
        between_nodes = len(rates) == 1 and len({device.node for device in devices}) > 1
        for pair, rate in zip(itertools.pairwise(listed), itertools.cycle(rates)):
            if not between_nodes or devices[pair[0]].node != devices[pair[1]].node:
                links[min(pair), max(pair)] = Link(rate * MBIT)
        return replace(self, devices=devices, links=links)

    def without(self, taken: float | Sequence[float]) -> Self:
        """Less the bytes of another model: each rank's, or a total that they divide by their memory."""
        if not (taken and all(capacities := [it.capacity or 0 for it in self.devices])):
            return self
        if not isinstance(taken, Sequence):
            taken = [taken * it / sum(capacities) for it in capacities]
        left = (max(1, has - gone) for has, gone in zip(capacities, taken, strict=True))
        return replace(
            self, devices=[replace(it, capacity=own) for it, own in zip(self.devices, left, strict=True)]
        )

    def weakest(self, ranks: Sequence[int]) -> Device:
        """The least memory and speed among these ranks. A stage must suit each of its replicas."""
        own = [self.devices[rank] for rank in ranks]
        smallest = min(own, key=lambda device: device.capacity or math.inf)
        return replace(
            smallest,
            on_gpu=all(device.on_gpu for device in own),
            host_room=min(filter(None, (device.host_room for device in own)), default=None),
            flops=min(filter(None, (device.flops for device in own)), default=None),
        )

    @cached_property
    def _slowest(self) -> dict[frozenset[int], Link]:
        """The slowest link within each node, and between each pair of nodes."""
        slowest: dict[frozenset[int], Link] = {}
        for pair, link in self.links.items():
            nodes = frozenset(self.devices[rank].node for rank in pair)
            slowest[nodes] = min(link, slowest.get(nodes, link))
        return slowest
