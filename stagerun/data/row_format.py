"""What a task needs of a row, and how its rows get from a file into packs.

`BuiltinTask.row_format()` gives one. Those here serve most tasks, and a task with rows of its own
subclasses one. The rest of the data layer knows a task only through this object.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat
from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.fit import Fit
from stagerun.data.encode.labels import label_of
from stagerun.data.images import files as image_files
from stagerun.data.images.rows import ImageRules
from stagerun.data.pack.batches import Feed
from stagerun.data.read import batch_file, requests
from stagerun.data.read.extras import NO_EXTRAS, ExtraColumns
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Needs, Shape, ignored_by, open_rows
from stagerun.data.samples import Pack, Sample
from stagerun.spec.job import Data
from stagerun.spec.key_rules import Kind, split_list
from stagerun.tasks.base import BuiltinTask

# Enough for the largest file that OpenAI takes. The workers check all of a larger one.
_ID_SECONDS = 5


class RowFormat:
    """Rows whose tokens have labels: texts, prompts with their completions, chats, or token ids."""

    needs: ClassVar[Needs] = "labels"
    """It decides which columns are read, and whether training ends a text in an end token."""
    may_split: ClassVar[bool] = True
    """Whether a long row may become several samples."""
    imitates_completions: ClassVar[bool] = True
    """Whether training teaches every completion, so that a row which marks its own as bad is refused."""
    tokenizes_as_training: ClassVar[bool] = False
    """Whether completions get an end token in inference too."""
    warns_of_dropped_rows: ClassVar[bool] = False
    """Even where data.overlong asks to drop them."""
    usable_row: ClassVar[str] = "labelled token"
    """Completes the message "FILE has no ..."."""
    encoder: ClassVar[type[Encoder]] = Encoder
    feed: ClassVar[type[Feed]] = Feed

    def __init__(self, task: BuiltinTask) -> None:
        self.task, self.job = task, task.job

    def extras(self, kind: Kind, has_tower: bool = False) -> ExtraColumns:
        """The columns that the job reads beside those that become tokens."""
        data, task_fields = self.job.data, tuple(self.task.fields())
        fields = sorted({*split_list(data.fields), *task_fields})
        unwanted = {*fields, *map(plain, split_list(data.ignore))}
        has_loss = kind == "train" and self.needs == "labels"
        images = ImageRules(data.images, data.fetch_images, self.needs, kind == "infer")
        return ExtraColumns(
            tuple(fields),
            tuple(sorted(set(split_list(data.token_fields)))),
            data.group,
            task_fields,
            tuple(name for name in self.task.optional_fields() if name not in unwanted),
            has_loss=has_loss,
            has_verdicts=has_loss and self.imitates_completions,
            settings=self.request_settings() if kind == "infer" else None,
            endpoints=self.task.endpoints if kind == "infer" and not self.job.code.task else (),
            images=images if has_tower else None,
        )

    def request_settings(self) -> dict[str, Any]:
        """The infer.* keys that a request in a batch file can contradict. An unknown value is None."""
        return {"dimensions": self.job.infer.dimensions}

    def open(self, files: list[str], data: Data, extras: ExtraColumns = NO_EXTRAS) -> tuple[Reader, Shape]:
        """One data set's rows, and the shape that reads them. `data` has that set's keys."""
        return open_rows(files, data, self.needs, extras)

    def row_budget(self) -> tuple[int, str]:
        """The tokens of a pack that one row may take, and advice on how to allow more."""
        return self.job.data.micro_tokens, "raise data.micro_tokens"

    def fit(self, usual: Fit) -> Fit:
        """What truncates, splits or drops its long rows."""
        return usual

    def documents(self, sample: Sample) -> list[Sample]:
        """A sample is shuffled and packed as a unit. In its pack, it becomes these documents."""
        return [sample]

    def contents(self, pack: Pack) -> Pack:
        """The batch that the task's `loss` or `results` gets."""
        return pack

    def check_row(self, row: Row, shape: Shape, data: Data) -> None:
        """Before the queue, for each of a set's first rows. No tokenizer is at hand."""
        content = None if shape.is_batch_file else shape.read(row)
        if isinstance(content, Chat) and shape.image_rules and not shape.image_rules.fail_alone:
            _require_files(row, content)
        shape.extras.check(row)
        if self.task.reads_classes():
            label_of(row, data.label)

    def check_set(self, path: str, reader: Reader, shape: Shape) -> None:
        """Before the queue, once for each set. It must be quick on a set of any size."""
        if shape.is_batch_file:
            batch_file.refuse_repeated_ids(map(shape.cleaned, reader.rows()), _ID_SECONDS)
            _refuse_unless_any_can_run(reader, shape)

    def check_feeds(self, feeds: Iterable[Feed]) -> None:
        """What is refused only once all the rows are at hand. `stagerun data` and inference call it."""
        for feed in feeds:
            if feed.is_batch_file and "custom_id" not in ignored_by(self.job.data):
                batch_file.refuse_repeated_ids(feed.rows_in_use())

    def show(self, sample: Sample, text_of: Callable[[Sample], str]) -> str:
        """For `stagerun data`. `text_of` decodes a document, and marks its labels."""
        return text_of(sample)


class TrainingTokensFormat(RowFormat):
    """For inference whose outputs a training job will look up by its rows' tokens."""

    tokenizes_as_training = True


class TextFormat(RowFormat):
    """Whole texts or chats, for a head that pools them. A request may hold a list of texts."""

    needs = "text"
    may_split = False


class PromptFormat(RowFormat):
    """Prompts to generate from."""

    needs = "prompt"
    may_split = False

    def __init__(self, task: BuiltinTask, sampling_defaults: Mapping[str, Any] | None = None) -> None:
        super().__init__(task)
        self._sampling_defaults = sampling_defaults or {}

    def request_settings(self) -> dict[str, Any]:
        return requests.generation_settings(self.job, self._sampling_defaults)

    def fit(self, usual: Fit) -> Fit:
        # The completion follows on from the prompt's end.
        return replace(usual, cuts_start=True)


def _require_files(row: Row, chat: Chat) -> None:
    for source in chat.images:
        if isinstance(source, str) and image_files.is_file(source) and not image_files.stamp_of(source):
            raise JobError(f"{row.place}: {image_files.missing(source)}")


def _refuse_unless_any_can_run(reader: Reader, shape: Shape) -> None:
    first: JobError | None = None
    for row in reader.rows():
        try:
            shape.request_in(row)
            shape.read(row)
            return
        except JobError as error:
            first = first or error
    raise JobError(f"No request can be answered. {first}")
