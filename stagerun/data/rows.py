"""Reads the rows of a data set's files, in any format, from any place."""

import contextlib
import gzip
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from stagerun.data.files import FORMATS, format_of, suffixes
from stagerun.data.formats import json, table, text
from stagerun.data.formats.base import Input, Mark, Record
from stagerun.errors import JobError
from stagerun.spec.job import Data


class Row(NamedTuple):
    cells: dict[str, Any]
    file: str
    line: int
    after: Mark = Mark()

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


class Reader:
    def __init__(self, files: list[str], data: Data, headers: list[set[str]]) -> None:
        self.files = files
        self.formats = [_format(file, data, headers) for file in files]
        self.skipped: Counter[str] = Counter()
        self._data = data
        self._headers = headers
        self._open: IO[bytes] | None = None

    def rows(self) -> Iterator[Row]:
        self.skipped.clear()
        for index in range(len(self.files)):
            yield from self.rows_of(index)

    def first(self) -> Row:
        if (row := next(self.rows(), None)) is None:
            raise JobError(f"{self.files[0]} has no rows{', nor have the others' * (len(self.files) > 1)}.")
        return row

    def rows_of(self, index: int, start: Mark = Mark()) -> Iterator[Row]:  # noqa: B008
        file = self.files[index]
        try:
            with _open(file) as raw, contextlib.ExitStack() as stack:
                self._open = raw
                stream: Any = stack.enter_context(gzip.open(raw)) if suffixes(file)[-1:] == ["gz"] else raw
                source = Input(file, stream, start, self._headers, self._data.quotes, self.skipped)
                for cells, line, after in _reader(self.formats[index])(source):
                    yield Row(cells, file, line, after)
        except (OSError, EOFError, zlib.error) as error:
            raise JobError(
                f"Cannot read the data file {file}: {getattr(error, 'strerror', None) or error}."
            ) from None

    def share_read(self, index: int) -> float:
        """Roughly how far `rows_of` has come."""
        within = (
            self._open.tell() / max(1, os.path.getsize(self.files[index]))
            if self._open and not self._open.closed
            else 1
        )
        return (index + within) / len(self.files)


def _format(file: str, data: Data, headers: list[set[str]]) -> str:
    found = format_of(file) if data.format == "auto" else data.format
    if found is None:
        raise JobError(
            f"The name of {file} does not tell a format that can be read. Save it as one of "
            f"{', '.join(FORMATS)}, or set data.format."
        )
    # Spreadsheets save tab-separated tables as .txt. A job that names other columns than text means one.
    return "csv" if found == "text" and data.format == "auto" and {"text"} not in headers else found


def _reader(kind: str) -> Callable[[Input], Iterator[Record]]:
    if kind in ("parquet", "arrow"):
        # Importing pyarrow would slow every submission down.
        from stagerun.data.formats import columnar

        return columnar.read_parquet if kind == "parquet" else columnar.read_arrow
    return {"json": json.read, "csv": table.read, "text": text.read}[kind]


def _open(file: str) -> Any:
    if os.path.isabs(file) or "://" not in file:
        return open(file, "rb")
    import fsspec

    return fsspec.open(file, "rb")
