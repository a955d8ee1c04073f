"""Tokenizes a data set once, into files that any number of ranks then map."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.encode.encoder import Encoded, Encoder
from stagerun.data.encode.notes import Notes
from stagerun.data.encode.pool import encode_in_pool
from stagerun.data.images import stored as stored_images
from stagerun.data.images.stored import ImageWriter, StoredImages
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.rows import Reader
from stagerun.data.read.shapes import Shape
from stagerun.storage import atomic
from stagerun.storage.digests import compute_digest, full_digest, lease, short_hash

VERSION = 1
"""Of an entry's files. It is part of the key, so an entry in another form is never opened."""
_INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("labels", "<i4"), ("file", "<i4"), ("line", "<i8")])
_REQUEST_INDEX = np.dtype([("start", "<i8"), ("end", "<i8"), ("max_new_tokens", "<i4")])

Progress = Callable[[int, float], None]
"""Gets the rows done, and their share of all."""


@dataclass(frozen=True)
class CacheEntry:
    digest: str
    """Of the tokens, labels and extras alone, so it outlasts saving the same rows in another way."""
    input_digest: str
    """Of the files' every byte, and of the keys that make rows of them."""
    tokenizer_digest: str
    skipped: dict[str, int]
    notes: dict[str, tuple[int, int, int]]
    tokens: np.ndarray
    labelled: np.ndarray
    index: np.ndarray
    fields: np.ndarray | None = None
    """A record for each row, with an entry for each field."""
    optional_fields: np.ndarray | None = None
    token_fields: np.ndarray | None = None
    """The same for each token."""
    groups: np.ndarray | None = None
    """For each row, the hash of its group's name."""
    requests: np.ndarray | None = None
    """Each row's `RowRequest` as JSON, end to end."""
    request_index: np.ndarray | None = None
    """For each row: where that lies, and the most new tokens that it asks for, or 0."""
    is_batch_file: bool = False
    images: StoredImages | None = None


def tokenized(reader: Reader, shape: Shape, encoder: Encoder, progress: Progress) -> CacheEntry:
    data, dtypes = reader.data, _dtypes(shape.extras, encoder)
    root = data.cache_folder()
    try:
        root.mkdir(parents=True, exist_ok=True)
        contents = [file.full_digest(root) for file in reader.data_files[: reader.files_in_use]]
        key = [VERSION, contents, reader.formats, data.quotes, repr(shape), encoder.digest]
        key += [repr(shape.extras), *([[data.limit, data.columns]] if data.limit or data.columns else [])]
        if shape.extras.images:
            # A relative path starts at its data file.
            key += [shape.extras.images, reader.files]
        folder = root / short_hash(key)
        if not (about := _about_if_whole(folder, dtypes)):
            with lease(folder):
                if not (about := _about_if_whole(folder, dtypes)):
                    _build(folder, reader, shape, encoder, progress)
                    about = _about_if_whole(folder, dtypes)
        if not about:
            raise JobError(f"The tokens in {folder} do not read back as they were written. Set data.cache.")
        arrays = {
            # Slicing a plain array is many times quicker than slicing a memmap.
            name: np.asarray(np.memmap(folder / name, it, "r")) if about["bytes"][name] else np.empty(0, it)
            for name, it in dtypes.items()
        }
    except OSError as error:
        raise JobError(f"Cannot tokenize into {root}: {error}. Free some space, or set data.cache.") from None
    # `stagerun cache` goes by this time. A cache may be another user's.
    with contextlib.suppress(OSError):
        os.utime(folder)
    read, images = [contents, reader.formats, data.quotes, data.columns, data.limit], None
    if encoder.processor:
        rows, index, embedded, _ = map(arrays.pop, stored_images.DTYPES)
        images = StoredImages(about["images"], rows, index, embedded)
        read += [about["images_digest"]] if images.total else []
    skipped, notes = about["skipped"], about.get("notes", {})
    return CacheEntry(
        about["digest"],
        short_hash(read),
        encoder.tokenizer_digest,
        skipped,
        notes,
        is_batch_file=shape.is_batch_file,
        images=images,
        **arrays,
    )


def _dtypes(extras: ExtraColumns, encoder: Encoder) -> dict[str, np.dtype]:
    """Of each of an entry's files, by its name."""
    dtypes: dict[str, np.dtype] = {"tokens": np.dtype("<i4"), "labelled": np.dtype(bool), "index": _INDEX}
    for file, number in (("fields", "<f8"), ("optional_fields", "<f8"), ("token_fields", "<f4")):
        if names := getattr(extras, file):
            dtypes[file] = np.dtype([(name, number) for name in names])
    if extras.endpoints:
        dtypes |= {"requests": np.dtype("u1"), "request_index": _REQUEST_INDEX}
    dtypes |= stored_images.DTYPES if encoder.processor else {}
    return dtypes | ({"groups": np.dtype("<u8")} if extras.group else {})


