"""What a built-in task declares. `kto/` is an example, which docs/development.md walks through.

Submitting a job reads every task's keys, and must not wait for torch. So a task's file imports torch
only inside its methods, and the rest of stagerun only for annotations.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from stagerun.common.errors import JobError
from stagerun.protocols import Task
from stagerun.spec.episodes import EpisodeKeys, EpisodeSpec
from stagerun.spec.key_rules import Kind, Section

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from stagerun.data.read.batch_file import RowRequest
    from stagerun.data.row_format import RowFormat
    from stagerun.data.samples import Pack
    from stagerun.generation.request import Completion, Request
    from stagerun.models.classifier import Classifier
    from stagerun.models.embedding.embedder import Embedder
    from stagerun.models.weights.source import ModelSource
    from stagerun.spec.job import Job
    from stagerun.spec.rewards import RewardSpec
    from stagerun.spec.sampling import Sampling
    from stagerun.train.hooks import TrainHooks

Head = Literal["token losses", "logits", "pooled", "classifier", "sampler"]


class RowError(enum.StrEnum):
    """The errors in results that the inference loop acts on."""

    NOT_FINITE = "The model's output is not finite."


NOT_FINITE = {"error": RowError.NOT_FINITE}
REFERENCE = "reference_logprob"
Objective = Callable[["Tensor", "Tensor"], "Tensor"]


class Rates(NamedTuple):
    full: float
    lora: float
    most_boost: int = 1
    """How many times higher they may be on a small set, whose few steps would barely move the model."""


class OwnRows(NamedTuple):
    """Rows that only some tasks read. A user who gives them to another task is pointed to those."""

    name: str
    columns: tuple[str, ...]
    """They mark such a row. Each can be renamed by a key, data.COLUMN."""


class Reference(NamedTuple):
    """A frozen model that scores each batch before the loss sees it.

    Each document's log-probability is then in `batch.fields[REFERENCE]`, and each token's in
    `batch.token_fields[REFERENCE]`. With `records`, those decide what a batch gets.
    """

    model: str | None = None
    """A hub name or a folder. The default is the trained model as the run began."""
    records: Callable[[Any, Any], Any] | None = None
    """To score all batches before training. Given a run and its history, it opens `Records`."""
    documents: int = 1
    """How many consecutive documents are stored as one record, such as the two sides of a pair."""
    unit: str = "documents"
    """What the log calls those records."""
    name: str = "reference"
    """What the log calls the model."""
    keys: Mapping[str, Any] = {}
    """For the inference job that runs another model. With parallel.pp, it has a pipeline of its own."""

    @property
    def is_own_start(self) -> bool:
        return not (self.model or self.keys)


class NamedModel(NamedTuple):
    key: str
    name: str


class PromptSharing(NamedTuple):
    """What the log says if the model can compute a shared prompt once, and if it cannot."""

    once: str
    repeated: str


class NamedCode(NamedTuple):
    key: str
    path: str
    """FILE.py:name, module:name, or one of `builtins`."""
    builtins: Sequence[str] = ()


class BuiltinTask(Task):
    """A training task defines `loss`, and an inference task `results`. Their batch is a `Pack`."""

    head: ClassVar[Head]
    """What comes after the last layer, and so what `outputs` is:

    - token losses: each labelled token's cross entropy. See `chunks_head` for what that takes in memory.
    - logits: a row of logits for each labelled token.
    - pooled: a vector for each document.
    - classifier: a row of class logits for each document.
    - sampler: nothing. The generation loop runs in place of the task.
    """
    keys: ClassVar[Mapping[str, type[Section]]] = {}
    """Its own keys, by the section that they join: train, infer, data, or one of the tasks' own."""
    borrowed_keys: ClassVar[tuple[str, ...]] = ()
    """Those of another task that it reads too."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """The names of those that `loss` gives, so that train.best can be checked before the queue."""
    metric_prefixes: ClassVar[tuple[str, ...]] = ()
    """How the names of further metrics begin, if only the running job knows them in full."""
    headline_metric: ClassVar[str] = "loss"
    """The one that says how a run is doing."""
    rates: ClassVar[Rates] = Rates(full=2e-5, lora=2e-4)
    """The defaults of train.lr. They must suit a model of 8B parameters."""
    plurals: ClassVar[Mapping[str, str]] = {}
    """What its results' fields are called for a row that is a list of texts, so that each keeps one type."""
    default_temperature: ClassVar[float] = 0.0
    """Of infer.temperature, for when the job generates."""
    own_rows: ClassVar[OwnRows | None] = None
    reads_ratings: ClassVar[bool] = False
    """Whether it learns from completions that are rated good or bad. Other tasks point to it."""
    uses_dropout: ClassVar[bool] = True
    """Turn it off if the loss compares two passes, which must then see the same model."""
    on_policy: ClassVar[bool] = False
    """Whether it trains on completions that the model samples in each step."""
    prompt_sharing: ClassVar[PromptSharing | None] = None
    """For a task whose packs always repeat prompts. Others share prefixes if their rows have enough."""
    output_name: ClassVar[str | None] = None
    """For a classifier head with one output, and no classes."""
    endpoints: ClassVar[tuple[str, ...]] = ()
    """Those of OpenAI's API whose batch files it answers, as `data/read/batch_file.py` names them."""

    reference_key: ClassVar[str] = "train.reference"
    """The key that names its frozen model, for messages."""

    embedder: Embedder
    """With a pooled head, the workers set it."""
    source: ModelSource
    """The workers set it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.classifier: Classifier | None = None
        """With a classifier head, the workers set it."""

    @classmethod
    def variant(cls, value_of: Callable[[str], Any]) -> type[BuiltinTask]:
        """The class that serves a job with these keys, if the task has several forms."""
        return cls

    def row_format(self) -> RowFormat:
        """What it needs of a row. The data layer imports the tasks' keys, so import the class only here."""
        from stagerun.data.row_format import RowFormat, TextFormat

        return TextFormat(self) if self.pools() else RowFormat(self)

    @classmethod
    def pools(cls) -> bool:
        """Whether it has no use for the language model's head."""
        return cls.head in ("pooled", "classifier")

    def learning_rate(self) -> float:
        if self.job.train.lr is not None:
            return self.job.train.lr
        return self.rates.lora if self.job.model.lora.rank else self.rates.full

    def evaluation_metrics(self) -> tuple[str, ...]:
        return self.metrics if self.on_policy else ("loss", *self.metrics)

    def chunks_head(self) -> bool:
        """Whether the head may run in chunks, so that all the logits never exist at once."""
        return False

    def sums_token_losses(self) -> bool:
        """Whether `loss` is their plain sum. If not, a chunk of the head runs again in the backward pass."""
        return False

    def objective(self) -> Objective | None:
        """What the head computes of a chunk's logits and `Pack.targets`, in place of the cross entropy.

        It gives a row for each label. In training the first column is the loss, and the others are metrics.
        """
        return None

    def tokenized_by(self) -> NamedModel | None:
        """Another model with the same tokenizer, whose chat template and end token the rows get."""
        return None

    def reference(self) -> Reference | None:
        """The frozen model whose log-probabilities its loss needs."""
        return None

    def keeps_reference(self) -> bool:
        """Whether another model stays in memory beside the one that trains."""
        return bool((reference := self.reference()) and reference.model and not reference.records)

    def hooks(self) -> type[TrainHooks] | None:
        """For a task that takes part in the training loop beyond its loss. Import the class in here."""
        return None

    def with_largest_step(self, job: Job, longest_prompt: int) -> Job:
        """For planning an `on_policy` task: the job with the packs that it has at worst."""
        raise NotImplementedError

    def named_code(self) -> list[NamedCode]:
        """The user's functions that its keys name. They are checked before the queue, and on a resume."""
        return []

    def rewards(self) -> RewardSpec | None:
        """What scores its completions."""
        return None

    def episodes(self) -> EpisodeSpec | None:
        """The job's tools and environment, for a task that has their keys."""
        has_keys = issubclass(self.keys.get("rl", Section), EpisodeKeys) or "rl.tools" in self.borrowed_keys
        return EpisodeSpec.of(self.job.rl) if has_keys else None

    def tool_schemas(self) -> list[dict[str, Any]] | None:
        """What its chats get as their tools. It imports the user's code, in a process of its own."""
        from stagerun.episodes.client import tool_server

        return tool_server(spec).schemas if (spec := self.episodes()) else None

    def top_logprobs(self) -> int | None:
        """If set, `outputs` has so many of the likeliest tokens beside each loss. See `TokenScores`."""
        return None

    def for_request(self, result: dict[str, Any], request: RowRequest) -> dict[str, Any]:
        """For an inference task that runs on packs: a row's result, with the row's own settings applied."""
        return result

    def notice(self, feed: Any) -> str | None:
        """In inference, what to tell the user before the model loads."""
        return None

    def after_round(self) -> None:
        """In inference, once this rank has the results of a round, and before any of them is stored."""

    def survey(self, batches: Iterable[Any]) -> None:
        """Gets all the batches of a step, or of a set to evaluate on, before `loss` gets any of them."""

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Those that follow from the others, once these are averaged over a step or an evaluation."""
        return {}

    def fields(self) -> list[str]:
        """Columns of numbers that it reads, as `batch.fields[column]`."""
        return []

    def optional_fields(self) -> list[str]:
        """Such columns that a row may lack, and that are then 0."""
        return []

    def reads_classes(self) -> bool:
        """Whether data.label is read, into `batch.classes`."""
        return False

    def pooling(self) -> str | None:
        """For a pooled or classifier head: the pooling that the keys ask for."""
        return None

    def check_sampling(self, sampling: Sampling) -> None:
        """Raises JobError for settings that it cannot work with. The model's config may give them."""

    def result_of(self, completions: list[Completion], request: Request, asked: RowRequest) -> dict[str, Any]:
        """For an inference task that runs on the generation engine: a row's result."""
        raise NotImplementedError

    def unused(self) -> Mapping[str, str]:
        """Keys of other parts that it does not use, each with a sentence that says why."""
        return {}

    def check(self, changed: Collection[str]) -> list[str]:
        """Raises JobError for keys that it cannot run with, and returns warnings. `changed` were set."""
        return []

    def check_inputs(self, sees: Callable[[str], bool]) -> None:
        """Before the queue, for files that its keys name. `sees` tells which paths can be read here."""

    def refuse(self, changed: Collection[str], reasons: Mapping[str, str], kind: Kind = "train") -> None:
        """`reasons` are by a key, or by the start of several."""
        for key in changed:
            for why in (why for start, why in reasons.items() if key.startswith(start)):
                raise JobError(f"{key} does not go with {kind}.task={self.job.task_name(kind)}. {why}")


