"""A layout: the schedule, the cut, the order of the ranks, and each rank's memory options."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from stagerun.parallel.pipeline.schedules import SCHEDULES, Schedule
from stagerun.spec.job import Job

SLOW_GENERATION = (
    "Warning: offloaded weights cross the bus for every token, so generation will be very slow. "
    "More ranks, or a quantized model, would avoid that."
)


class MemoryOptions(NamedTuple):
    recomputed: int = 0
    """How many of the rank's layers use gradient checkpointing, counted from its first."""
    offload: frozenset[str] = frozenset()

    def describe(self) -> str:
        parts = []
        if self.recomputed:
            parts.append(f"recomputes {self.recomputed} layer{'s' if self.recomputed > 1 else ''}")
        if self.offload:
            parts.append(f"offloads {' and '.join(sorted(self.offload))}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Layout:
    """A rank here is a place in a pipeline. `order` says which of the job's ranks take it."""

    schedule: Schedule
    cut: list[range]
    reason: str = ""
    stays_gathered: bool = False
    """Whether FSDP keeps a rank's layers whole for all of a step."""
    memory_options: tuple[MemoryOptions, ...] = ()
    order: tuple[int, ...] = ()
    """The replicas of the first stage, then those of the second, and so on. Empty if they simply ascend."""
    through_host: bool = False
    """Whether GPUs that could use NCCL between stages use gloo, which sends while they compute."""

    @property
    def ranks(self) -> int:
        return len(self.cut) // self.schedule.stages_per_rank

    def stages_of(self, rank: int) -> list[int]:
        return self.schedule.stages_of(rank, self.ranks)

    def layers_of(self, rank: int) -> list[int]:
        return [index for stage in self.stages_of(rank) for index in self.cut[stage]]

    def memory_options_of(self, rank: int) -> MemoryOptions:
        return self.memory_options[rank] if self.memory_options else MemoryOptions()

    def replicas_of(self, rank: int, replicas: int) -> tuple[int, ...]:
        order = self.order or range(self.ranks * replicas)
        return tuple(order[rank * replicas : (rank + 1) * replicas])

    def offloads(self, kind: str) -> bool:
        return any(kind in it.offload for it in self.memory_options)

    def describe(self, rank: int) -> str:
        parts = []
        for stage in self.stages_of(rank):
            first, last = self.cut[stage][0], self.cut[stage][-1]
            layers = f"layers {first}-{last}" if last > first else f"layer {first}"
            if stage == 0:
                parts.append("embedding")
            parts.append(layers)
            if stage == len(self.cut) - 1:
                parts.append("head")
        options = self.memory_options_of(rank).describe()
        return " + ".join(parts) + (f" ({options})" if options else "")

    def to_json(self) -> dict[str, Any]:
        """Everything but the cut, which a checkpoint stores separately."""
        return {
            "schedule": self.schedule.name,
            "stays_gathered": self.stays_gathered,
            "recomputed": [it.recomputed for it in self.memory_options],
            "offload": [sorted(it.offload) for it in self.memory_options],
            "order": list(self.order),
            "through_host": self.through_host,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], cut: list[range]) -> Self:
        return cls(
            SCHEDULES[saved["schedule"]],
            cut,
            stays_gathered=saved["stays_gathered"],
            memory_options=tuple(map(MemoryOptions, saved["recomputed"], map(frozenset, saved["offload"]))),
            order=tuple(saved["order"]),
            through_host=saved["through_host"],
        )


def why_backward_stays_whole(job: Job, layout: Layout | None = None) -> str | None:
    """What, if anything, keeps a zero-bubble schedule from deferring the weights' gradients."""
    causes = {
        "recomputation": job.parallel.recompute
        or (layout and any(it.recomputed for it in layout.memory_options)),
        "FSDP": job.parallel.shard,
        "LoRA": job.model.lora.rank,
    }
    return next((name for name, applies in causes.items() if applies), None)


def named_schedule(job: Job, ranks: int, training: bool) -> Schedule | None:
    """The schedule that the job fixes, or None for `auto`. Inference and a single rank need no choice."""
    return SCHEDULES["1f1b"] if ranks == 1 or not training else SCHEDULES.get(job.parallel.schedule)
