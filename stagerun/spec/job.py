"""The keys of a job, but for those that a task brings. Their docstrings are `--help` and the reference."""

import functools
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from stagerun.key_rules import (
    COMMA_LIST,
    FIXED,
    FIXED_IN_INFERENCE,
    FIXED_IN_TRAINING,
    FREE,
    NOTICE,
    REPACKS,
    SAME_CONTENT,
    Change,
    Kind,
    OnResume,
    Section,
    resume_rules,
    split_list,
)
from stagerun.spec.lists import Numbers, Offload
from stagerun.tasks.base import BuiltinTask, Purpose
from stagerun.tasks.generate import GREEDY
from stagerun.tasks.registry import TASKS, task_keys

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
_TrainTask: Any = Literal[tuple(TASKS["train"])]
_InferTask: Any = Literal[tuple(TASKS["infer"])]


class Lora(Section):
    rank: Annotated[NonNegativeInt, FIXED_IN_TRAINING] = 0
    """Train a LoRA adapter of this rank, and leave the model frozen. 0 is off."""
    alpha: Annotated[PositiveInt | None, FIXED_IN_TRAINING] = None
    """The adapter's update is scaled by alpha over rank. Default: twice the rank."""
    dropout: Annotated[float, NOTICE] = Field(default=0.0, ge=0, lt=1)
    """On the adapter's inputs."""
    targets: Annotated[str | None, FIXED_IN_TRAINING, COMMA_LIST] = None
    """Such as q_proj,v_proj. Default: every linear layer. experts means stacked experts, and all both."""
    merge: Annotated[bool, FREE] = False
    """Also export the model with the adapter merged in, to merged/."""


