"""The keys data.*."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, PositiveInt, TypeAdapter

from stagerun.common.environment import default_cache
from stagerun.spec.key_rules import (
    COMMA_LIST,
    FIXED,
    FIXED_IN_TRAINING,
    FREE,
    REPACKS,
    SAME_CONTENT,
    OnResume,
    Section,
)
from stagerun.tasks.registry import OWN_ROWS, task_keys

_TASK_COLUMNS = tuple(column for rows in OWN_ROWS for column in rows.columns)
SHAPE_KEYS = ("text", "prompt", "completion", "messages", "tokens", *dict.fromkeys(_TASK_COLUMNS))
EVAL_KEYS = ("eval_path", "eval_split", "eval_revision", "eval_fraction")
_FILE_KEYS = ("path", "format", "quotes", "columns", "limit", "revision", "config", "split")
SET_KEYS = ("weight", *_FILE_KEYS, *SHAPE_KEYS, "chat", "system", "label", "images", "ignore", *EVAL_KEYS)
"""What each set of data.mix may have of its own."""


def _chat_mode(value: Any) -> Any:
    """A plain union would report each of its members."""
    return value if value == "prompts" else TypeAdapter(bool).validate_python(value)


class _DataKeys(Section):
    path: Annotated[str, SAME_CONTENT] = ""
    """A file, glob or folder, here or in a bucket, or a hub name (--data)."""
    mix: Annotated[dict[str, dict[str, Any]] | None, SAME_CONTENT] = None
    """Several data sets to train on, each set like data.mix.NAME.path=FILE data.mix.NAME.weight=3."""
    limit: Annotated[PositiveInt | None, SAME_CONTENT] = None
    """Read only the first so many rows, for a trial. It holds for the evaluation rows too."""
    format: Annotated[Literal["auto", "json", "csv", "text", "parquet", "arrow"], SAME_CONTENT] = "auto"
    """auto goes by each file's suffix. json covers JSONL, and csv covers any separator."""
    quotes: Annotated[bool, SAME_CONTENT] = True
    """false takes the quotes in a CSV or TSV file as plain text."""
    columns: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """The names of the columns of a CSV or TSV file that has no header, such as label,text."""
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
    """The fraction of the rows to hold out as a validation set."""
    text: Annotated[str | None, SAME_CONTENT] = None
    """Column or template of a text, with a loss on all its tokens. A column named text needs no key."""
    prompt: Annotated[str | None, SAME_CONTENT] = None
    """Column or template of a prompt, such as 'Q: {question}'. Its tokens have no loss."""
    completion: Annotated[str | None, SAME_CONTENT] = None
    """Column or template of what follows the prompt."""
    messages: Annotated[str | None, SAME_CONTENT] = None
    """Column of a chat. One named messages or conversations needs no key."""
    images: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """Columns that each hold an image, or a list of them. One named image or images needs no key."""
    image_pixels: Annotated[PositiveInt | None, FIXED] = None
    """About the most pixels of an image that the model sees, such as 262144. Default: the processor's."""
    fetch_images: Annotated[bool, FREE] = False
    """Let rows name images by a web address, or in another bucket. Set it only for rows that you trust."""
    feature_cache_gb: Annotated[float, FREE] = Field(default=16, ge=0)
    """The disk space in data.cache for a frozen vision tower's features, which training then reuses."""
    chat_template: Annotated[str | None, SAME_CONTENT] = None
    """A Jinja template, or a file that holds one, in place of the model's own. It is exported too."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, FIXED] = None
    """Arguments for the chat template, each set like data.chat_template_kwargs.enable_thinking=false."""
    system: Annotated[str | None, FIXED] = None
    """A system message, for each chat that has none. Default: the one that the model was tuned with."""
    control_tokens: Annotated[Literal["auto", "parse", "text"], FIXED] = "auto"
    """How a control token inside a row is read. auto: as text in a user's, system's or tool's message."""
    ignore: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """Columns, requests' settings or parts of chats that the job may pass over, such as loss_weight, or *."""
    chat: Annotated[bool | Literal["prompts"], SAME_CONTENT, PlainValidator(_chat_mode)] = False
    """Treat prompts and completions as user and assistant messages. prompts leaves other texts plain."""
    tokens: Annotated[str | None, SAME_CONTENT] = None
    """Column of token ids. One named input_ids needs no key."""
    fields: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """Columns with a number for each row, such as weight,target, for your own task or packing."""
    token_fields: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """Columns with a list of numbers, one for each of the row's tokens."""
    group: Annotated[str | None, SAME_CONTENT] = None
    """A column. Neighbouring rows that have the same value in it always share a pack."""
    micro_tokens: Annotated[int, REPACKS] = Field(default=2048, ge=2)
    """The most tokens in one pack, which is one microbatch. If unset, a small training set gets fewer."""
    micro_rows: Annotated[PositiveInt, REPACKS] = 32
    """Rows in one microbatch, for code.model."""
    buffer_rows: Annotated[PositiveInt, REPACKS] = 300
    """The packer chooses from at least this many samples, until the data runs out."""
    shuffle: Annotated[bool, FIXED_IN_TRAINING] = True
    """Train on the rows in a new order each epoch. Evaluation and inference never shuffle."""
    overlong: Annotated[
        Literal["auto", "truncate", "split", "drop", "error"], OnResume(train="repacks", infer="fixed")
    ] = "auto"
    """For a row longer than a pack. auto gives it a pack of its own, up to the model's context length."""
    streaming: Annotated[bool, FIXED_IN_TRAINING] = False
    """Tokenize while training, with no cache. It needs train.steps."""
    shuffle_rows: Annotated[PositiveInt, REPACKS] = 10_000
    """The rows in a stream's shuffle buffer."""
    cache: Annotated[str | None, FREE] = None
    """The folder for tokens, compiled code and copies from buckets. Default: $XDG_CACHE_HOME/stagerun."""

    def sets(self) -> dict[str, Self]:
        """The keys as each set of the mix sees them. Without a mix there is one set, which has no name."""
        if not self.mix:
            return {"": self}
        sets = {}
        for name, own in self.mix.items():
            keys: dict[str, Any] = dict.fromkeys(("mix", "eval_path", "eval_split", "eval_revision"))
            for group in (SHAPE_KEYS, EVAL_KEYS):
                # These only make sense together, so a set that has one takes none from data.*.
                if own.keys() & set(group):
                    keys |= dict.fromkeys(group)
            keys |= {key: value for key, value in own.items() if key != "weight"}
            sets[name] = self.model_copy(update=keys)
        return sets

    def sources(self, training: bool) -> Iterator[tuple[Self, str, bool]]:
        """Each path that the job reads, with its keys, and whether it is for evaluation."""
        for data in [*self.sets().values(), *([self] if self.mix else [])]:
            if data.path:
                yield data, data.path, False
            if training and data.eval_path:
                yield data, data.eval_path, True

    def revision_of(self, held_out: bool) -> str | None:
        if held_out and (self.eval_revision or self.eval_path != self.path):
            return self.eval_revision
        return self.revision

    def cache_folder(self) -> Path:
        return Path(self.cache) if self.cache else default_cache()


class Data(*task_keys("data"), _DataKeys):  # type: ignore[misc]
    """With the keys that tasks bring."""