class Averaged(NamedTuple):
    """A metric that is divided by the weight, as the loss is."""

    total: Tensor
    over: Tensor | None = None
    """A count to divide by instead. If that is 0 for the whole step, the metric is left out."""


class Pending(NamedTuple):
    """Results that are made once the round is over, so that no pack has to wait for the device."""

    values: Tensor
    to_results: Callable[[np.ndarray], list[dict[str, Any]]]


def on_device_of(outputs: Tensor, values: np.ndarray) -> Tensor:
    """Integers as int64, and other numbers as fp32. The host does not wait for the copy."""
    import torch

    from stagerun.common.transfer import integers_on

    return integers_on(outputs.device, values, torch.long if values.dtype.kind == "i" else torch.float32)


def document_logprobs(token_losses: Tensor, batch: Pack) -> Tensor:
    """The sum over each document's labelled tokens. It is in fp64, since losses take its differences."""
    import torch

    counts = on_device_of(token_losses, batch.labels_of_documents)
    # Checking the counts would make the host wait for the GPU.
    return -torch.segment_reduce(token_losses.double(), "sum", lengths=counts, unsafe=True)


def logprob_ratios(token_losses: Tensor, batch: Pack) -> Tensor:
    """Each document's log-probability, less the reference model's."""
    import torch

    reference = torch.from_numpy(batch.fields[REFERENCE]).to(token_losses.device, non_blocking=True)
    return document_logprobs(token_losses, batch) - reference


def short_floats(values: np.ndarray) -> list[float]:
    """The fewest digits that give each fp32 value back, which halves the size of the results."""
    return list(map(float, values.astype("float32").astype(str)))
