"""Writes and deletes objects so that a job which has lost its lease cannot harm its successor's.

Confirming the lease first is not enough: the process may be paused, or its request delayed, for any time.
So the server must be able to refuse each request that arrives late.
"""

import contextlib
import io
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from stagerun.storage import lock
from stagerun.storage.bucket.client import PARALLEL_REQUESTS, PART_BYTES, Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.retries import Changed
from stagerun.storage.transaction import MANIFEST

MARKERS = (
    "model.safetensors.index.json",
    "README.md",
    "adapter_config.json",
    "config.json",
    ".origin.json",
    MANIFEST,
)
"""Readers go by these, so they are written last, in this order, and removed first."""
TOMBSTONE = b"removed\n"
_HAS_JOB_TAG = re.compile(r"[-_][0-9a-f]{8}[._]")


def upload(path: BucketPath, file: IO[bytes]) -> Stat:
    """A small object is put only if it is still as it was before the lease was confirmed.

    A large one's multipart upload begins before that, and a job that takes the lease over aborts it.
    """
    size = file.seek(0, io.SEEK_END)
    if size > PART_BYTES:
        return path.bucket.put_in_parts(path.key, file, size, lock.confirm)
    file.seek(0)
    data = file.read()
    while True:
        current = path.bucket.stat(path.key)
        lock.confirm()
        with contextlib.suppress(Changed):
            return path.bucket.put_if(path.key, data, current)


def remove_files(folder: BucketPath, names: Iterable[str]) -> None:
    """Names with a job's tag are never written again, so a late delete of those is harmless."""
    names = set(names)
    tagged = set(filter(_HAS_JOB_TAG.search, names))
    for name in filter(names.__contains__, reversed(MARKERS)):
        remove_file(folder / name)
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
        list(threads.map(remove_file, [folder / name for name in names - {*MARKERS, *tagged}]))
    folder.bucket.delete([(folder / name).key for name in tagged], lock.confirm)


def remove_file(path: BucketPath) -> None:
    """Deletes one version of the object, and never one that a later job has written under its name.

    On S3 a version is known by its content, and a later job may well write the same bytes again. So the
    object first becomes a tombstone, by an upload that such a job aborts, and only a tombstone is deleted.
    """
    if path.scheme == "s3":
        doomed = path.bucket.put_in_parts(path.key, io.BytesIO(TOMBSTONE), len(TOMBSTONE), lock.confirm)
    elif current := path.bucket.stat(path.key):
        lock.confirm()
        doomed = current
    else:
        return
    path.bucket.delete_if(path.key, doomed)
