"""What a job runs: a transformers model, or one of the user's own. The loops see both alike."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from stagerun.data.pack.batches import Batch, Feed
from stagerun.data.pack.items import ItemFeed
from stagerun.models.classifier import Classifier
from stagerun.models.cut.rank_model import RankModel
from stagerun.parallel.mesh import Mesh
from stagerun.planner.layout import Layout
from stagerun.protocols import Task
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.task_runner import completed
from stagerun.spec.job import Job
from stagerun.storage.hub import Commits
from stagerun.store.checkpoint import State
from stagerun.store.folder import RunFolder
from stagerun.store.record import Resolved
from stagerun.telemetry.console import Console

AnyFeed = Feed | ItemFeed


@dataclass(frozen=True)
class UserCode:
    """What the user gave in Python."""

    model: Any = None
    data: Any = None
    task: Any = None
    packing: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass
class ModelBackend:
    job: Job
    mesh: Mesh
    training: bool
    console: Console
    code: UserCode
    commits: Commits
    began_with: Resolved
    """What an earlier job of this run has chosen, and this one keeps to."""

    unit = "tokens"
    runs_in_a_ring = False
    """Once it is built: whether inference takes the loop of generation, with its cache."""
    holding = ("", 0)
    """Once it is built: this rank's part in words, and its parameters."""

    @property
    def classifier(self) -> Classifier | None:
        return None

    @property
    def format(self) -> dict[str, Any] | None:
        """How the run prompts its model, for a checkpoint's state."""
        return None

    @property
    def parameter_count(self) -> int | None:
        """Of the whole model, without an adapter, if that is known."""
        return None

    def seconds_at_peak(self, batch: Batch) -> float | None:
        """How long a step's arithmetic would take all ranks at their peak rate, if both are known."""
        return None

    def usual_task(self) -> Task:
        """For a job with no code.task."""
        raise NotImplementedError

    @property
    def digest(self) -> str:
        raise NotImplementedError

    @property
    def resolved(self) -> Resolved:
        return Resolved()

    def pin_weights(self) -> str | None:
        """The digest of every stored weight, where a resume reads them again. It is a collective."""
        return None

    def feeds(self, began: datetime.date) -> tuple[AnyFeed, AnyFeed | None]:
        raise NotImplementedError

    @cached_property
    def task(self) -> Task:
        if not self.code.task:
            return self.usual_task()
        return completed(self.code.task, "loss" if self.training else "results")

    def inputs(self, contents: Any) -> Any:
        """What the stages get for a microbatch."""
        raise NotImplementedError

    def place(self, feed: Any, saved: State | None = None, steps: int | None = None) -> Placement:
        """A collective. Inference has no steps."""
        raise NotImplementedError

    def build(self, layout: Layout, feed: Any, resuming: bool, steps: int | None) -> RankModel:
        """On resuming, what trains is left for the checkpoint to fill. Inference has no steps."""
        raise NotImplementedError

    def export(self, layout: Layout, weights: dict[str, Tensor], folder: RunFolder) -> None:
        """`weights` are those that this rank owns."""
        raise NotImplementedError

    def _announce(self, what: str, own: str, parameters: int) -> None:
        mesh, self.holding = self.mesh, (own, parameters)
        everyones = mesh.gather(f"{own}, {parameters:,} parameters")
        lines = []
        for start in range(0, mesh.size, mesh.replicas):
            ranks = mesh.order[start : start + mesh.replicas]
            who = f"ranks {', '.join(map(str, ranks))}" if len(ranks) > 1 else f"rank {ranks[0]}"
            lines.append(f"  {who}: {everyones[ranks[0]]}")
        shape = f"a pipeline of {mesh.pipeline_size} ranks" if mesh.pipeline_size > 1 else "no pipeline"
        if mesh.replicas > 1:
            kind = "sharded replicas" if self.job.parallel.shard else "replicas"
            shape += f", {mesh.replicas} {kind}"
        self.console.say("\n".join([f"{what}, {shape}:", *lines]))
