"""Chooses the layout that fits and should be fastest: the order of the ranks, the schedule, the cut."""

import itertools
from dataclasses import replace

from stagerun.common.errors import JobError
from stagerun.parallel.pipeline.schedules import SCHEDULES, Schedule
from stagerun.planner import memory, timing
from stagerun.planner.cluster import Cluster, Device
from stagerun.planner.layout import Layout, MemoryOptions, named_schedule, why_backward_stays_whole
from stagerun.planner.orders import is_possible, orders
from stagerun.planner.partition import balance, improve
from stagerun.planner.workload import Workload

# Anything but the simplest choice must gain this much, so that noise in a measurement changes little.
_LEAST_GAIN = 1.03
_USUAL_SCHEDULES = ("1f1b", "interleaved_1f1b", "zero_bubble_v")
# These hold more packs than 1f1b, and gain only where a pack takes long to cross a link.
_FOR_SLOW_LINKS = ("eager_1f1b", "gpipe")


class Planner:
    def __init__(self, work: Workload, cluster: Cluster) -> None:
        self.work, self.cluster = work, cluster
        self._named = named_schedule(work.job, work.ranks, work.training)
        self._found: dict[tuple[Schedule, tuple[Device, ...]], Layout] = {}

    def choose(self) -> Layout:
        work, schedules = self.work, self._schedules()
        order = self._best_order(schedules[0])
        layouts = [self._laid_out(schedule, order) for schedule in schedules]
        best = min(layouts, key=self._score)
        if not self._named:
            best = replace(best, reason=self._reason(best, layouts))
        gathered = replace(best, stays_gathered=True)
        # A host's free memory is not the job's to fill, unless the user says so.
        is_bounded = all(it.capacity and not it.is_pooled for it in self.cluster.devices)
        if work.training and work.is_sharded and is_bounded and not self.overflow(gathered):
            return gathered
        return best

    def refitted(self, layout: Layout) -> Layout:
        """The same stages on the same ranks, with the memory options that they need now."""
        options = [
            memory.cheapest_options(self.work, layout, rank, self.device(layout, rank), may_recompute=True)
            for rank in range(self.work.ranks)
        ]
        return replace(layout, memory_options=tuple(options))

    def device(self, layout: Layout, rank: int) -> Device:
        return self.cluster.weakest(layout.replicas_of(rank, self.work.replicas))

    def memory(self, layout: Layout, rank: int) -> memory.Memory:
        return memory.estimate(
            self.work, layout, rank, self.device(layout, rank), layout.memory_options_of(rank)
        )

    def peak(self, layout: Layout, rank: int) -> float:
        return memory.peak(self.memory(layout, rank), self.device(layout, rank))

    def used(self, layout: Layout) -> list[float]:
        """The bytes of each of the job's ranks, without what any process takes."""
        replicas, nothing = self.work.replicas, memory.Memory(0, 0)
        by_rank = {
            rank: self.peak(layout, place) - memory.peak(nothing, self.device(layout, place))
            for place in range(layout.ranks)
            for rank in layout.replicas_of(place, replicas)
        }
        return [by_rank[rank] for rank in sorted(by_rank)]

    def overflow(self, layout: Layout) -> float:
        ranks = range(self.work.ranks)
        return sum(memory.overflow(self.memory(layout, it), self.device(layout, it)) for it in ranks)

    def fits(self, layout: Layout) -> bool:
        devices = self.cluster.devices
        if all(device.is_pooled for device in devices):
            needed = self.work.replicas * sum(self.peak(layout, rank) for rank in range(self.work.ranks))
            return needed <= sum(device.capacity or 0 for device in devices)
        return not self.overflow(layout)

    def has_room_for_a_copy(self, layout: Layout, rank: int) -> bool:
        """Whether host memory has room for a copy of the rank's part of a checkpoint."""
        device, copy = self.device(layout, rank), memory.saved_bytes(self.work, layout, rank)
        if device.on_gpu:
            return not device.host_room or self.memory(layout, rank).host + copy <= device.host_room
        return not device.capacity or self.peak(layout, rank) + copy <= device.capacity

    def step_seconds(self, layout: Layout) -> float:
        return timing.step_seconds(self.work, layout, self.cluster, self._busy(layout))

    def idle_share(self, layout: Layout) -> float:
        return 1 - sum(self._busy(layout)) * self.work.packs / self.work.ranks / self.step_seconds(layout)

    def _busy(self, layout: Layout) -> list[float]:
        return [
            timing.pack_seconds(
                self.work, layout, rank, self.device(layout, rank), layout.memory_options_of(rank)
            )
            + timing.exchange_seconds(self.work, layout, rank, self.cluster)
            for rank in range(self.work.ranks)
        ]

    def _score(self, layout: Layout) -> tuple[float, float]:
        name = layout.schedule.name
        departures = (name != "1f1b") + (name == "gpipe") + bool(layout.order) + layout.through_host
        return self.overflow(layout), self.step_seconds(layout) * _LEAST_GAIN**departures

    def _schedules(self) -> list[Schedule]:
        work, by_hand = self.work, self._by_hand()
        depth = len(work.costs.layers)
        if named := self._named:
            stages = named.stages_per_rank * work.ranks
            if stages > depth or (by_hand and len(by_hand) != stages):
                have = f"the model has {depth} layers"
                if stages <= depth:
                    have = f"parallel.cut has {len(by_hand or ())}"
                raise JobError(
                    f"The {named.name} schedule on {work.ranks} ranks has {stages} stages, but {have}."
                )
            return [named]
        names = _USUAL_SCHEDULES + (_FOR_SLOW_LINKS if self.cluster.links else ())
        return [
            schedule
            for schedule in map(SCHEDULES.__getitem__, names)
            if (stages := schedule.stages_per_rank * work.ranks) <= depth
            and (not by_hand or len(by_hand) == stages)
            and not (schedule.splits_backward and why_backward_stays_whole(work.job))
            and (
                by_hand
                or schedule.stages_per_rank == 1
                or schedule.microbatches(work.packs, work.ranks) == work.packs
            )
        ]

    def _best_order(self, schedule: Schedule) -> tuple[int, ...]:
        work, cluster = self.work, self.cluster
        are_alike = len({(it.capacity, it.flops) for it in cluster.devices}) == 1 and not cluster.links
        # A user who sets parallel.cut expects each rank to get the layers listed for it.
        if work.ranks == 1 or are_alike or work.job.parallel.cut:
            return ()
        candidates: list[tuple[int, ...]] = [()]
        for order in orders(cluster, work.replicas)[1:]:
            # In generation the first stage has the results, and rank 0 writes them.
            if is_possible(order, work.replicas) and not (work.generates and order[0]):
                candidates.append(order)
        return min(candidates, key=lambda order: self._score(self._laid_out(schedule, order)))

    def _laid_out(self, schedule: Schedule, order: tuple[int, ...]) -> Layout:
        work = self.work
        places = Layout(schedule, [range(1)] * schedule.stages_per_rank * work.ranks, order=order)
        devices = tuple(replace(self.device(places, rank), name="", node=0) for rank in range(work.ranks))
        if (schedule, devices) not in self._found:
            self._found[schedule, devices] = self._cut_and_options(schedule, devices)
        layout = replace(self._found[schedule, devices], order=order)
        if self.cluster.uses_nccl and self.cluster.links and work.ranks > 1 and not work.generates:
            return min(layout, replace(layout, through_host=True), key=self._score)
        return layout

    def _cut_and_options(self, schedule: Schedule, devices: tuple[Device, ...]) -> Layout:
        work = self.work
        stages = [schedule.stages_of(rank, work.ranks) for rank in range(work.ranks)]
        may_recompute = bool(self._named) or not schedule.splits_backward
        known: dict[tuple[object, ...], tuple[MemoryOptions, tuple[float, float]]] = {}

        def holding(cut: list[range], rank: int) -> tuple[MemoryOptions, tuple[float, float]]:
            """The rank's memory options, and then its overflow and its time."""
            key = (rank, *(cut[stage] for stage in stages[rank]))
            if key not in known:
                layout, device = Layout(schedule, cut), devices[rank]
                options = memory.cheapest_options(work, layout, rank, device, may_recompute)
                over = memory.overflow(memory.estimate(work, layout, rank, device, options), device)
                seconds = work.packs * timing.pack_seconds(work, layout, rank, device, options)
                known[key] = options, (over, seconds + timing.update_seconds(work, layout, rank, options))
            return known[key]

        cut = self._by_hand() or improve(
            self._even_cut(sum(map(len, stages))), stages, lambda cut, rank: holding(cut, rank)[1]
        )
        return Layout(
            schedule, cut, memory_options=tuple(holding(cut, rank)[0] for rank in range(work.ranks))
        )

    def _even_cut(self, stages: int) -> list[range]:
        costs = self.work.costs
        works = [part.work * (part.passes / costs.head.passes) for part in costs.layers]
        works[0] += (
            costs.embedding.work
            + costs.entry.work
            + costs.tower.work * costs.tower.passes / costs.head.passes
        )
        works[-1] += costs.head.work
        return balance([max(1, round(it)) for it in works], stages)

    def _by_hand(self) -> list[range] | None:
        given, ranks, depth = self.work.job.parallel.cut, self.work.ranks, len(self.work.costs.layers)
        if not given:
            return None
        sizes = [int(size) for size in given.split(",")]
        if sum(sizes) != depth or len(sizes) not in (ranks, 2 * ranks):
            raise JobError(
                f"parallel.cut={given} must give the layers of {ranks} stages, "
                f"or of {2 * ranks}, and add up to the model's {depth}."
            )
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def _reason(self, best: Layout, layouts: list[Layout]) -> str:
        shown = [it for it in layouts if it.schedule.name in (*_USUAL_SCHEDULES, best.schedule.name)]
        shares = ", ".join(f"{it.schedule.name} {self.idle_share(it):.0%}" for it in shown)
        obstacle = why_backward_stays_whole(self.work.job)
        notes = [f"{obstacle} rules out zero-bubble"] if obstacle else []
        for other in shown:
            if self.overflow(other) > self.overflow(best) or _saves(other) > _saves(best):
                notes.append(f"{other.schedule.name} needs more memory")
        if sum(it.schedule.name in _USUAL_SCHEDULES for it in layouts) < (2 if obstacle else 3):
            notes.append("the other schedules need more layers or microbatches, or another cut")
        return "; ".join([f"estimated idle time: {shares}", *notes])


def _saves(layout: Layout) -> tuple[int, int]:
    return sum(len(it.offload) for it in layout.memory_options), sum(
        it.recomputed for it in layout.memory_options
    )
