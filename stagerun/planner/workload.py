"""A job as the planner's estimates see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stagerun.parallel.pipeline.schedules import ROUND_DEPTH
from stagerun.planner.cost_model import CostModel, PartCost
from stagerun.planner.layout import Layout
from stagerun.spec.job import Job

_HELD = ("parameters", "resident", "gathered", "trainable", "frozen")


class Divisible(NamedTuple):
    experts: int = 0
    """parallel.ep must divide this. It is 0 where the experts cannot be divided."""
    heads: int = 1
    """The most that parallel.cp can be."""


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
    ep: int = 1
    cp: int = 1
    divisible: Divisible = field(default_factory=Divisible)
    document_tokens: float = 0
    """The length of the document that a token is in, on average."""

    @property
    def pack_tokens(self) -> float:
        """Those of a usual pack that one rank has."""
        return self.job.data.micro_tokens / self.cp

    def tokens_in(self, packs: float) -> float:
        """The most tokens that one rank has of this many packs together."""
        usual, whole = self.job.data.micro_tokens, math.ceil(packs)
        return (packs * usual + sum(max(0, tokens - usual) for tokens in self.long_packs[:whole])) / self.cp

    @property
    def packs(self) -> int:
        """The packs that one replica runs in a step, or in a round of inference."""
        side_by_side = self.replicas // self.cp
        return -(-self.job.train.microbatches // side_by_side) if self.training else ROUND_DEPTH * self.ranks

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

    def held(self, layout: Layout, rank: int, what: str) -> float:
        """The rank's sum of a field of `PartCost`, after sharding."""
        whole = sum(getattr(part, what) for parts in self.parts(layout, rank) for part in parts)
        return whole / self.shards + sum(getattr(part, what) for part in self.experts(layout, rank))

    def parts(self, layout: Layout, rank: int) -> tuple[list[PartCost], list[PartCost]]:
        """The rank's layers, and its other parts: the embedding, the vision tower and the head."""
        stages, costs = layout.stages_of(rank), self.costs
        first, last = 0 in stages, len(layout.cut) - 1 in stages
        ends = [costs.entry, costs.tower] if first else []
        if first and not (last and costs.tied):
            ends.append(costs.embedding)
        if last:
            ends.append(costs.head)
        return [self._layers[index] for index in layout.layers_of(rank)], ends

    def frozen_layers(self, layout: Layout, rank: int) -> list[float]:
        """The bytes of each layer's frozen weights, with the rank's share of its experts."""
        return [
            it.frozen + (it.experts.frozen if it.experts and self.ep > 1 else 0)
            for it in self.parts(layout, rank)[0]
        ]

    def experts(self, layout: Layout, rank: int) -> list[PartCost]:
        """The rank's share of each layer's, if they are divided. `parts` then has the layers without them."""
        return [it.experts for it in self.parts(layout, rank)[0] if it.experts] if self.ep > 1 else []

    @cached_property
    def _layers(self) -> list[PartCost]:
        def divided(layer: PartCost) -> PartCost:
            own = {name: getattr(layer.experts, name) for name in _HELD}
            share = layer.experts._replace(**{name: it // self.ep for name, it in own.items()})
            return layer._replace(
                **{name: getattr(layer, name) - it for name, it in own.items()}, experts=share
            )

        return [divided(it) if it.experts and self.ep > 1 else it for it in self.costs.layers]
