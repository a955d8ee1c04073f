"""Tokenizes a data set once, into files that any number of ranks then map."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.notes import Notes
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Shape
from stagerun.spec.job import Data
from stagerun.storage import atomic
from stagerun.storage.digests import compute_digest, full_digest, lease, short_hash

# It is part of the key, so raising it whenever a row's tokens would change is all the migration needed.
VERSION = 1
_ENTRY = np.dtype([("start", "<i8"), ("length", "<i4"), ("labels", "<i4"), ("file", "<i4"), ("line", "<i8")])

Progress = Callable[[int, float], None]
"""Gets the rows done, and their share of all."""


@dataclass(frozen=True)
class CacheEntry:
    tokens: np.ndarray
    labelled: np.ndarray
    index: np.ndarray
    fields: np.ndarray | None
    """A record for each row, with an entry for each field."""
    optional_fields: np.ndarray | None
    token_fields: np.ndarray | None
    """The same for each token."""
    groups: np.ndarray | None
    """For each row, the hash of its group's name."""
    digest: str
    """Of the tokens, labels and extras alone, so it outlasts saving the same rows in another way."""
    skipped: dict[str, int]
    notes: dict[str, tuple[int, int, int]]
    input_digest: str = ""
    """Of the files' every byte, and of the keys that make rows of them."""
    tokenizer_digest: str = ""


def tokenized(reader: Reader, shape: Shape, encoder: Encoder, data: Data, progress: Progress) -> CacheEntry:
    root = data.cache_folder()
    try:
        root.mkdir(parents=True, exist_ok=True)
        contents = [file.full_digest(root) for file in reader.data_files[: reader.files_in_use]]
        key = [VERSION, contents, reader.formats, data.quotes, repr(shape), encoder.digest]
        key.append(repr(shape.extras))
        if data.limit or data.columns:
            key.append([data.limit, data.columns])
        folder, arrays = root / short_hash(key), _arrays(shape.extras)
        if found := _open(folder, arrays):
            # `stagerun cache` goes by this time. A cache may be another user's.
            with contextlib.suppress(OSError):
                os.utime(folder)
        else:
            with lease(folder):
                found = _open(folder, arrays)
                if not found:
                    _build(folder, reader, shape, encoder, progress)
                    found = _open(folder, arrays)
    except OSError as error:
        raise JobError(f"Cannot tokenize into {root}: {error}. Free some space, or set data.cache.") from None
    if not found:
        raise JobError(f"The tokens in {folder} do not read back as they were written. Set data.cache.")
    read = short_hash([contents, reader.formats, data.quotes, data.columns, data.limit])
    return replace(found, input_digest=read, tokenizer_digest=encoder.tokenizer_digest)


def _arrays(extras: ExtraColumns) -> dict[str, np.dtype]:
    """The files of an entry."""
    arrays: dict[str, np.dtype] = {"tokens": np.dtype("<i4"), "labelled": np.dtype(bool), "index": _ENTRY}
    if extras.fields:
        arrays["fields"] = np.dtype([(name, "<f8") for name in extras.fields])
    if extras.optional_fields:
        arrays["optional_fields"] = np.dtype([(name, "<f8") for name in extras.optional_fields])
    if extras.token_fields:
        arrays["token_fields"] = np.dtype([(name, "<f4") for name in extras.token_fields])
    if extras.group:
        arrays["groups"] = np.dtype("<u8")
    return arrays


def _whole_about(folder: Path, arrays: Iterable[str]) -> dict[str, Any] | None:
    """None if any file of the entry is missing, or is not as it was written."""
    try:
        about = json.loads((folder / "about.json").read_bytes())
        if not isinstance(about, dict) or about.pop("checksum", None) != short_hash([folder.name, about]):
            return None
        if any(full_digest(folder / name, folder.parent) != about["sha256"][name] for name in arrays):
            return None
    except (OSError, ValueError, RecursionError):
        return None
    return about


