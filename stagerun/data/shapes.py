"""Finds a row's text, or its prompt and completion, by column or by template."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from stagerun.data.rows import Row
from stagerun.errors import JobError, suggestion
from stagerun.spec.job import Data

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def _has(row: Row, column: str) -> bool:
    return any(name.strip().lower() == column for name in row.cells)


def cell(row: Row, column: str, key: str) -> Any:
    """The column's exact name wins. Failing that, letter case and stray spaces don't count."""
    if column in row.cells:
        return row.cells[column]
    names = [name for name in row.cells if name.strip().lower() == column.strip().lower()]
    if len(names) == 1:
        return row.cells[names[0]]
    if names:
        raise JobError(f"{row.place}: {column!r} could mean any of the columns {names}. Name one in {key}.")
    braces = " To keep a brace in a template, double it." if re.search(r"[\"':]", column) else ""
    raise JobError(
        f"{row.place}: there is no column {column!r}, which {key} needs. "
        f"The columns are {list(row.cells)}.{suggestion(column, row.cells)}{braces}"
    )


def _text(row: Row, column: str, key: str) -> str:
    value = cell(row, column, key)
    if value is None:
        raise JobError(f"{row.place}: the column {column!r} is null. Fill it, or remove the row.")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)


def _fill(template: str, row: Row, key: str) -> str:
    if template in row.cells or not _FIELD.search(template):
        text = _text(row, template, key)
    else:
        text = _FIELD.sub(lambda field: _text(row, field[1], key) if field[1] else field[0][0], template)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        broken = text[error.start]
        raise JobError(f"{row.place}: {broken!r} is half a character. Mend the row, or remove it.") from None
    return text


@dataclass(frozen=True)
class Shape:
    """A plain text is a `completion` with no `prompt`."""

    prompt: str | None
    completion: str

    @classmethod
    def of(cls, data: Data, first: Row) -> Self:
        if data.text and (data.prompt or data.completion):
            raise JobError("Set either data.text, or data.prompt and data.completion, but not both kinds.")
        if data.text:
            return cls(None, data.text)
        if data.prompt or data.completion or (_has(first, "prompt") and _has(first, "completion")):
            return cls(data.prompt or "prompt", data.completion or "completion")
        if _has(first, "text"):
            return cls(None, "text")
        raise JobError(
            f"{first.place}: there is no column 'text', nor 'prompt' and 'completion'. The columns are "
            f"{list(first.cells)}. Name yours with data.text, or with data.prompt and data.completion."
        )

    def render(self, row: Row) -> tuple[str | None, str]:
        if self.prompt is None:
            return None, _fill(self.completion, row, "data.text")
        return _fill(self.prompt, row, "data.prompt"), _fill(self.completion, row, "data.completion")
