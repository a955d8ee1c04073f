"""Lays a job out on the ranks that it has: measures them, chooses or keeps a layout, and says which."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stagerun.common.errors import JobError
from stagerun.parallel.mesh import Mesh
from stagerun.planner import memory
from stagerun.planner.advice import Adviser, about_replicas
from stagerun.planner.cluster import GB, MBIT, Cluster
from stagerun.planner.cost_model import CostModel
from stagerun.planner.division import divided_to_fit
from stagerun.planner.layout import SLOW_GENERATION, Layout
from stagerun.planner.orders import is_possible
from stagerun.planner.replicas import with_fewest_stages
from stagerun.planner.search import Planner
from stagerun.planner.survey import Survey
from stagerun.planner.workload import Workload
from stagerun.spec.job import BATCH_KEYS, Job, changes, flatten
from stagerun.spec.lists import offloaded
from stagerun.store.checkpoints.format import State
from stagerun.telemetry.console import Console

# A job of fewer FLOPs would be over before its speeds and links were measured.
_WORTH_MEASURING = 1e11
# A CPU rank that is to use more than this share of its memory gives back what it frees.
_TIGHT = 0.8
# Any other keeps it, and this share of its activations then lies unused in its heap.
_LEFT_IN_HEAP = 0.5


@dataclass(frozen=True)
class Placement:
    layout: Layout
    ranks: tuple[str, ...] = ()
    """For each rank, what a later attempt's must match in order to count as the same."""
    is_tight: bool = False
    has_room_for_a_copy: bool = True
    """Of a checkpoint, for saving in the background."""
    room_for_cache: float = math.inf
    """The bytes that this rank has left for generation's keys and values."""
    costs: CostModel | None = None
    flops: float = 0.0
    """Of the whole job."""
    room_beside_training: float = 0.0
    """The part of `room_for_cache` that a training step does not need."""
    used: Sequence[float] = ()
    """The bytes that the model takes on each rank."""
    ep: int = 1
    cp: int = 1

    def to_json(self) -> dict[str, Any]:
        return self.layout.to_json() | {"ranks": list(self.ranks), "ep": self.ep, "cp": self.cp}


