"""Parquet, and the Arrow files of `save_to_disk`. Here a row's number stands for its line."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stagerun.common.errors import JobError
from stagerun.data.read.formats.base import FilePosition, Input, RawRow

_ROWS_AT_ONCE = 256


def read_parquet(source: Input) -> Iterator[RawRow]:
    with _refusing_damage(source):
        file, first = pq.ParquetFile(source.stream, buffer_size=2**20, pre_buffer=False), 0
        for group in range(file.num_row_groups):
            end = first + file.metadata.row_group(group).num_rows
            if end > source.start.offset:
                batches = file.iter_batches(_ROWS_AT_ONCE, row_groups=[group], use_threads=False)
                yield from _rows(batches, first, source.start.offset)
            first = end


def read_arrow(source: Input) -> Iterator[RawRow]:
    with _refusing_damage(source):
        # A mapped file could change unnoticed, and would kill the process if it were cut short.
        yield from _rows(pa.ipc.open_stream(source.stream), 0, source.start.offset)


def _rows(batches: Iterable[Any], before: int, done: int) -> Iterator[RawRow]:
    """The file has `before` rows before these batches, and its first `done` rows are not wanted."""
    for batch in batches:
        for start in range(max(0, done - before), len(batch), _ROWS_AT_ONCE):
            for number, cells in enumerate(batch.slice(start, _ROWS_AT_ONCE).to_pylist(), before + start + 1):
                yield RawRow(cells, number, FilePosition(number, number))
        before += len(batch)


@contextlib.contextmanager
def _refusing_damage(source: Input) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise JobError(f"Cannot read {source.name}: {error}") from None
