"""The keys of a job, joined with those of `keys/` and the tasks. Their docstrings are `--help`."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from stagerun.spec.key_rules import (
    COMMA_LIST,
    FREE,
    NAMES_INPUTS,
    NOTICE,
    REPACKS,
    Change,
    Kind,
    OnResume,
    Section,
    resume_rules,
    split_list,
)
from stagerun.spec.keys.data import Data
from stagerun.spec.keys.model import Model
from stagerun.spec.keys.train import Train
from stagerun.spec.lists import Numbers, Offload
from stagerun.spec.rewards import BUILTIN_REWARDS, RewardSpec
from stagerun.spec.sampling import GREEDY
from stagerun.tasks.base import BuiltinTask, NamedCode
from stagerun.tasks.registry import TASKS, InferTaskKey, task_keys

VERSION = 1
_Schedule = Literal[
    "auto",
    "gpipe",
    "1f1b",
    "eager_1f1b",
    "interleaved_1f1b",
    "looped_bfs",
    "zero_bubble",
    "zero_bubble_v",
    "dualpipe_v",
]


class Code(Section):
    model: Annotated[str | None, NOTICE] = None
    """Your own model provider, as module:name or FILE.py:name. It replaces model.name."""
    data: Annotated[str | None, NOTICE] = None
    """Your own data provider, as module:name or FILE.py:name. It replaces data.path."""
    task: Annotated[str | None, OnResume(train="notice", infer="fixed")] = None
    """Your own task, as module:name or FILE.py:name. It replaces next-token prediction."""


class PackingKeys(Section):
    cost: Annotated[str | None, REPACKS] = None
    """A module:function that gives how much of a pack a sample fills. Default: its number of tokens."""
    selector: Annotated[str, REPACKS] = "tightest"
    """How to choose the samples of a pack: tightest, first_fit, or your own module:function."""
    encoder: Annotated[str | None, REPACKS] = None
    """A module:function that transforms each sample after it is chosen for a pack."""
    packer: Annotated[str | None, REPACKS] = None
    """A module:function that joins the chosen samples into a pack."""
    batch_encoder: Annotated[str | None, REPACKS] = None
    """A module:function that transforms the packs of a step."""
    state: Annotated[Literal["auto", "indices", "samples"], FREE] = "auto"
    """How a checkpoint stores samples that are not yet packed. auto is indices, or samples for a stream."""


class Parallel(Section):
    pp: Annotated[PositiveInt | None, FREE] = None
    """Ranks per pipeline; the rest is data parallel. Default: as many as can be, unless fewer are better."""
    ep: Annotated[PositiveInt | None, FREE] = None
    """Expert parallelism: so many replicas of a stage divide its experts. Default: only to save memory."""
    cp: Annotated[PositiveInt | None, FREE] = None
    """Context parallelism: so many replicas divide each pack's tokens. Default: only to save memory."""
    schedule: Annotated[_Schedule, FREE] = "auto"
    """The pipeline schedule in training. auto chooses the one with the smallest estimated pipeline bubble."""
    shard: Annotated[bool, FREE] = False
    """Use FSDP: shard the weights, gradients and optimizer state over the data-parallel replicas."""
    recompute: Annotated[bool | None, FREE] = None
    """Gradient checkpointing: recompute each layer in the backward pass. Default: only to save memory."""
    offload: Annotated[Offload, FREE, COMMA_LIST] = None
    """CPU offload: any of optimizer,activations,weights, or none. Default: only to save memory."""
    cut: Annotated[str | None, FREE, COMMA_LIST] = Field(
        default=None, pattern=r"^ *[1-9]\d* *(, *[1-9]\d* *)*$"
    )
    """The number of layers in each pipeline stage, such as 17,13. Default: balanced by estimated cost."""
    memory_gb: Annotated[Numbers, FREE, COMMA_LIST] = None
    """Each rank's memory limit in GB: one number, or a list such as 24,12,12. Default: its free memory."""
    tflops: Annotated[Numbers, FREE, COMMA_LIST] = None
    """Each rank's sustained matmul rate in TFLOP/s: one number, or one for each rank. Default: measured."""
    link_mbit: Annotated[Numbers, FREE, COMMA_LIST] = None
    """Mbit/s each way between nodes, or a list for the link from each rank to the next. Default: measured."""
    compress: Annotated[Literal["none", "int8"], NOTICE] = "none"
    """int8 sends activations and their gradients between stages in 8 bits. It slightly changes results."""

    @property
    def least_replicas(self) -> int:
        return math.lcm(self.ep or 1, self.cp or 1)

    def stages(self, ranks: int, layers: float = math.inf) -> int:
        """The ranks in a pipeline, until the planner chooses fewer."""
        most = max(1, ranks // self.least_replicas)
        return self.pp or next(it for it in range(most, 0, -1) if it <= layers and not most % it)


class Checkpoints(Section):
    every: Annotated[NonNegativeInt, FREE] = 0
    """Save a checkpoint every this many steps. 0 is off. A job always saves when it stops or finishes."""
    minutes: Annotated[NonNegativeFloat, FREE] = 10
    """Save a checkpoint every this many minutes. 0 is off."""
    keep: Annotated[PositiveInt, FREE] = 2
    """How many checkpoints to keep."""
    background: Annotated[bool, FREE] = True
    """Save asynchronously while training continues, from a copy in host memory, if there is room for one."""


class Time(Section):
    budget_minutes: Annotated[PositiveFloat | None, FREE] = None
    """Once the workers have run this long, save and stop at the end of the step or round of inference."""
    startup_minutes: Annotated[float, FREE] = Field(default=120, gt=0, le=10**6)
    """The timeout for start-up, a save or the export. A job that takes longer counts as hung."""
    step_minutes: Annotated[float, FREE] = Field(default=20, gt=0, le=10**6)
    """The timeout for one step, or one batch of evaluation or inference. After it the job counts as hung."""


class _InferKeys(Section):
    parquet: Annotated[bool, FREE] = False
    """Also write the results to results.parquet when the job finishes."""


class Infer(*task_keys("infer"), _InferKeys, InferTaskKey):  # type: ignore[misc]
    """With the keys that tasks bring."""

    if TYPE_CHECKING:
        schema: str | None = None  # type: ignore[assignment]


class Rl(*task_keys("rl")):  # type: ignore[misc]
    """All its keys are those of tasks."""


class Distill(*task_keys("distill")):  # type: ignore[misc]
    """All its keys are those of tasks."""


class Capture(Section):
    modules: Annotated[str | None, FREE, COMMA_LIST] = None
    """Save the outputs of the modules that match these globs, such as model.layers.?.mlp,model.norm."""
    enabled: Annotated[bool, FREE] = False
    """Save what your own code passes to stagerun.activations.save. capture.modules turns this on too."""
    phases: Annotated[str, FREE, COMMA_LIST] = Field(
        default="train,eval", pattern=r"^ *(train|eval) *(, *(train|eval) *)?$"
    )
    """In a training job, whether to capture in training steps, in evaluations, or in both."""
    steps: Annotated[str | None, FREE, COMMA_LIST] = Field(
        default=None, pattern=r"^ *\d+(-\d+)? *(, *\d+(-\d+)? *)*$"
    )
    """The training steps to capture, along with their evaluations, such as 1,100-110. Default: all."""
    every: Annotated[PositiveInt, FREE] = 1
    """Capture only the steps whose number is a multiple of this."""
    rows: Annotated[PositiveInt | None, FREE] = None
    """Capture only the first this many rows of each step and evaluation, or of the data in inference."""
    max_gb: Annotated[PositiveFloat, FREE] = 10
    """The size limit of one capture, in GB. Each rank gets an equal share of it."""

    @property
    def on(self) -> bool:
        return bool(self.modules) or self.enabled

    @property
    def patterns(self) -> list[str]:
        return split_list(self.modules)

    def covers(self, step: int) -> bool:
        spans = [[int(end) for end in span.split("-")] for span in (self.steps or str(step)).split(",")]
        return step % self.every == 0 and any(span[0] <= step <= span[-1] for span in spans)


class Report(Section):
    html: Annotated[bool, FREE] = True
    """Write report.html when the run finishes or stops."""
    tensorboard: Annotated[bool, FREE] = True
    """Also write the training metrics as TensorBoard events."""
    tracker: Annotated[str | None, FREE] = None
    """Where else to log the metrics: wandb, mlflow, or your own function as FILE.py:name or module:name."""


class Profile(Section):
    active: Annotated[NonNegativeInt, FREE] = 0
    """How many steps, or rounds of inference, torch.profiler traces in each cycle. 0 is off."""
    wait: Annotated[NonNegativeInt, FREE] = 1
    """How many steps the profiler skips at the start of each cycle."""
    warmup: Annotated[NonNegativeInt, FREE] = 1
    """How many steps the profiler then warms up for, discarding what it records."""
    repeat: Annotated[NonNegativeInt, FREE] = 1
    """How many cycles to profile each time the job starts. 0 is no limit."""


class Job(Section):
    version: Annotated[int, FREE] = Field(VERSION, ge=1, le=VERSION)
    """The format version of the job file."""
    out: Annotated[str, FREE] = ""
    """The run folder (--out), for all outputs. It may be in a bucket. Default: runs/train or runs/infer."""
    device: Annotated[Literal["auto", "cpu", "cuda"], FREE] = "auto"
    """The device to run on. auto is cuda if there is a GPU, and otherwise cpu."""
    model: Model = Model()
    data: Data = Data()
    code: Code = Code()
    packing: PackingKeys = PackingKeys()
    parallel: Parallel = Parallel()
    train: Train = Train()
    rl: Rl = Rl()
    distill: Distill = Distill()
    checkpoint: Checkpoints = Checkpoints()
    time: Time = Time()
    infer: Infer = Infer()
    capture: Capture = Capture()
    report: Report = Report()
    profile: Profile = Profile()

    def task_name(self, kind: Kind) -> str:
        return self.train.task if kind == "train" else self.infer.task

    def task(self, kind: Kind) -> BuiltinTask:
        return TASKS[kind][self.task_name(kind)].variant(lambda key: operator.attrgetter(key)(self))(self)

    @property
    def balances_replicas(self) -> bool:
        """Whether, in inference, a faster replica takes more rows. Sharded ones must keep in step."""
        return not (self.parallel.shard or self.train.deterministic or self.code.task or self.code.model)

    def stages(self, ranks: int, layers: int) -> int:
        """Ranks beyond the layers become replicas, unless the user's task may count on seeing every row."""
        return self.parallel.stages(ranks, math.inf if self.code.task else layers)

    def generates(self, kind: Kind) -> bool:
        return self.task(kind).head == "sampler"

    def reference_model(self, kind: Kind) -> str | None:
        """The name of the task's reference, if that is another model."""
        reference = self.task(kind).reference()
        return reference.model if reference else None

    def named_code(self, kind: Kind) -> list[NamedCode]:
        """All of the user's code that the keys name."""
        paths = {f"code.{name}": path for name, path in self.code}
        paths |= {f"packing.{name}": path for name, path in self.packing if name != "state"}
        if kind == "train":
            paths |= {"report.tracker": self.report.tracker}
        named = self.task(kind).named_code() + [NamedCode(key, path) for key, path in paths.items() if path]
        if episodes := self.task(kind).episodes():
            named += [NamedCode("rl.tools", path) for path in episodes.tools]
            named += [NamedCode("rl.environment", path) for path in filter(None, [episodes.environment])]
        if rewards := self.rewards(kind):
            named += [NamedCode(rewards.key, path, BUILTIN_REWARDS) for path in rewards.paths]
        return named

    def rewards(self, kind: Kind) -> RewardSpec | None:
        """What scores the job's completions: its task's rewards, or else in training train.eval_metric."""
        if (own := self.task(kind).rewards()) or kind == "infer" or not self.train.eval_metric:
            return own
        paths, limit = [self.train.eval_metric], (60 * self.time.startup_minutes, "time.startup_minutes")
        columns = self.infer.answer, self.infer.regex
        return RewardSpec("train.eval_metric", paths, [1.0], "infer", *columns, *limit, is_metric=True)

    def samples_completions(self, kind: Kind) -> bool:
        """In inference, or in the steps or the evaluations of training."""
        if kind == "train":
            return bool(self.train.eval_samples or self.train.eval_metric or self.task(kind).on_policy)
        return self.generates(kind)


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_keys(Job))
INPUT_KEYS = tuple(key for key, field in KEYS.items() if NAMES_INPUTS in field.metadata)


