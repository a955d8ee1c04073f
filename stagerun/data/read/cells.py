"""A row's cells: by a column's name, by a path into a column, or through a template."""

import contextlib
import json
import re
from typing import Any

from stagerun.common.errors import JobError, listed, suggestion
from stagerun.data.read.files import format_of
from stagerun.data.read.formats.base import MOST_CHARACTERS, plain, roots
from stagerun.data.read.formats.json import DECODER
from stagerun.data.read.rows import Row

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_AS_JSON = ":json"
_PATH_STEP = re.compile(r"\.([^.\[\]]+)|\[(-?\d+)\]")


def has(row: Row, column: str) -> bool:
    if _root_in(row, column) == column:
        return any(plain(name) == column for name in row.cells)
    try:
        cell(row, column, "")
    except JobError:
        return False
    return True


def columns_of(template: str) -> set[str]:
    if not _FIELD.search(template):
        return {plain(template)}
    return {plain(name).removesuffix(_AS_JSON) for name in _FIELD.findall(template) if name}


def cell(row: Row, column: str, key: str) -> Any:
    """The column's exact name wins. Failing that, letter case and stray spaces don't count."""
    if column not in row.cells and (root := _root_in(row, column)) != column:
        return _follow(row, cell(row, root, key), column, len(root), key)
    names = [column] if column in row.cells else [name for name in row.cells if plain(name) == plain(column)]
    if len(names) > 1:
        raise JobError(
            f"{row.place}: {column!r} could mean any of the columns {listed(names)}. "
            f"Rename one, or set {key}."
        )
    if not names:
        braces = " To keep a brace in a template, double it." if re.search(r"[\"':]", column) else ""
        raise JobError(
            f"{row.place}: there is no column {column!r}, which {key} needs. The columns are "
            f"{listed(row.cells)}.{suggestion(column, row.cells) or braces or header_advice(row)}"
        )
    if (value := row.cells[names[0]]) is None:
        raise JobError(f"{row.place}: the column {column!r} is null or missing. Fill it, or remove the row.")
    return value


def header_advice(row: Row) -> str:
    is_table = format_of(row.file) in ("csv", "text")
    return " If the table has no header, name its columns in data.columns." if is_table else ""


def with_neighbours(row: Row, column: str) -> Row:
    """For a nested column, the other fields of its object count as columns too, such as a request's tools."""
    outer = column.rpartition(".")[0]
    if _root_in(row, column) == column or not has(row, outer):
        return row
    neighbours = parsed(cell(row, outer, ""))
    return row._replace(cells=row.cells | neighbours) if isinstance(neighbours, dict) else row


def by_name(row: Row) -> dict[str, Any]:
    return {plain(name): value for name, value in row.cells.items()}


def optional(row: Row, column: str) -> Any:
    return next((value for name, value in row.cells.items() if plain(name) == column and value != ""), None)


def is_empty(value: Any) -> bool:
    return value is None or value in ("", "[]", [], {})


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(it) for name, it in value.items() if it is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(without_nulls, value)) if is_nested else value


def as_list(value: Any, row: Row, column: str) -> list[Any]:
    """In a CSV file, a list is a cell of JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise JobError(f"{row.place}: the column {column!r} must hold a list in JSON: {error}.") from None
    if not isinstance(value, list):
        raise JobError(f"{row.place}: the column {column!r} must hold a list.")
    return value


def lone_column(template: str, row: Row) -> str | None:
    """The column, if a template is that and nothing more."""
    if template in row.cells or not _FIELD.search(template):
        return template
    field = _FIELD.fullmatch(template)
    return field[1] if field and not field[0].endswith(_AS_JSON + "}") else None


def fill(template: str, row: Row, key: str) -> str:
    if template in row.cells or not _FIELD.search(template):
        return checked(_text(row, template, key), row)
    return checked(
        _FIELD.sub(lambda field: _text(row, field[1], key) if field[1] else field[0][0], template), row
    )


def named_in(template: str, row: Row) -> list[str]:
    """Its columns, but for those that it asks for as JSON."""
    if template in row.cells or not _FIELD.search(template):
        return [template]
    return [name for name in _FIELD.findall(template) if name and not name.endswith(_AS_JSON)]


def checked(text: str, row: Row) -> str:
    if len(text) > MOST_CHARACTERS:
        raise JobError(f"{row.place}: the text has over {MOST_CHARACTERS:,} characters. Divide it into rows.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        broken = text[error.start]
        raise JobError(f"{row.place}: {broken!r} is half a character. Fix the row, or remove it.") from None
    return text


def _root_in(row: Row, column: str) -> str:
    """The longest start of a path that is a column's name. So a name that has a dot wins over a path."""
    if "." not in column and "[" not in column:
        return column
    names = set(map(plain, row.cells))
    return next((root for root in roots(column) if plain(root) in names), column)


def _follow(row: Row, value: Any, path: str, start: int, key: str) -> Any:
    while start < len(path.rstrip()):
        step, value = _PATH_STEP.match(path, start), parsed(value)
        if not step:
            raise JobError(f"{row.place}: {path!r} is no path. Write one like body.messages[0].content.")
        where, name = f"{row.place}: {key} needs {path!r}, and {path[:start]!r}", step[1] or step[2]
        if isinstance(value, list) and re.fullmatch(r"-?\d{1,18}", name):
            if not -len(value) <= int(name) < len(value):
                raise JobError(f"{where} is a list of {len(value)}. The first is [0].")
            value, start = value[int(name)], step.end()
        elif isinstance(value, dict):
            inner, rest = row._replace(cells=value), path[start + 1 :] if step[1] else name
            name = _root_in(inner, rest)
            if not has(inner, plain(name)):
                raise JobError(f"{where} has only {listed(value)}.{suggestion(name, value)}")
            value, start = cell(inner, name, key), start + 1 + len(name) if step[1] else step.end()
        else:
            raise JobError(f"{where} is {'a list' if isinstance(value, list) else 'no object or list'}.")
    if value is None:
        raise JobError(f"{row.place}: {path!r} is null. Fill it, or remove the row.")
    return value


def parsed(value: Any) -> Any:
    """In a table, an object or a list is a cell of JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return DECODER.decode(value)
    return value


def _text(row: Row, column: str, key: str) -> str:
    value = cell(row, column if column in row.cells else column.removesuffix(_AS_JSON), key)
    if isinstance(value, bytes):
        raise JobError(f"{row.place}: the column {column!r} holds bytes, not text. Store it as strings.")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