def _about_if_whole(folder: Path, dtypes: dict[str, np.dtype]) -> dict[str, Any] | None:
    """The entry's about.json. None if any of its files is missing, or is not as it was written."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        about = json.loads((folder / "about.json").read_bytes())
        is_sound = isinstance(about, dict) and about.pop("checksum", None) == short_hash([folder.name, about])
        if is_sound and all(full_digest(folder / it, folder.parent) == about["sha256"][it] for it in dtypes):
            return about if "image_files" not in dtypes or stored_images.are_untouched(folder) else None
    return None


def _build(folder: Path, reader: Reader, shape: Shape, encoder: Encoder, progress: Progress) -> None:
    if folder.is_file():
        folder.unlink()
    for remains in filter(Path.is_dir, folder.parent.glob(f"*{folder.name}*")):
        shutil.rmtree(remains)
    with atomic.drafted(folder) as draft:
        draft.mkdir()
        notes = Notes(reader.files)
        about: dict[str, Any] = {"version": VERSION, "files": reader.files}
        about |= _write_arrays(draft, reader, shape, encoder, notes, progress)
        about |= {"skipped": +reader.skipped, "notes": notes.counts}
        about["bytes"] = {name: (draft / name).stat().st_size for name in _dtypes(shape.extras, encoder)}
        about["sha256"] = {name: compute_digest(draft / name) for name in about["bytes"]}
        (draft / "about.json").write_text(json.dumps(about | {"checksum": short_hash([folder.name, about])}))


def _write_arrays(
    draft: Path, reader: Reader, shape: Shape, encoder: Encoder, notes: Notes, progress: Progress
) -> dict[str, Any]:
    """Returns their part of about.json. Stored runs hold its digest, so that recipe must not change."""
    digest, extras, dtypes = hashlib.sha256(), shape.extras, _dtypes(shape.extras, encoder)
    if extras.fields or extras.token_fields:
        digest.update(ascii((extras.fields, extras.token_fields)).encode())
    rows, start, last_group = 0, 0, None
    reader.skipped.clear()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((draft / name).open("wb")) for name in dtypes}
        images = ImageWriter(dict(files)) if encoder.processor else None
        for number in range(reader.files_in_use):
            for it in notes.counting(encode_in_pool(encoder, reader.rows_of(number), shape)):
                length = len(it.tokens)
                entry = (start, length, np.count_nonzero(it.labelled), number, it.row.line)
                files["index"].write(np.array(entry, _INDEX).tobytes())
                digest.update(length.to_bytes(8, "little"))
                for name, array in _arrays_of(it, extras, dtypes).items():
                    files[name].write(content := array.tobytes())
                    digest.update(content)
                if images:
                    digest.update(images.add(it.images))
                if extras.optional_fields:
                    given = extras.optional_fields_of(it.row)
                    values = [given.get(name, 0.0) for name in extras.optional_fields]
                    files["optional_fields"].write(np.array(values, "<f8").tobytes())
                    digest.update(ascii(given).encode() if given else b"")
                if (group := extras.group_of(it.row)) is not None:
                    files["groups"].write(group.to_bytes(8, "little"))
                    # Only where groups begin matters, and not what they or their files are called.
                    digest.update(bytes([group != last_group]))
                    last_group = group
                if extras.endpoints:
                    # The digest of the input covers these.
                    before = files["requests"].tell()
                    size = files["requests"].write(json.dumps(it.request, default=str).encode())
                    place = (before, before + size, it.request.sampling.get("max_new_tokens", 0))
                    files["request_index"].write(np.array(place, _REQUEST_INDEX).tobytes())
                rows, start = rows + 1, start + length
                if rows % (100 if images else 1000) == 0:
                    progress(rows, reader.share_read(number))
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    return {"digest": digest.hexdigest()} | (images.about if images else {})


def _arrays_of(encoded: Encoded, extras: ExtraColumns, dtypes: dict[str, np.dtype]) -> dict[str, np.ndarray]:
    arrays = {"tokens": encoded.tokens, "labelled": encoded.labelled}
    if extras.fields:
        arrays["fields"] = np.array(tuple(extras.fields_of(encoded.row).values()), dtypes["fields"])
    if extras.token_fields:
        columns = extras.token_fields_of(encoded.row, len(encoded.tokens))
        arrays["token_fields"] = np.column_stack(list(columns.values()))
    return arrays
