"""Measures the hardware at start-up: each rank's free memory and matmul rate, and the links between ranks."""

import itertools
import os
import platform
import statistics
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from stagerun.common import cgroups
from stagerun.models.kernels import onednn_linear
from stagerun.parallel.mesh import Mesh, card_of
from stagerun.planner.cluster import GB, Cluster, Device, Link
from stagerun.planner.sizes import GPU_HOST_BASE

# Rates this close count as equal, so that like ranks get the same cut in every run.
_ALIKE = 1.15
_WINDOWS, _WINDOWS_IF_UNLIKE, _WINDOW_SECONDS = 5, 25, 0.08
# A message grows until it takes this long.
_LEAST_BYTES, _MOST_BYTES, _ENOUGH_SECONDS = 2**14, 2**24, 0.08
# Up to this many nodes, the link between each two is measured.
_MOST_NODES_PAIRED = 6
# The CUDA context is already allocated when free memory is read, but the planner counts it too.
_CUDA_CONTEXT = 0.4 * GB


class _Report(NamedTuple):
    name: str
    host: str
    node: tuple[str, str]
    place: tuple[str, int]
    """Its node's number in the job, and its own rank."""
    processor: Hashable
    """Equal for ranks that run on the same cores, or on the same GPU."""
    on_gpu: bool
    free_on_gpu: float | None
    free_on_host: float
    host_limit: float
    resident: float


class Survey:
    """Making one is a collective, and so is each measurement."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._reports = reports = mesh.gather(_own_report(mesh))
        self.listed = sorted(range(mesh.size), key=lambda rank: reports[rank].place)
        """The ranks, node by node. torchrun numbers the nodes in an order that can differ each time."""
        self.hosts = [report.host for report in reports]
        nodes = list(dict.fromkeys(report.node for report in reports))
        on_host, on_processor = Counter(self.hosts), Counter(report.processor for report in reports)
        # The ranks of a host read its memory at slightly different moments, and must come out alike.
        first = {report.host: report for report in reversed(reports)}
        devices = []
        for report in reports:
            host, sharers = first[report.host], on_host[report.host]
            share = min(host.host_limit / sharers, host.free_on_host / sharers + host.resident)
            device = Device(report.name, report.on_gpu, nodes.index(report.node))
            if report.on_gpu:
                free = (
                    report.free_on_gpu and report.free_on_gpu / on_processor[report.processor] + _CUDA_CONTEXT
                )
                devices.append(replace(device, capacity=free, host_room=max(1.0, share - GPU_HOST_BASE)))
            else:
                devices.append(replace(device, capacity=share, is_pooled=True))
        self.cluster = Cluster(devices, uses_nccl=mesh.comm_device.type != "cpu")

    def measure_speeds(self, dtype: torch.dtype) -> None:
        """Measures all ranks at the same time, since they will also work at the same time."""
        rates = self._rates(dtype, _WINDOWS)
        if len(set(rates)) > 1:
            # The cut will follow these, and a moment of other load on one rank would skew it for good.
            rates = self._rates(dtype, _WINDOWS_IF_UNLIKE)
        devices = [replace(it, flops=rate) for it, rate in zip(self.cluster.devices, rates, strict=True)]
        self.cluster = replace(self.cluster, devices=devices)

    def _rates(self, dtype: torch.dtype, windows: int) -> list[float]:
        self._mesh.barrier()
        rates = self._mesh.gather(_matmul_rate(self._mesh.device, dtype, windows))
        processors = [report.processor for report in self._reports]
        # Ranks that share cores take turns on them, so a difference between those is chance.
        pooled = [
            statistics.mean(rate for rate, other in zip(rates, processors, strict=True) if other == own)
            for own in processors
        ]
        return evened(pooled)

    def measure_links(self) -> None:
        mesh, own = self._mesh, {}
        # A group of its own, so that NCCL's buffers for these pairs go with it.
        group = dist.new_group(timeout=mesh.timeout)
        mesh.sum_in_place(torch.zeros(1, device=mesh.comm_device), group)
        for pairs in rounds_of_pairs([device.node for device in self.cluster.devices]):
            for pair in pairs:
                if mesh.rank in pair:
                    own[pair] = _measure_link(sum(pair) - mesh.rank, mesh.comm_device, group)
            mesh.barrier()
        dist.destroy_process_group(group)
        links = {pair: link for found in mesh.gather(own) for pair, link in found.items()}
        self.cluster = replace(self.cluster, links=links)


def evened(rates: Sequence[float]) -> list[float]:
    groups: list[list[float]] = []
    for rate in sorted(rates, reverse=True):
        if not groups or groups[-1][0] > _ALIKE * rate:
            groups.append([])
        groups[-1].append(rate)
    means = {rate: statistics.mean(group) for group in groups for rate in group}
    return [means[rate] for rate in rates]


def rounds_of_pairs(nodes: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Neighbouring ranks, and a rank of each node with one of each other. No rank is twice in a round."""
    firsts = [nodes.index(node) for node in dict.fromkeys(nodes)]
    pairs = list(itertools.pairwise(range(len(nodes))))
    if len(firsts) <= _MOST_NODES_PAIRED:
        joined = {(nodes[one], nodes[other]) for one, other in pairs}
        pairs += [
            it for it in itertools.combinations(firsts, 2) if (nodes[it[0]], nodes[it[1]]) not in joined
        ]
    rounds: list[list[tuple[int, int]]] = []
    for pair in pairs:
        free = next((it for it in rounds if not any(set(pair) & set(other) for other in it)), None)
        if free is None:
            rounds.append([pair])
        else:
            free.append(pair)
    return rounds