def inputs_in(job: Job, key: str) -> list[str]:
    """What one of `INPUT_KEYS` names."""
    value = operator.attrgetter(key)(job)
    return split_list(value) if COMMA_LIST in KEYS[key].metadata else [value] * bool(value)


def on_resume(key: str, kind: Kind) -> Change:
    [rule] = resume_rules(KEYS[key])
    return rule.train if kind == "train" else rule.infer


BATCH_KEYS = tuple(key for key in KEYS if on_resume(key, "train") == "repacks")


def flatten(job: Job) -> dict[str, Any]:
    return {key: operator.attrgetter(key)(job) for key in KEYS}


def unflatten(keys: dict[str, Any]) -> Job:
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        *sections, name = key.split(".")
        functools.reduce(lambda branch, section: branch.setdefault(section, {}), sections, tree)[name] = value
    return Job.model_validate(tree)


def changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """In words, by key. One that `old` lacks had its default."""
    old, new = _with_sampling(old), _with_sampling(new)
    pairs = {key: (old.get(key, KEYS[key].default), value) for key, value in new.items()}
    return {key: f"{key} was {was!r} and is now {now!r}" for key, (was, now) in pairs.items() if was != now}


def _with_sampling(keys: dict[str, Any]) -> dict[str, Any]:
    """An unset key of sampling is the same as its usual value, unless the model's own takes its place."""
    if keys.get("infer.generation_config"):
        return keys
    return keys | {f"infer.{name}": it for name, it in GREEDY.items() if keys.get(f"infer.{name}") is None}
