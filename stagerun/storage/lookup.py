"""Finds the storage that a place is in."""

from typing import Any

from stagerun.common.errors import JobError
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.storage import BucketStorage
from stagerun.storage.interface import Storage
from stagerun.storage.local import LocalStorage
from stagerun.storage.places import Place

_LOCAL, _BUCKETS = LocalStorage(), BucketStorage()


def storage_of(place: Place) -> Storage[Any]:
    return _BUCKETS if isinstance(place, BucketPath) else _LOCAL


def write_file(path: Place, data: bytes) -> None:
    """Atomically. Several processes may write the same file at once, if no two are ranks of one job."""
    # In a bucket this also refuses a mistyped bucket's name, which some servers would create for a put.
    if path.is_dir():
        raise JobError(f"{path} is a folder. Name a file.")
    storage_of(path).write(path, data)


def write_text(path: Place, text: str) -> None:
    storage_of(path).write(path, text.encode())
