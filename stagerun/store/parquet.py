"""Copies results.jsonl into Parquet, a block at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stagerun.store import durable

_BLOCK_BYTES = 2**24


def write_parquet(source: Path, target: Path) -> None:
    """A field whose values have no one type, such as ids that are numbers and words, becomes JSON text."""
    types: dict[str, Any] = {}
    for block in _blocks(source):
        for name in dict.fromkeys(name for row in block for name in row):
            types[name] = _widened(types.get(name, pa.null()), [row.get(name) for row in block])
    types = {name: kind if kind is not None and _storable(kind) else None for name, kind in types.items()}
    schema = pa.schema([(name, pa.string() if kind is None else kind) for name, kind in types.items()])
    with pq.ParquetWriter(durable.partial(target), schema) as writer:
        for block in _blocks(source):
            for row in block:
                row.update({name: json.dumps(row[name]) for name in row if types[name] is None})
            writer.write_table(pa.Table.from_pylist(block, schema))
    durable.publish(target)


def _blocks(source: Path) -> Iterator[list[dict[str, Any]]]:
    with source.open("rb") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            yield [json.loads(line) for line in lines]


def _widened(kind: Any, values: list[Any]) -> Any:
    if kind is None:
        return None
    try:
        schemas = [pa.schema([("value", each)]) for each in (kind, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None


def _storable(kind: Any) -> bool:
    """Parquet has no form for an object without fields."""
    fields = [kind.field(number).type for number in range(kind.num_fields)]
    return bool(fields or not pa.types.is_struct(kind)) and all(map(_storable, fields))
