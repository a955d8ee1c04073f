"""Refuses a row with a column that other trainers act on, and that this job would pass over."""

from collections.abc import Collection
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import SYSTEM_COLUMNS, history_of
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.tasks.registry import names_of_tasks

_FOR_CHATS = (*SYSTEM_COLUMNS, "tools", "functions", "chat_template_kwargs")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos", "rejected_images")
_WEIGHTS = ("loss_weight", "loss_scale", "loss_mask", "sample_weight")
# Columns of these names often hold a measurement, so only zero counts.
_SWITCHES = ("weight", "loss")
# In rows with a thumbs-up or thumbs-down, false marks a completion to avoid.
_VERDICTS = ("label", "kto_tag")
_JUDGED = ("messages", "completion", "response")


def refuse_unused(
    row: Row, used: Collection[str], kind: str, text: str | None, has_loss: bool, has_verdicts: bool
) -> None:
    """`kind` is the shape's. `text` is all that the model gets of a row that is no chat."""
    for name, value in row.cells.items():
        column = plain(name)
        if column in used or cells.is_empty(value) or value == "null":
            continue
        why = _changes_the_loss(column, value) if has_loss else None
        if has_loss and has_verdicts and kind != "text" and _marks_as_bad(column, value, used, kind):
            task = names_of_tasks("train", lambda it: it.reads_ratings)
            why = f"It marks a completion to avoid, which this task would teach. Set train.task={task}."
        # Beside a finished text or tokens, such columns are what those were made from.
        if not why and kind not in ("text", "tokens"):
            why = _changes_the_input(row, column, value, used, kind, text)
        if why:
            raise JobError(
                f"{row.place}: the column {name!r} would not be used. {why} "
                f"To pass over it, set data.ignore={column}."
            )


def _changes_the_input(
    row: Row, column: str, value: Any, used: Collection[str], kind: str, text: str | None
) -> str | None:
    if column in _MEDIA:
        if "image" not in column:
            return "stagerun reads no audio or video."
        if column == "rejected_images":
            return "Both sides of a pair get the same images."
        return "Images need a vision-language model, and belong in the chat or in a column of data.images."
    if text is not None and isinstance(value, str) and value.strip() in text:
        return None
    if column in _FOR_CHATS and text is not None:
        return "Only chats have one: set data.chat=true."
    if column == "history" and (kind == "messages" or text is not None) and history_of(row):
        return "It goes with data.prompt and data.chat=true."
    if column == "rejected_tools" and any(it.startswith("rejected") for it in used):
        is_same = cells.parsed(value) == cells.parsed(cells.optional(row, "tools"))
        return None if is_same else "Only the column 'tools' is read."
    if column == "input" and "instruction" in used and str(value).strip():
        return "Add {input} to data.prompt."
    return None


def _marks_as_bad(column: str, value: Any, used: Collection[str], kind: str) -> bool:
    if column not in _VERDICTS:
        return False
    # Beside other columns than those of a rated completion, a label of 0 is a class.
    is_rated = column == "kto_tag" or kind == "messages" or any(it in used for it in _JUDGED)
    return str(value).lower() in (("false", "0", "0.0") if is_rated else ("false",))


def _changes_the_loss(column: str, value: Any) -> str | None:
    if column in _WEIGHTS:
        values = value if isinstance(value, list) else [value]
        counts_fully = all(str(it).lower() in ("1", "1.0", "true") for it in values)
    else:
        counts_fully = column not in _SWITCHES or str(value).lower() not in ("0", "0.0", "false")
    return (
        None if counts_fully else "Every row counts the same, unless your own task reads it from data.fields."
    )
