"""Parquet, and the Arrow files of `save_to_disk`. Here a row's number stands for its line."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stagerun.common.errors import JobError
from stagerun.data.read.formats.base import FilePosition, Input, RawRow

_ROWS_AT_ONCE = 256


def read_parquet(source: Input) -> Iterator[RawRow]:
    def batches() -> Iterator[tuple[int, Any]]:
        file = pq.ParquetFile(source.stream, buffer_size=2**20, pre_buffer=False)
        first = 0
        for group in range(file.num_row_groups):
            end = first + file.metadata.row_group(group).num_rows
            if end > source.start.offset:
                for batch in file.iter_batches(_ROWS_AT_ONCE, row_groups=[group], use_threads=False):
                    yield first, batch
                    first += len(batch)
            first = end

    return _records(source, batches())


def read_arrow(source: Input) -> Iterator[RawRow]:
    def batches() -> Iterator[tuple[int, Any]]:
        first = 0
        # A mapped file could change unnoticed, and would kill the process if it were cut short.
        for batch in pa.ipc.open_stream(source.stream):
            yield first, batch
            first += len(batch)

    return _records(source, batches())


def _records(source: Input, batches: Iterator[tuple[int, Any]]) -> Iterator[RawRow]:
    try:
        for first, batch in batches:
            for start in range(max(0, source.start.offset - first), len(batch), _ROWS_AT_ONCE):
                for number, cells in enumerate(
                    batch.slice(start, _ROWS_AT_ONCE).to_pylist(), first + start + 1
                ):
                    yield RawRow(cells, number, FilePosition(number, number))
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise JobError(f"Cannot read {source.name}: {error}") from None