def _own_report(mesh: Mesh) -> _Report:
    device, host, threads = mesh.device, platform.node(), torch.get_num_threads()
    cores = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
    name, free = f"{device.type}, {threads} thread{'s' if threads > 1 else ''}", None
    if device.type == "cuda":
        name, free = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0]
    node = os.environ.get("GROUP_RANK", "0")
    return _Report(
        name,
        host,
        (host, node),
        (os.environ.get("STAGERUN_NODE", node).zfill(9), mesh.rank),
        card_of(device) or (host, cores, threads),
        device.type != "cpu",
        free,
        psutil.virtual_memory().available + psutil.swap_memory().free,
        cgroups.memory_limit(),
        psutil.Process().memory_info().rss,
    )


def _matmul_rate(device: torch.device, dtype: torch.dtype, windows: int) -> float:
    side = 4096 if device.type == "cuda" else 1024
    rows = side if device.type == "cuda" else 256
    # Varied values, because a GPU uses less power on ones, and so would seem faster.
    weight = torch.arange(side * side, device=device).float().sin().view(side, side).to(dtype)
    at_once, rates = 8 if device.type == "cuda" else 1, []
    # The first window only warms up.
    for _ in range(1 + windows):
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _WINDOW_SECONDS:
            for _ in range(at_once):
                onednn_linear.linear(weight[:rows], weight)
            _finish(device)
            count += at_once
        rates.append(2 * rows * side * side * count / seconds)
    return statistics.median(rates[1:])


def _measure_link(peer: int, device: torch.device, group: Any) -> Link:
    def exchange(sent: torch.Tensor) -> torch.Tensor:
        room = torch.empty_like(sent)
        ops = [dist.P2POp(dist.irecv, room, peer, group), dist.P2POp(dist.isend, sent, peer, group)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        _finish(sent.device)
        return room

    def timed(size: int) -> float:
        """The slower of the two ranks' times, so that they agree on when to stop."""
        sent, start = torch.zeros(size, dtype=torch.uint8, device=device), time.perf_counter()
        exchange(sent)
        own = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
        return max(own.item(), exchange(own).item())

    # The first also connects the two.
    overhead = min(timed(1) for _ in range(3))
    size = _LEAST_BYTES
    while timed(size) - overhead < _ENOUGH_SECONDS and size < _MOST_BYTES:
        size *= 4
    # Once more, since a link may let a first burst through, and TCP starts slowly.
    seconds = timed(size)
    # gloo's receiver must first say that it is ready, so even a byte takes a round trip.
    return Link(
        size / max(seconds - overhead, seconds / 2), overhead / 2 if device.type == "cpu" else overhead
    )


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