def _open(folder: Path, dtypes: dict[str, np.dtype]) -> CacheEntry | None:
    about = _whole_about(folder, dtypes)
    if about is None:
        return None
    arrays = {
        # Slicing a plain array is many times quicker than slicing a memmap.
        name: np.asarray(np.memmap(folder / name, dtype, "r")) if about["bytes"][name] else np.empty(0, dtype)
        for name, dtype in dtypes.items()
    }
    return CacheEntry(
        tokens=arrays["tokens"],
        labelled=arrays["labelled"],
        index=arrays["index"],
        fields=arrays.get("fields"),
        optional_fields=arrays.get("optional_fields"),
        token_fields=arrays.get("token_fields"),
        groups=arrays.get("groups"),
        digest=about["digest"],
        skipped=about["skipped"],
        notes=about.get("notes", {}),
    )


def _build(folder: Path, reader: Reader, shape: Shape, encoder: Encoder, progress: Progress) -> None:
    if folder.is_file():
        folder.unlink()
    for remains in filter(Path.is_dir, folder.parent.glob(f"*{folder.name}*")):
        shutil.rmtree(remains)
    with atomic.drafted(folder) as draft:
        draft.mkdir()
        notes = Notes(reader.files)
        digest = _write_arrays(draft, reader, shape, encoder, notes, progress)
        sizes = {name: (draft / name).stat().st_size for name in _arrays(shape.extras)}
        about: dict[str, Any] = {
            "version": VERSION,
            "files": reader.files,
            "digest": digest,
            "skipped": +reader.skipped,
            "notes": notes.counts,
            "bytes": sizes,
        }
        about["sha256"] = {name: compute_digest(draft / name) for name in sizes}
        (draft / "about.json").write_text(json.dumps(about | {"checksum": short_hash([folder.name, about])}))


def _write_arrays(
    draft: Path, reader: Reader, shape: Shape, encoder: Encoder, notes: Notes, progress: Progress
) -> str:
    digest, extras, dtypes = hashlib.sha256(), shape.extras, _arrays(shape.extras)
    if extras.fields or extras.token_fields:
        digest.update(ascii((extras.fields, extras.token_fields)).encode())
    rows = start = 0
    last_group = None
    reader.skipped.clear()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((draft / name).open("wb")) for name in dtypes}
        for number in range(reader.files_in_use):
            for row, tokens, labelled in encoder.encode(reader.rows_of(number), shape, notes):
                entry = np.array((start, len(tokens), np.count_nonzero(labelled), number, row.line), _ENTRY)
                fields = _field_records(row, len(tokens), extras, dtypes)
                for name, array in (
                    {"tokens": tokens, "labelled": labelled, "index": entry} | fields
                ).items():
                    files[name].write(array.tobytes())
                digest.update(len(tokens).to_bytes(8, "little") + tokens.tobytes() + labelled.tobytes())
                for array in fields.values():
                    digest.update(array.tobytes())
                if extras.optional_fields:
                    given = extras.optional_fields_of(row)
                    values = [given.get(name, 0.0) for name in extras.optional_fields]
                    files["optional_fields"].write(np.array(values, "<f8").tobytes())
                    digest.update(ascii(given).encode() if given else b"")
                if (group := extras.group_of(row)) is not None:
                    files["groups"].write(group.to_bytes(8, "little"))
                    # Only where groups begin matters, and not what they or their files are called.
                    digest.update(bytes([group != last_group]))
                    last_group = group
                rows, start = rows + 1, start + len(tokens)
                if rows % 1000 == 0:
                    progress(rows, reader.share_read(number))
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()


def _field_records(
    row: Row, tokens: int, extras: ExtraColumns, dtypes: dict[str, np.dtype]
) -> dict[str, np.ndarray]:
    records = {}
    if extras.fields:
        records["fields"] = np.array(tuple(extras.fields_of(row).values()), dtypes["fields"])
    if extras.token_fields:
        records["token_fields"] = np.empty(tokens, dtypes["token_fields"])
        for name, values in extras.token_fields_of(row, tokens).items():
            records["token_fields"][name] = values
    return records
