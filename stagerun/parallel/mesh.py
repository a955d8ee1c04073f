"""The ranks of a job, arranged along the dimensions of `ParallelDims`."""

import copy
import datetime
import itertools
import os
import platform
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stagerun.common.environment import NEEDS_GPU
from stagerun.common.errors import NO_GPU_ADVICE, JobError
from stagerun.parallel import loopback, messages
from stagerun.parallel.dims import Dim, ParallelDims
from stagerun.parallel.exchange import AllToAll
from stagerun.spec.job import Job

T = TypeVar("T")
Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class World:
    """What a rank knows before it has read the job."""

    store: dist.Store
    rank: int
    size: int

    @classmethod
    def join(cls) -> "World":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            loopback.confine_collectives()
            return cls(dist.HashStore(), 0, 1)
        server = None
        meets_here = os.environ.get("MASTER_ADDR") in ("localhost", loopback.ADDRESS)
        if meets_here or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            loopback.confine_collectives()
        has_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if meets_here and os.environ.get("RANK") == "0" and not has_agent_store:
            server = loopback.serve_store(int(os.environ["MASTER_PORT"]))
        store, rank, size = next(dist.rendezvous("env://"))
        # From here on, `store` keeps the server alive.
        del server
        # torchrun keeps its store across restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(dist.PrefixStore(f"stagerun/{attempt}", store), rank, size)

    def own_connection(self) -> dist.Store:
        """A connection to the store for another thread, since the main one may be blocked on `store`."""
        return self.store.clone()  # type: ignore[attr-defined]


