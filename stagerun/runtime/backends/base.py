"""What a job runs: a transformers model, or one of the user's own. The loops see both alike."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from stagerun.data.encode.encoder import Encoder
from stagerun.data.pack.batches import Batch, Feed
from stagerun.data.pack.items import ItemFeed
from stagerun.models.classifier import Classifier
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.quantization.holding import Holder
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline.runner import Pipeline
from stagerun.planner.layout import why_backward_stays_whole
from stagerun.protocols import Task
from stagerun.runtime import hardware
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.task_runner import completed
from stagerun.spec.job import Job, Kind
from stagerun.storage.hub import Commits
from stagerun.store.checkpoints.format import State
from stagerun.store.folder import RunFolder
from stagerun.store.record import Resolved
from stagerun.telemetry.console import Console

AnyFeed = Feed | ItemFeed
Model = TypeVar("Model", bound=RankModel)


@dataclass(frozen=True)
class UserCode:
    """What the user gave in Python."""

    model: Any = None
    data: Any = None
    task: Any = None
    packing: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


class Holding(NamedTuple):
    """One rank's part of the model, for the report."""

    description: str
    parameters: int


class Built(NamedTuple):
    rank_model: RankModel
    holding: Holding
    uses_engine: bool = False
    """Whether inference goes through the generation engine, with its key-value cache."""
    shares_prefixes: bool = False
    """Whether a prefix that documents of a pack have in common is computed once."""


@dataclass(frozen=True)
class LoadedModel(Generic[Model]):
    rank_model: Model
    holding: Holding
    uses_engine: bool
    shares_prefixes: bool
    pipeline: Pipeline
    placement: Placement


@dataclass
class ModelBackend:
    """A job's phases are `feeds`, `place`, `load` and `export`. Each takes what the earlier ones return."""

    job: Job
    mesh: Mesh
    kind: Kind
    console: Console
    code: UserCode
    commits: Commits
    began_with: Resolved
    """What an earlier job of this run has chosen, and this one keeps to."""

    unit = "tokens"

    @property
    def training(self) -> bool:
        return self.kind == "train"

    @property
    def source(self) -> ModelSource:
        """The config and the tokenizer. Keys that need them are refused with code.model."""
        raise NotImplementedError

    @property
    def classifier(self) -> Classifier | None:
        return None

    @property
    def has_images(self) -> bool:
        """Whether the vision tower runs. That is certain only after `feeds`."""
        return False

    @property
    def format(self) -> dict[str, Any] | None:
        """How the run prompts its model, for a checkpoint's state."""
        return None

    @property
    def parameter_count(self) -> int | None:
        """Of the whole model, without an adapter, if that is known."""
        return None

    def seconds_at_peak(self, batch: Batch, placement: Placement) -> float | None:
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

    def weights_digest(self) -> str | None:
        """The digest of every stored weight, where a resume reads them again. It is a collective."""
        return None

    def reference_digests(self) -> dict[str, str]:
        """Those of the task's reference, if that is another model. It is a collective."""
        return {}

    @property
    def reference_source(self) -> ModelSource | None:
        """That other model's config and tokenizer."""
        return None

    @property
    def prompt_encoder(self) -> Encoder:
        """It gives a chat the tokens of a prompt, as `feeds` would."""
        raise NotImplementedError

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

    def load(self, placement: Placement, feed: Any, resuming: bool = False) -> LoadedModel:
        """A collective. On resuming, the weights that train are left for the checkpoint to fill."""
        job, mesh, layout = self.job, self.mesh, placement.layout
        schedule, obstacle = layout.schedule, why_backward_stays_whole(job, layout)
        mesh.arrange(layout.order)
        if self.training and mesh.pipeline_size > 1:
            reason = f" ({layout.reason})" if layout.reason else ""
            self.console.say(f"Schedule: {schedule.name}{reason}")
        if schedule.splits_backward and obstacle:
            self.console.say(
                f"Warning: with {obstacle}, {schedule.name} cannot split its backward passes, so it gains "
                "nothing over interleaved_1f1b, and may be slower."
            )
        hardware.return_freed_memory()
        built = self._build(placement, feed, resuming)
        mesh.barrier()
        compresses = job.parallel.compress == "int8"
        pipeline = Pipeline(built.rank_model, mesh, schedule, not obstacle, layout.through_host, compresses)
        return LoadedModel(*built, pipeline, placement)

    def load_reference(self, feed: Any) -> LoadedModel:
        """The task's reference, if that is another model, on the same ranks and in a layout of its own."""
        raise NotImplementedError

    def tune_allocator(self, loaded: LoadedModel) -> None:
        """For once all is loaded, the optimizer's state too."""
        model, placement = loaded.rank_model, loaded.placement
        recomputes = (
            self.job.parallel.recompute or placement.layout.memory_options_of(self.mesh.stage).recomputed
        )
        unpacks = any(isinstance(module, Holder) for module in model.modules())
        hardware.keep_freed_memory(bool(model.sharded or recomputes), placement.is_tight, unpacks)

    def export(self, loaded: LoadedModel, weights: dict[str, Tensor], folder: RunFolder) -> None:
        """`weights` are those that this rank owns."""
        raise NotImplementedError

    def _build(self, placement: Placement, feed: Any, resuming: bool) -> Built:
        raise NotImplementedError


def announce_ranks(what: str, own: str, model: RankModel, mesh: Mesh, console: Console) -> Holding:
    """Says what each rank holds. It is a collective."""
    holding = Holding(own, sum(it.numel() for it in model.parameters()))
    everyones = mesh.gather(f"{own}, {holding.parameters:,} parameters")
    lines = []
    for start in range(0, mesh.size, mesh.replicas):
        ranks = mesh.order[start : start + mesh.replicas]
        who = f"ranks {', '.join(map(str, ranks))}" if len(ranks) > 1 else f"rank {ranks[0]}"
        lines.append(f"  {who}: {everyones[ranks[0]]}")
    shape = f"a pipeline of {mesh.pipeline_size} ranks" if mesh.pipeline_size > 1 else "no pipeline"
    if mesh.replicas > 1:
        shape += f", {mesh.replicas} {'sharded replicas' if model.sharded else 'replicas'}"
    shape += "".join(
        f", {name}={size}" for name, size in (("ep", mesh.dims.ep), ("cp", mesh.dims.cp)) if size > 1
    )
    console.say("\n".join([f"{what}, {shape}:", *lines]))
    return holding
