"""Reads the rows of a data set."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from stagerun.errors import JobError


class Row(NamedTuple):
    cells: dict[str, Any]
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


class _Number(float):
    """A JSON number that reads as it was typed: 1.50 stays 1.50 in a prompt."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


_DECODER = json.JSONDecoder(parse_float=_Number)


def read_rows(path: str) -> Iterator[Row]:
    row = None
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    row = Row(_parse(line, f"{path}, line {number}"), path, number)
                    yield row
    except OSError as error:
        raise JobError(f"Cannot read the data file {path}: {error.strerror}. Check the path.") from None
    if row is None:
        raise JobError(f"{path} has no rows. Give a file with one JSON object on each line.")


def _parse(line: bytes, place: str) -> dict[str, Any]:
    try:
        cells = _DECODER.decode(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise JobError(f"{place}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise JobError(f"{place}: malformed JSON at column {error.colno}: {error.msg}.") from None
    if not isinstance(cells, dict):
        raise JobError(f'{place}: a row must be a JSON object, such as {{"text": "..."}}.')
    return cells