class Model(Section):
    name: Annotated[str, SAME_CONTENT] = ""
    """Hub name or folder of a decoder-only transformers model, or in inference of an adapter (--model)."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The branch, tag or commit of a hub model. Default: main. A run keeps the commit it began on."""
    init: Annotated[Literal["pretrained", "random"], FIXED] = "pretrained"
    """Load the model's weights, or draw new ones from train.seed."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], NOTICE] = "auto"
    """auto is bf16 where the hardware has it. Trained weights and gradient sums are always fp32."""
    export_dtype: Annotated[Literal["source", "bf16", "fp16", "fp32"], FREE] = "source"
    """The dtype of the weights in model/."""
    lora: Lora = Lora()
    quantize: Annotated[Literal["none", "nf4"], FIXED] = "none"
    """nf4 holds frozen linear layers and experts in 4 bits, for LoRA or inference. It needs bitsandbytes."""
    compile: Annotated[Literal["auto", "always", "never"], FREE] = "auto"
    """Run the layers through torch.compile. auto does where the job is long enough to gain by it."""
    remote_code: Annotated[bool, FREE] = False
    """Allow the Python code that comes with a model to run."""
    self_check: Annotated[bool, FREE] = True
    """false runs an architecture that cannot be checked: uncut, and a document at a time."""


class Code(Section):
    model: Annotated[str | None, NOTICE] = None
    """module:name or FILE.py:name of a model provider, in place of model.name."""
    data: Annotated[str | None, NOTICE] = None
    """The same for a data provider, in place of data.path."""
    task: Annotated[str | None, OnResume(train="notice", infer="fixed")] = None
    """The same for a task, in place of next-token prediction."""


class _DataKeys(Section):
    path: Annotated[str, SAME_CONTENT] = ""
    """A file, glob, folder or hub name (--data)."""
    format: Annotated[Literal["auto", "json", "csv", "text", "parquet", "arrow"], SAME_CONTENT] = "auto"
    """auto goes by each file's suffix. json covers JSONL, and csv covers any separator."""
    quotes: Annotated[bool, SAME_CONTENT] = True
    """false takes the quotes in a CSV or TSV file as plain text."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The branch, tag or commit of a hub data set. Default: main. A run keeps the commit it began on."""
    config: Annotated[str | None, SAME_CONTENT] = None
    """The config of a hub data set, or of a folder laid out as one."""
    split: Annotated[str | None, SAME_CONTENT] = None
    """The split of a hub data set or a folder. Default: train, or the only one."""
    eval_path: Annotated[str | None, FREE] = None
    """Rows to evaluate on, in the same shape."""
    eval_split: Annotated[str | None, FREE] = None
    """The split to evaluate on, of data.eval_path or else of data.path. Default: validation, or test."""
    eval_revision: Annotated[str | None, FREE] = None
    """The revision of data.eval_path. Default: data.revision if it is the same data set, or else main."""
    eval_fraction: Annotated[float | None, FIXED_IN_TRAINING] = Field(default=None, gt=0, lt=1)
    """The share of the rows to hold out and evaluate on."""
    text: Annotated[str | None, SAME_CONTENT] = None
    """Column or template of a text, all of which has labels. A column named text needs no key."""
    prompt: Annotated[str | None, SAME_CONTENT] = None
    """Column or template of a prompt, such as 'Q: {question}'. It has no labels."""
    completion: Annotated[str | None, SAME_CONTENT] = None
    """Column or template of what follows the prompt."""
    messages: Annotated[str | None, SAME_CONTENT] = None
    """Column of a chat. One named messages or conversations needs no key."""
    chat_template: Annotated[str | None, SAME_CONTENT] = None
    """A Jinja template, or a file that holds one, in place of the model's own. It is exported too."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, FIXED] = None
    """Arguments for the chat template, each set like data.chat_template_kwargs.enable_thinking=false."""
    system: Annotated[str | None, FIXED] = None
    """A system message, for each chat that has none."""
    control_tokens: Annotated[Literal["parse", "text"], FIXED] = "parse"
    """text keeps a control token inside a row, such as the one that ends a turn, as plain text."""
    chat: Annotated[bool, SAME_CONTENT] = False
    """Make each prompt a user's message, and each completion the reply, through the chat template."""
    tokens: Annotated[str | None, SAME_CONTENT] = None
    """Column of token ids. One named input_ids needs no key."""
    fields: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """Columns with a number for each row, such as weight,target, for your own task or packing."""
    token_fields: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """Columns with a list of numbers, one for each of the row's tokens."""
    group: Annotated[str | None, SAME_CONTENT] = None
    """A column. Neighbouring rows that have the same value in it always share a pack."""
    micro_tokens: Annotated[int, REPACKS] = Field(default=2048, ge=2)
    """Token budget of one pack, which is one microbatch."""
    micro_rows: Annotated[PositiveInt, REPACKS] = 32
    """Rows in one microbatch, for code.model."""
    buffer_rows: Annotated[PositiveInt, REPACKS] = 300
    """The least number of samples that the packer chooses from, until the data runs out."""
    shuffle: Annotated[bool, FIXED_IN_TRAINING] = True
    """Train on the rows in a new order each epoch. Evaluation and inference never shuffle."""
    overlong: Annotated[
        Literal["truncate", "split", "drop", "error"] | None, OnResume(train="repacks", infer="fixed")
    ] = None
    """For a row longer than a pack or the model's positions. Default: truncate in training, else drop."""
    streaming: Annotated[bool, FIXED_IN_TRAINING] = False
    """Tokenize while training, with no cache. It needs train.steps."""
    shuffle_rows: Annotated[PositiveInt, REPACKS] = 10_000
    """The rows in a stream's shuffle buffer."""
    cache: Annotated[str | None, FREE] = None
    """The folder for tokenized data and compiled code. Default: stagerun in $XDG_CACHE_HOME or ~/.cache."""

    def revision_of(self, held_out: bool) -> str | None:
        if held_out and (self.eval_revision or self.eval_path != self.path):
            return self.eval_revision
        return self.revision

    def cache_folder(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stagerun"
        return Path(self.cache) if self.cache else default


class Data(*task_keys("data"), _DataKeys):  # type: ignore[misc]
    """With the keys that tasks bring."""


class PackingKeys(Section):
    cost: Annotated[str | None, REPACKS] = None
    """module:function that gives a sample's share of the budget. Default: its tokens."""
    selector: Annotated[str, REPACKS] = "tightest"
    """tightest, first_fit, or a module:function that chooses the samples of a pack."""
    encoder: Annotated[str | None, REPACKS] = None
    """module:function that changes a sample once it is chosen."""
    packer: Annotated[str | None, REPACKS] = None
    """module:function that joins the chosen samples into a pack."""
    batch_encoder: Annotated[str | None, REPACKS] = None
    """module:function that changes a step's packs."""
    state: Annotated[Literal["auto", "indices", "samples"], FREE] = "auto"
    """How a checkpoint holds the samples that wait. auto is indices, or samples for a stream."""


class Parallel(Section):
    pp: Annotated[PositiveInt | None, FREE] = None
    """Ranks in one pipeline. The rest form replicas. Default: all, or in inference the fewest that fit."""
    schedule: Annotated[_Schedule, FREE] = "auto"
    """The order of forward and backward passes in training. auto takes the one that should idle least."""
    shard: Annotated[bool, FREE] = False
    """Divide weights, gradients and optimizer state among the replicas, with FSDP."""
    recompute: Annotated[bool | None, FREE] = None
    """Keep only a layer's input, and run it again in the backward pass. Default: only as needed to fit."""
    offload: Annotated[Offload, FREE, COMMA_LIST] = None
    """What waits in host memory: any of optimizer,activations,weights, or none. Default: as needed to fit."""
    cut: Annotated[str | None, FREE, COMMA_LIST] = Field(
        default=None, pattern=r"^ *[1-9]\d* *(, *[1-9]\d* *)*$"
    )
    """The layers of each stage, such as 17,13. Default: balanced by estimated cost."""
    memory_gb: Annotated[Numbers, FREE, COMMA_LIST] = None
    """All that a rank may use: one number, or one for each rank, such as 24,12,12. Default: what is free."""
    tflops: Annotated[Numbers, FREE, COMMA_LIST] = None
    """A rank's sustained matmul rate in TFLOP/s: one number, or one for each rank. Default: measured."""
    link_mbit: Annotated[Numbers, FREE, COMMA_LIST] = None
    """Mbit/s each way between nodes, or a list for the link from each rank to the next. Default: measured."""
    compress: Annotated[Literal["none", "int8"], NOTICE] = "none"
    """int8 sends activations and their gradients between ranks in 8 bits. It changes the results a little."""


class _TrainKeys(Section):
    task: Annotated[_TrainTask, FIXED_IN_TRAINING] = "causal_lm"
    """What to learn. causal_lm predicts the next token, and classify each row's data.label."""
    microbatches: Annotated[int, REPACKS] = Field(default=8, ge=1, le=2**16)
    """Packs in one optimizer step, over all replicas. At most 65,536."""
    steps: Annotated[PositiveInt | None, NOTICE] = None
    """Optimizer steps in all. Where given, it wins over train.epochs."""
    epochs: Annotated[PositiveInt, NOTICE] = 1
    """Passes over the data."""
    seed: Annotated[int, OnResume(train="fixed", infer="notice")] = Field(default=0, ge=0, lt=2**32)
    """Seeds the order of rows, dropout and random weights."""
    eval_every: Annotated[NonNegativeInt, NOTICE] = 0
    """Steps between evaluations. The last step is always evaluated."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "sgd"], FIXED_IN_TRAINING] = "adamw"
    """AdamW has betas 0.9 and 0.999 and epsilon 1e-8. adamw_8bit needs bitsandbytes. SGD has no momentum."""
    lr: Annotated[NonNegativeFloat, NOTICE] = 2e-5
    """Peak learning rate."""
    lr_schedule: Annotated[Literal["constant", "linear", "cosine", "wsd"], NOTICE] = "cosine"
    """How the rate falls after warm-up. wsd holds it, then falls linearly over the last fifth."""
    warmup_steps: Annotated[NonNegativeInt, NOTICE] = 0
    """Steps over which the rate rises to its peak."""
    weight_decay: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """Applies to matrices, not to biases or norms."""
    clip: Annotated[NonNegativeFloat, NOTICE] = 1.0
    """Limit on the whole model's gradient norm. 0 is off."""
    router_loss: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """The weight of the loss that balances a mixture of experts."""
    indexer_loss: Annotated[NonNegativeFloat, NOTICE] = 1.0
    """The weight of the loss that trains the indexer of a model with sparse attention."""
    indexer_warmup_steps: Annotated[NonNegativeInt, NOTICE] = 0
    """The first steps, in which attention is dense and only the indexer trains."""
    indexer_warmup_lr: Annotated[NonNegativeFloat, NOTICE] = 1e-3
    """The constant learning rate of those steps. train.lr_schedule begins after them."""
    nonfinite: Annotated[Literal["stop", "skip"], NOTICE] = "stop"
    """For a step whose loss or gradient is not finite. It never reaches the weights."""
    peak_tflops: Annotated[PositiveFloat | None, NOTICE] = None
    """A rank's peak TFLOP/s, for the metric mfu. Default: known for A100, H100, H200 and L40S in bf16."""
    deterministic: Annotated[bool, NOTICE] = False
    """On GPUs, use only deterministic kernels, so that a resumed run is exact to the bit. It is slower."""


class Train(*task_keys("train"), _TrainKeys):  # type: ignore[misc]
    """With the keys that tasks bring."""


class Checkpoints(Section):
    every: Annotated[NonNegativeInt, FREE] = 0
    """Steps between checkpoints. 0 is off. A stop and the last step are always saved."""
    minutes: Annotated[NonNegativeFloat, FREE] = 10
    """Minutes between checkpoints. 0 is off."""
    keep: Annotated[PositiveInt, FREE] = 2
    """How many checkpoints to keep."""
    background: Annotated[bool, FREE] = True
    """Write while training goes on, from a copy of the state in CPU memory, if there is room for one."""


class Time(Section):
    budget_minutes: Annotated[PositiveFloat | None, FREE] = None
    """Save and stop at the first step, or round of inference, that ends this long after the workers start."""
    startup_minutes: Annotated[float, FREE] = Field(default=120, gt=0, le=10**6)
    """The job counts as hung if start-up, a save or the export takes longer."""
    step_minutes: Annotated[float, FREE] = Field(default=20, gt=0, le=10**6)
    """The job counts as hung if one step, or one batch of evaluation or inference, takes longer."""


class _InferKeys(Section):
    task: Annotated[_InferTask, FIXED_IN_INFERENCE] = "score"
    """score sums the log-probabilities of each row's text or completion."""
    parquet: Annotated[bool, FREE] = False
    """Also write results.parquet, at the end."""


class Infer(*task_keys("infer"), _InferKeys):  # type: ignore[misc]
    """With the keys that tasks bring."""

    if TYPE_CHECKING:
        schema: str | None = None  # type: ignore[assignment]


class Capture(Section):
    modules: Annotated[str | None, FREE, COMMA_LIST] = None
    """Glob patterns of the modules whose outputs are saved, such as model.layers.?.mlp,model.norm."""
    enabled: Annotated[bool, FREE] = False
    """Save what your own code passes to stagerun.activations.save. capture.modules turns this on too."""
    phases: Annotated[str, FREE, COMMA_LIST] = Field(
        default="train,eval", pattern=r"^ *(train|eval) *(, *(train|eval) *)?$"
    )
    """What a training job captures."""
    steps: Annotated[str | None, FREE, COMMA_LIST] = Field(
        default=None, pattern=r"^ *\d+(-\d+)? *(, *\d+(-\d+)? *)*$"
    )
    """The steps of training to capture, with their evaluations, such as 1,100-110. Default: all."""
    every: Annotated[PositiveInt, FREE] = 1
    """Of those, only the multiples of this."""
    rows: Annotated[PositiveInt | None, FREE] = None
    """Only this many rows: the first of each step and evaluation, or in inference of the data."""
    max_gb: Annotated[PositiveFloat, FREE] = 10
    """The most that one capture may hold. Each rank has an equal share."""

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
    """Write report.html when the run ends or stops."""
    tensorboard: Annotated[bool, FREE] = True
    """Write the metrics of training as TensorBoard events too."""
    tracker: Annotated[str | None, FREE] = None
    """module:name or FILE.py:name of a function, or class, that gets each line of the metrics."""


class Profile(Section):
    active: Annotated[NonNegativeInt, FREE] = 0
    """Steps, or rounds of inference, that torch.profiler traces in one cycle. 0 is off."""
    wait: Annotated[NonNegativeInt, FREE] = 1
    """Steps at the start of a cycle, in which it does nothing."""
    warmup: Annotated[NonNegativeInt, FREE] = 1
    """Steps after those, in which it runs and keeps nothing."""
    repeat: Annotated[NonNegativeInt, FREE] = 1
    """Cycles in each start of the job. 0 is no limit."""


class Job(Section):
    version: Annotated[int, FREE] = Field(VERSION, ge=1, le=VERSION)
    """Format version of the job file."""
    out: Annotated[str, FREE] = ""
    """The run folder (--out). Default: runs/train or runs/infer."""
    device: Annotated[Literal["auto", "cpu", "cuda"], FREE] = "auto"
    """auto is cuda where there is a GPU."""
    model: Model = Model()
    data: Data = Data()
    code: Code = Code()
    packing: PackingKeys = PackingKeys()
    parallel: Parallel = Parallel()
    train: Train = Train()
    checkpoint: Checkpoints = Checkpoints()
    time: Time = Time()
    infer: Infer = Infer()
    capture: Capture = Capture()
    report: Report = Report()
    profile: Profile = Profile()

    def task_name(self, kind: Kind) -> str:
        return self.train.task if kind == "train" else self.infer.task

    def task(self, kind: Kind) -> BuiltinTask:
        return TASKS[kind][self.task_name(kind)](self)

    def purpose(self, kind: Kind) -> Purpose:
        return self.task(kind).purpose()

    def generates(self, kind: Kind) -> bool:
        return self.task(kind).head == "sampler"


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_keys(Job))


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
    """A key that an earlier release lacked had its default."""
    old, new = _with_sampling(old), _with_sampling(new)
    pairs = {key: (old.get(key, KEYS[key].default), value) for key, value in new.items()}
    return {key: f"{key} was {was!r} and is now {now!r}" for key, (was, now) in pairs.items() if was != now}


def _with_sampling(keys: dict[str, Any]) -> dict[str, Any]:
    """An unset key of sampling is the same as its usual value, unless the model's own takes its place."""
    if keys.get("infer.generation_config"):
        return keys
    return keys | {f"infer.{name}": it for name, it in GREEDY.items() if keys.get(f"infer.{name}") is None}
