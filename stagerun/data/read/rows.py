"""Reads the rows of a data set's files, in any format, from any place."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO, Any, NamedTuple

from stagerun.common.errors import JobError
from stagerun.data.read.files import compression_of, readable_format
from stagerun.data.read.formats import json, table, text
from stagerun.data.read.formats.base import FilePosition, Input, RawRow
from stagerun.data.read.formats.compression import unpacked
from stagerun.spec.job import Data
from stagerun.spec.key_rules import split_list
from stagerun.storage.data_files import data_file


class Row(NamedTuple):
    cells: dict[str, Any]
    file: str
    line: int
    after: FilePosition = FilePosition()
    is_padded: bool = False
    """Arrow gives each object in a column the fields of all the others, as nulls."""

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


class Reader:
    def __init__(self, files: list[str], data: Data, headers: list[set[str]]) -> None:
        self.files = files
        self.data_files = [data_file(file) for file in files]
        self.formats = [_format(file, data, headers) for file in files]
        self.skipped: Counter[str] = Counter()
        self.data = data
        self._headers = headers
        self._open: IO[bytes] | None = None

    def rows(self) -> Iterator[Row]:
        self.skipped.clear()
        files = (self._all_rows_of(index, FilePosition()) for index in range(len(self.files)))
        yield from itertools.islice(itertools.chain.from_iterable(files), self.data.limit)

    def first(self) -> Row:
        if (row := next(self.rows(), None)) is None:
            others = ", nor have the others" if len(self.files) > 1 else ""
            raise JobError(f"{self.files[0]} has no rows{others}.")
        return row

    def rows_of(self, index: int, start: FilePosition = FilePosition()) -> Iterator[Row]:  # noqa: B008
        if index >= self.files_in_use:
            return
        end = self._limit[1] if self._limit and index == self._limit[0] else None
        if end and start.offset >= end.offset:
            return
        for row in self._all_rows_of(index, start):
            yield row
            if row.after == end:
                return

    @property
    def files_in_use(self) -> int:
        """data.limit may leave the last ones out."""
        return self._limit[0] + 1 if self._limit else len(self.files)

    @cached_property
    def _limit(self) -> tuple[int, FilePosition] | None:
        """The file and the place at which data.limit ends the rows, if it does."""
        if not self.data.limit:
            return None
        skipped = self.skipped.copy()
        ends = (
            (n, row.after) for n in range(len(self.files)) for row in self._all_rows_of(n, FilePosition())
        )
        found = next(itertools.islice(ends, self.data.limit - 1, None), None)
        self.skipped = skipped
        return found

    def _all_rows_of(self, index: int, start: FilePosition) -> Iterator[Row]:
        file, columns = self.files[index], tuple(split_list(self.data.columns))
        with self.data_files[index].open() as stored, unpacked(stored, file, compression_of(file)) as stream:
            self._open = stored
            source = Input(file, stream, start, self._headers, self.data.quotes, self.skipped, columns)
            for cells, line, after in _reader(self.formats[index])(source):
                yield Row(cells, file, line, after, self.formats[index] in ("parquet", "arrow"))

    def share_read(self, index: int) -> float:
        """Roughly how far `rows_of` has come."""
        stamp, within = self.data_files[index].stamp, 1.0
        if stamp and self._open and not self._open.closed:
            within = self._open.tell() / max(1, stamp.size)
        return (index + within) / self.files_in_use


def _format(file: str, data: Data, headers: list[set[str]]) -> str:
    found = readable_format(file, data)
    # Spreadsheets save tab-separated tables as .txt. A job that names other columns than text means one.
    is_table = data.columns or {"text"} not in headers
    return "csv" if found == "text" and data.format == "auto" and is_table else found


def _reader(kind: str) -> Callable[[Input], Iterator[RawRow]]:
    if kind in ("parquet", "arrow"):
        # Importing pyarrow would slow every submission down.
        from stagerun.data.read.formats import columnar

        return columnar.read_parquet if kind == "parquet" else columnar.read_arrow
    return {"json": json.read, "csv": table.read, "text": text.read}[kind]
