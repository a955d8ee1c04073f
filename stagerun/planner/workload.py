"""A job as the planner's estimates see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from stagerun.parallel.pipeline.schedules import ROUND_DEPTH
from stagerun.planner.cost_model import CostModel, PartCost
from stagerun.planner.layout import Layout
from stagerun.spec.job import Job


@dataclass(frozen=True)
class Workload:
    costs: CostModel
    job: Job
    training: bool
    ranks: int
    """The ranks in one pipeline."""
    replicas: int
    long_packs: Sequence[int] = ()
    """The tokens of packs that hold one document of over data.micro_tokens, the largest first."""
    long_held_out: Sequence[int] = ()
    """The same for evaluation."""

    def tokens_in(self, packs: float) -> float:
        """The most tokens that this many packs can hold together."""
        usual, whole = self.job.data.micro_tokens, math.ceil(packs)
        return packs * usual + sum(max(0, tokens - usual) for tokens in self.long_packs[:whole])

    @property
    def packs(self) -> int:
        """The packs that one replica runs in a step, or in a round of inference."""
        return -(-self.job.train.microbatches // self.replicas) if self.training else ROUND_DEPTH * self.ranks

    @property
    def is_sharded(self) -> bool:
        return self.job.parallel.shard and self.replicas > 1

    @property
    def shards(self) -> int:
        return self.replicas if self.is_sharded else 1

    @cached_property
    def keeps_starting_weights(self) -> bool:
        """Whether the host holds a copy of the trained weights as they began, for the task's reference."""
        reference = self.job.task("train").reference() if self.training else None
        return bool(reference and not (reference.records or reference.model))

    @cached_property
    def generates(self) -> bool:
        return not self.training and self.job.generates("infer")

    def trainable(self, layout: Layout, rank: int) -> int:
        """How many of the rank's parameters train."""
        return sum(part.trainable for parts in self.parts(layout, rank) for part in parts)

    def parts(self, layout: Layout, rank: int) -> tuple[list[PartCost], list[PartCost]]:
        """The rank's layers, and its other parts: the embedding, the vision tower and the head."""
        stages, costs = layout.stages_of(rank), self.costs
        first, last = 0 in stages, len(layout.cut) - 1 in stages
        ends = [costs.entry, costs.tower] if first else []
        if first and not (last and costs.tied):
            ends.append(costs.embedding)
        if last:
            ends.append(costs.head)
        return [costs.layers[index] for index in layout.layers_of(rank)], ends