class Planning:
    """Making one is a collective, and so is `place`."""

    def __init__(
        self,
        work: Workload,
        mesh: Mesh,
        console: Console,
        costs_of: Callable[[Job], CostModel],
        may_replicate: bool = False,
    ) -> None:
        """`may_replicate` is false for a user's task, which may count on seeing every row."""
        self._may_replicate = may_replicate
        self._work, self._mesh, self._console, self._costs_of = work, mesh, console, costs_of
        self._survey = Survey(mesh)
        self._taken: float | Sequence[float] = 0
        stated = Cluster([replace(it, capacity=None) for it in self._survey.cluster.devices])
        self._ranks = tuple(
            f"{it.name}/{it.capacity}/{it.flops}"
            for it in stated.with_keys(work.job.parallel, self._survey.listed).devices
        )

    def leave_room(self, taken: float | Sequence[float]) -> None:
        """For a second model on the same ranks. See `Cluster.without`."""
        self._taken = taken

    def place(self, saved: State | None, job: Job, dtype: torch.dtype, flops: float) -> Placement:
        """`job` is as the user gave it, whose packs may be larger than the data's. `flops` are all of its."""
        keys, mesh = job.parallel, self._mesh
        if saved and _has_other_keys(saved, job):
            saved = None
        layout = self._kept(saved)
        is_worth_it = flops >= _WORTH_MEASURING or keys.tflops or keys.link_mbit
        if not layout and mesh.pipeline_size > 1 and is_worth_it and not self._needs_no_pipeline():
            self._measure(dtype)
        if self._may_replicate and not layout:
            self._replicate()
        if not layout:
            self._divide()
        planner = self._planner()
        if not layout:
            layout = planner.choose()
        if not planner.fits(layout):
            shared = "That is what a rank has left beside the job's other model.\n" if self._taken else ""
            raise JobError(
                f"{Adviser(planner, self._costs_of).why_not(layout)}\n{shared}"
                "To overrule the estimate, set parallel.memory_gb to more than a rank has."
            )
        for line in self._what_was_chosen(layout, planner.cluster):
            self._console.say(line)
        places = range(mesh.pipeline_size)
        own = next(place for place in places if mesh.rank in layout.replicas_of(place, mesh.replicas))
        device = planner.cluster.devices[mesh.rank]
        when_loose = planner.peak(layout, own) + _LEFT_IN_HEAP * planner.memory(layout, own).activations
        is_tight = not device.on_gpu and when_loose > _TIGHT * (device.capacity or 0)
        has_room = all(planner.has_room_for_a_copy(layout, place) for place in places)
        room = memory.room_for_cache(self._work, layout, own, device)
        spare = memory.room_beside_training(self._work, layout, own, device)
        return Placement(
            layout,
            self._ranks,
            is_tight,
            has_room,
            room,
            self._work.costs,
            flops,
            spare,
            planner.used(layout),
            self._work.ep,
            self._work.cp,
        )

    def _planner(self) -> Planner:
        cluster = self._survey.cluster.with_keys(self._work.job.parallel, self._survey.listed)
        return Planner(self._work, cluster.without(self._taken))

    def _needs_no_pipeline(self) -> bool:
        """Replicas of one rank take rows as they come free, so their speeds do not matter."""
        may = self._may_replicate and not self._work.training and self._work.job.balances_replicas
        return may and with_fewest_stages(self._work, self._planner().cluster).ranks == 1

    def _replicate(self) -> None:
        self._work = with_fewest_stages(self._work, self._planner().cluster)
        if self._work.ranks != self._mesh.pipeline_size:
            self._mesh.divide(self._work.ranks)
            self._console.say(
                f"There is room for {self._work.replicas} replicas, which are faster than one pipeline. "
                "parallel.pp overrules that."
            )

    def _divide(self) -> None:
        if (work := divided_to_fit(self._work, self._planner().cluster)) is not self._work:
            self._work = work
            self._mesh.divide(work.ranks, work.ep, work.cp)

    def _measure(self, dtype: torch.dtype) -> None:
        keys, survey = self._work.job.parallel, self._survey
        if not keys.tflops:
            survey.measure_speeds(dtype)
        if not keys.link_mbit:
            survey.measure_links()
        cluster = self._planner().cluster
        nodes, lines = {device.node for device in cluster.devices}, []
        for rank, device in enumerate(cluster.devices):
            host = f" on {survey.hosts[rank]}" if len(nodes) > 1 else ""
            memory = f"{device.capacity / GB:.1f} GB, " if device.capacity else ""
            line = f"  rank {rank}{host}: {device.name}, {memory}{(device.flops or 0) / 1e12:.3g} TFLOP/s"
            if link := cluster.links.get((rank, rank + 1)):
                delay = f" and {1000 * link.delay:.1f} ms" if link.delay else ""
                line += f"; {link.rate / MBIT:,.0f} Mbit/s{delay} to rank {rank + 1}"
            lines.append(line)
        self._console.say("\n".join(["The hardware:", *lines]))

    def _kept(self, saved: State | None) -> Layout | None:
        """Another layout would round differently, and a resumed run must be exact."""
        if not saved or not saved.layout:
            return None
        before = saved.layout["ranks"]
        if Counter(before) != Counter(self._ranks):
            return None
        layout = Layout.from_json(saved.layout, [range(*ends) for ends in saved.cut])
        work, replicas = self._work, self._mesh.size // layout.ranks
        if tuple(before) != self._ranks:
            layout = replace(layout, order=_same_places(layout, before, self._ranks, replicas))
        if not is_possible(layout.order, replicas):
            return None
        sizes = saved.layout.get("ep", 1), saved.layout.get("cp", 1)
        if sizes[1] > work.divisible.heads or (sizes[0] > 1 and not work.divisible.experts):
            return None
        self._work = replace(work, ranks=layout.ranks, replicas=replicas, ep=sizes[0], cp=sizes[1])
        planner = self._planner()
        if planner.overflow(layout):
            layout = planner.refitted(layout)
        if not planner.fits(layout):
            self._console.say("Notice: less memory is free than the run's layout needs, so it gets another.")
            self._work = work
            return None
        self._mesh.divide(layout.ranks, *sizes)
        return replace(layout, reason="as before the stop")

    def _what_was_chosen(self, layout: Layout, cluster: Cluster) -> Iterator[str]:
        keys = self._work.job.parallel
        work, unasked = self._work, []
        if (work.ep, work.cp) != (keys.ep or 1, keys.cp or 1):
            sizes = f"parallel.pp={work.ranks} parallel.ep={work.ep} parallel.cp={work.cp}"
            yield f"To save memory, the job runs with {sizes}."
        if keys.recompute is None and any(it.recomputed for it in layout.memory_options):
            unasked.append(("recomputation", "parallel.recompute=false"))
        if keys.offload is None and any(it.offload for it in layout.memory_options):
            unasked.append(("offloading", "parallel.offload=none"))
        for what, key in unasked:
            yield f"To fit the memory, {what} is on where it is needed. {key} forbids that."
        if offloaded(keys.offload) and not any(it.on_gpu for it in cluster.devices):
            yield "Warning: parallel.offload does nothing on CPUs, whose memory is the host's."
        if self._work.generates and layout.offloads("weights"):
            yield SLOW_GENERATION
        yield from about_replicas(work, layout)
        if layout.order:
            yield f"The ranks take their places in the order {', '.join(map(str, layout.order))}."
        if layout.through_host:
            yield "The links are slow, so packs cross them through host memory while the GPUs compute."
        if layout.stays_gathered:
            yield "There is room to keep the layers gathered, so FSDP sums once a step."


def _has_other_keys(saved: State, job: Job) -> bool:
    return any(key.startswith(("parallel.", *BATCH_KEYS)) for key in changes(saved.keys, flatten(job)))


def _same_places(layout: Layout, before: list[str], now: tuple[str, ...], replicas: int) -> tuple[int, ...]:
    """Gives each place a rank like the one that it had, now that the ranks have other numbers."""
    free, order = list(range(len(now))), []
    for place in range(layout.ranks):
        own = []
        for earlier in layout.replicas_of(place, replicas):
            own.append(next(rank for rank in free if now[rank] == before[earlier]))
            free.remove(own[-1])
        order += sorted(own)
    return () if order == sorted(order) else tuple(order)
