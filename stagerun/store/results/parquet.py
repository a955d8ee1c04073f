"""Copies results.jsonl into Parquet, a block at a time."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place
from stagerun.store.results import embeddings

_BLOCK_BYTES = 2**24
_EMBEDDING = (embeddings.FIELD,)


def write_parquet(source: Place, target: Place) -> None:
    """A field whose values have no one type, such as ids that are numbers and words, becomes JSON text."""
    types: dict[tuple[str, ...], Any] = {}
    for block in _blocks(source, _with_sample_embedding):
        fields = [{path: holder[path[-1]] for holder, path in _fields(row)} for row in block]
        for path in dict.fromkeys(path for row in fields for path in row):
            types[path] = _widened(types.get(path, pa.null()), [row.get(path) for row in fields])
    as_text = {path for path, kind in types.items() if kind is None or not _storable(kind)}
    schema = _schema(types | dict.fromkeys(as_text, pa.string()))
    parse = json.loads if _EMBEDDING in as_text else _with_array_embedding
    with storage_of(target).writing(target) as draft, pq.ParquetWriter(draft, schema) as writer:
        for block in _blocks(source, parse):
            for holder, path in (field for row in block for field in _fields(row)):
                if path in as_text:
                    holder[path[-1]] = json.dumps(holder[path[-1]])
            writer.write_table(pa.Table.from_pylist(block, schema))


def _fields(row: dict[str, Any]) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
    """Each field's path, with the object that holds it. The input's columns count one by one."""
    for name, value in row.items():
        if name == "input" and isinstance(value, dict) and value:
            yield from ((value, (name, column)) for column in value)
        else:
            yield row, (name,)


def _schema(types: dict[tuple[str, ...], Any]) -> Any:
    if types.get(_EMBEDDING) == pa.list_(pa.float64()):
        types[_EMBEDDING] = pa.list_(pa.float32())
    columns = pa.struct({path[1]: kind for path, kind in types.items() if len(path) > 1})
    return pa.schema({path[0]: columns if len(path) > 1 else kind for path, kind in types.items()})


def _blocks(source: Place, parse: Callable[[bytes], Any]) -> Iterator[list[dict[str, Any]]]:
    with source.open("rb") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            yield [parse(line) for line in lines]


def _with_sample_embedding(line: bytes) -> Any:
    """One float tells the column's type as well as thousands."""
    row, numbers = embeddings.parse_apart(line)
    if numbers:
        row[embeddings.FIELD] = [0.0]
    return row


def _with_array_embedding(line: bytes) -> Any:
    row, numbers = embeddings.parse_apart(line)
    if numbers:
        row[embeddings.FIELD] = embeddings.from_text(numbers)
    return row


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