class Mesh:
    """Until `arrange` has made the process groups, only collectives over all ranks are possible."""

    def __init__(self, world: World, job: Job) -> None:
        self.rank, self.size, self._store = world.rank, world.size, world.store
        self._tellings = itertools.count()
        self.divide(job.parallel.stages(world.size), job.parallel.ep or 1, job.parallel.cp or 1)
        self._background_group: Any = None
        self._last_gather: Future[Any] | None = None
        self.device = _choose_device(job.device)
        world.store.set_timeout(datetime.timedelta(minutes=job.time.startup_minutes + 5))
        self.comm_device = self.device if _has_own_gpu(world, self.device) else torch.device("cpu")
        """The device that tensors are sent from: the CPU if ranks share a GPU, which NCCL refuses."""
        self._names: list[Any] = []
        backend = "cpu:gloo,cuda:nccl" if self.comm_device.type == "cuda" else "gloo"
        self.timeout = datetime.timedelta(minutes=max(job.time.startup_minutes, job.time.step_minutes) + 5)
        """Longer than the watchdog's, which can say where each rank hangs."""
        dist.init_process_group(
            backend, store=world.store, rank=world.rank, world_size=world.size, timeout=self.timeout
        )

    def divide(self, pipeline_size: int, ep: int = 1, cp: int = 1) -> None:
        """Sets the sizes of the dimensions. Call it only before `arrange`."""
        self.pipeline_size, self.replicas = pipeline_size, self.size // pipeline_size
        self.dims = ParallelDims(pipeline_size, self.replicas, ep, cp)
        self.stage, self.replica = divmod(self.rank, self.replicas)

    def with_own_layout(self, pipeline_size: int) -> "Mesh":
        """The same ranks, for a second model. Arranging it leaves this mesh as it is."""
        other = copy.copy(self)
        other.divide(pipeline_size)
        return other

    def arrange(self, order: Sequence[int] = ()) -> None:
        """`order` lists the replicas of the first stage, then those of the second, and so on."""
        self.order = list(order or range(self.size))
        self._views = self.dims.build(self.order, self.device.type, self._own_group)
        self.stage, self.replica = divmod(self.order.index(self.rank), self.replicas)
        self.pipeline_ranks = self["pp"].mesh.tolist()
        self.pipeline_group, self.replica_group = self.group("pp"), self.group("replica")
        self.ends_group = self._own_group(self._views["pp"].mesh[sorted({0, self.pipeline_size - 1})].T)
        self.connect(self.pipeline_group)

    def __getitem__(self, dim: Dim) -> DeviceMesh:
        return self._views[dim][dim]

    def group(self, dim: Dim) -> Any:
        return self._views[dim].get_group(dim)

    def exchange(self, dim: Literal["ep", "cp"]) -> AllToAll | None:
        """None if that dimension is not in use. It is a collective."""
        if dim not in self._views:
            return None
        exchange = AllToAll(self.group(dim), self.comm_device)
        # NCCL connects each pair of ranks only when they first exchange something.
        exchange(torch.zeros(exchange.size, device=self.device), *[[1] * exchange.size] * 2)
        return exchange

    @property
    def data_replicas(self) -> int:
        """How many packs the job runs side by side."""
        return self.replicas // self.dims.cp

    @property
    def data_replica(self) -> int:
        return self.replica // self.dims.cp

    @property
    def repeats_outputs(self) -> bool:
        """Whether another rank has the same packs' outputs, and is the one that reports them."""
        return bool(self.replica % self.dims.cp)

    @property
    def expert_replica(self) -> int:
        return self.replica // self.dims.ep

    @property
    def has_free_replicas(self) -> bool:
        """Whether no layer waits for another replica's tokens."""
        return self.dims.ep == self.dims.cp == 1

    def connect(self, group: Any) -> None:
        """NCCL connects a group at its first use, which waits for all its ranks and takes GPU memory.

        That must not be an exchange between two of them, or happen in a backward pass, when memory is full.
        """
        if self.comm_device.type != "cpu":
            self.sum_in_place(torch.zeros(1, device=self.comm_device), group)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum_in_place(self, tensor: Tensor, group: Any) -> None:
        if dist.get_world_size(group) > 1:
            travelling = tensor.to(self.comm_device)
            dist.all_reduce(travelling, group=group)
            if travelling is not tensor:
                tensor.copy_(travelling)

    def broadcast(self, tensor: Tensor, sender: int, group: Any) -> None:
        travelling = tensor.to(self.comm_device)
        dist.broadcast(travelling, sender, group)
        if travelling is not tensor:
            tensor.copy_(travelling)

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value, on every rank. `messages` says which values can travel."""
        own, sizes = self._padded(value, group)
        everyones = [torch.empty_like(own) for _ in sizes]
        dist.all_gather(everyones, own, group)
        return [messages.decode(it[:size].numpy()) for it, size in zip(everyones, sizes, strict=True)]

    def to_leader(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value on the leading rank, and none on the others."""
        own, sizes = self._padded(value, group)
        everyones = [torch.empty_like(own) for _ in sizes if self.leads]
        dist.gather(own, everyones or None, 0, group)
        return [messages.decode(it[:size].numpy()) for it, size in zip(everyones, sizes, strict=False)]

    def gather_later(self, value: T) -> Future[list[T]]:
        """Like `gather`, on a thread and a group of its own, so that no rank waits for the others."""
        if self._background_group is None:
            self._background_group = dist.new_group(backend="gloo", timeout=self.timeout)
        earlier, future = self._last_gather, Future[list[T]]()

        def gather() -> None:
            try:
                if earlier:
                    earlier.result()
                future.set_result(self.gather(value, self._background_group))
            except Exception as error:
                future.set_exception(error)

        # An executor's thread would hold up the exit of a rank that has failed.
        threading.Thread(target=gather, daemon=True).start()
        self._last_gather = future
        return future

    def gather_numbers(self, values: Sequence[float]) -> list[list[float]]:
        """Like `gather`, in a single collective. Every rank must give the same count of numbers."""
        if self.size == 1:
            return [list(map(float, values))]
        everyones = [torch.empty(len(values), dtype=torch.float64) for _ in range(self.size)]
        dist.all_gather(everyones, torch.tensor(values, dtype=torch.float64))
        return [numbers.tolist() for numbers in everyones]

    def sum_by_name(self, values: Mapping[Name, float]) -> dict[Name, float]:
        """Sums over all ranks, which may have different names. A name is sent only the first time."""
        names = self._names
        has_new = any(name not in names for name in values)
        numbers = [has_new, *(name in values for name in names), *(values.get(name, 0) for name in names)]
        any_new, *sums = map(sum, zip(*self.gather_numbers(numbers), strict=True))
        if any_new:
            self._names = list(dict.fromkeys(names + [it for own in self.gather(list(values)) for it in own]))
            return self.sum_by_name(values)
        found = zip(names, sums[: len(names)], sums[len(names) :], strict=True)
        return {name: total for name, ranks_with_it, total in found if ranks_with_it}

    def from_leader(self, find: Callable[[], T]) -> T:
        """Only the leading rank calls `find`, and every rank gets its answer."""
        message = messages.encode(find() if self.leads else None)
        dist.broadcast(size := torch.tensor([len(message)]), 0)
        if not self.leads:
            message = bytearray(int(size))
        dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0)
        return messages.decode(message)

    def from_first_stage(self, value: bool) -> bool:
        """The value of this pipeline's first rank, which does not wait for the others."""
        name, (first, *others) = f"told/{next(self._tellings)}", self.pipeline_ranks
        if self.rank == first:
            for rank in others:
                self._store.set(f"{name}/{rank}", str(int(value)))
            return value
        told = self._store.get(f"{name}/{self.rank}")
        self._store.delete_key(f"{name}/{self.rank}")
        return told == b"1"

    def shared_counter(self) -> Iterator[int]:
        """Counts from 0, and gives each number to only one rank. Making one is a collective."""
        name = self.from_leader(lambda: f"counter/{uuid.uuid4()}")
        return (self._store.add(name, 1) - 1 for _ in itertools.count())

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1))

    def _padded(self, value: Any, group: Any) -> tuple[Tensor, list[int]]:
        """This rank's message, made as long as the longest, and the true size of each rank's."""
        message = messages.encode(value)
        counts = [torch.zeros(1, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
        dist.all_gather(counts, torch.tensor([len(message)]), group)
        sizes = list(map(int, counts))
        message += bytes(max(sizes) - len(message))
        return torch.frombuffer(message, dtype=torch.uint8), sizes

    def _own_group(self, rows: Tensor) -> Any:
        own = None
        for ranks in rows.tolist():
            options: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
            group = dist.new_group(ranks, timeout=self.timeout, **options)
            if self.rank in ranks:
                own = group
        return own


def _choose_device(wanted: str) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if os.environ.get(NEEDS_GPU) == "1":
            raise JobError(
                f"This job asked for GPUs, but torch {torch.__version__} finds no GPU on {platform.node()}. "
                f"{NO_GPU_ADVICE} To run on the CPU, ask for none, or set device=cpu."
            )
        if wanted == "auto":
            return torch.device("cpu")
        raise JobError(
            f"device=cuda, but torch {torch.__version__} finds no GPU. "
            "Ask for one with --gpu, or set device=cpu."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _has_own_gpu(world: World, device: torch.device) -> bool:
    """Whether every rank has a GPU to itself."""
    # NCCL takes ranks with different values of this for different machines, which can rehearse a cluster.
    card = card_of(device) and card_of(device) + os.environ.get("NCCL_HOSTID", "")
    return len(set(_everyones(world, "gpu", card)) - {""}) == world.size


def card_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _everyones(world: World, name: str, own: str) -> list[str]:
    """Gathers a string through the store, since there is no process group yet."""
    world.store.set(f"{name}/{world.rank}", own)
    return [world.store.get(f"{name}/{rank}").decode() for rank in range(world.size)]
