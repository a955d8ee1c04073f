"""Digests of files: of every byte, or of a few sampled blocks."""

import contextlib
import functools
import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple, Self

from filelock import SoftFileLease

_BLOCKS, _BLOCK_BYTES = 256, 2**14
WHOLLY_SAMPLED_BYTES = _BLOCKS * _BLOCK_BYTES
_REMEMBERED_FROM_BYTES = 2**26
_LEASE_SECONDS = 20
_HASHING_THREADS = 8


class Stamp(NamedTuple):
    """Any write changes it, even one that puts the modification time back. So do `touch` and `chmod`."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: str | Path | int) -> Self:
        stat = os.stat(file)
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def lease(path: Path) -> SoftFileLease:
    """Lets one process make `path` while the others wait. It lapses if its holder dies."""
    return SoftFileLease(path.with_suffix(".lock"), lease_duration=_LEASE_SECONDS, heartbeat_interval=1)


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def hash_samples(file: IO[bytes]) -> str:
    """Of the size and of evenly spaced blocks, which cover all of a file up to 4 MB."""
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
        file.seek(offset)
        digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def hash_all(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def sampled_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hash_samples(file)


def full_digest(path: Path, cache: Path) -> str:
    """The SHA-256. A large file is hashed by one process, and not again while it stays untouched."""
    stamp = Stamp.of(path)
    if stamp.size < _REMEMBERED_FROM_BYTES:
        return compute_digest(path)
    return _remembered(path, stamp, cache)


def full_digests(paths: list[Path], cache: Path) -> list[str]:
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return list(threads.map(lambda path: full_digest(path, cache), paths))


def compute_digest(path: Path) -> str:
    """The SHA-256, without the cache."""
    with path.open("rb") as file:
        return hash_all(file)


@functools.cache
def _remembered(path: Path, stamp: Stamp, cache: Path) -> str:
    note = cache / f"{short_hash([str(path), *stamp])}.sha256"
    digest = _read_note(note)
    if digest:
        return digest
    # A cache that cannot be written to only costs time.
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        with lease(note):
            digest = _read_note(note)
            if not digest:
                digest = compute_digest(path)
                note.write_text(digest)
    return digest or compute_digest(path)


def _read_note(note: Path) -> str | None:
    try:
        text = note.read_text(errors="replace")
    except OSError:
        return None
    return text if re.fullmatch("[0-9a-f]{64}", text) else None
