"""Finds the parts of a row that mean something in other trainers, and that its shape does not read."""

import re
from collections.abc import Iterator
from typing import Any

from stagerun.data.chat.messages import as_messages, history_of
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape

_FOR_CHATS = ("system", "tools", "chat_template_kwargs")
_WEIGHTS = ("loss", "loss_weight", "loss_scale", "loss_mask", "sample_weight", "weight")
_OF_REQUESTS = {"max_tokens", "max_completion_tokens", "temperature", "top_p", "n", "stop", "response_format"}
_MEDIA = ("image", "images", "audios", "videos")
# Such as a list that pandas wrote into a CSV file, with Python's quotes.
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


def ignored_columns(row: Row, shape: Shape, is_chat: bool, has_loss: bool) -> Iterator[str]:
    for name, value in row.cells.items():
        column = plain(name)
        if _is_empty(value):
            continue
        if column in shape.columns:
            if shape.kind != "messages" and _is_pasted_chat(shape, row, column, value):
                yield f"the messages in {column!r} go into a template as JSON text. Name it alone for a chat."
            elif isinstance(value, str) and _LIKE_MESSAGES.match(value) and as_messages(value) is None:
                yield (
                    f"the column {column!r} looks like messages but is no valid JSON, so it is read as text. "
                    "Write such cells with json.dumps."
                )
        elif column == "body" and column in shape.roots and isinstance(value, dict):
            if settings := sorted(_OF_REQUESTS & value.keys()):
                yield f"the request's {', '.join(settings)} is not used. The infer.* keys hold for all rows."
        elif column in shape.extras.columns or column in shape.roots:
            continue
        elif column in _FOR_CHATS and not is_chat:
            yield f"the column {column!r} is not used. Only chats have one: set data.chat=true."
        elif column == "history" and history_of(row) and (shape.kind == "messages" or not is_chat):
            yield "the column 'history' is not used. It goes with data.prompt and data.chat=true."
        elif column == "input" and "instruction" in shape.columns:
            yield "the column 'input' is not used. Add {input} to data.prompt."
        elif column in _WEIGHTS and has_loss and _changes_the_loss(column, value):
            yield f"the column {column!r} is not used. Every row counts the same."
        elif column in _MEDIA:
            yield f"the column {column!r} is not used. Only text reaches the model."


def has_media_column(row: Row, shape: Shape) -> bool:
    used = {*shape.columns, *shape.extras.columns}
    return any(plain(name) in set(_MEDIA) - used and not _is_empty(it) for name, it in row.cells.items())


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", "[]", [], {})


def _is_pasted_chat(shape: Shape, row: Row, column: str, value: Any) -> bool:
    among_text = any(
        column in cells.columns_of(template) and cells.lone_column(template, row) is None
        for template in shape.templates
    )
    return among_text and as_messages(value) is not None


def _changes_the_loss(column: str, value: Any) -> bool:
    # Columns named weight or loss often hold a measurement, so there only zero counts.
    if column in ("weight", "loss"):
        return str(value).lower() in ("0", "0.0", "false")
    return str(value).lower() not in ("1", "1.0", "true")
