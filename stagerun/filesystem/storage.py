"""Gives each place its storage."""

from typing import Any

from stagerun.filesystem.bucket.path import BucketPath
from stagerun.filesystem.bucket.storage import BucketStorage
from stagerun.filesystem.interface import Storage
from stagerun.filesystem.local import LocalStorage
from stagerun.filesystem.places import Place

_LOCAL, _BUCKETS = LocalStorage(), BucketStorage()


def storage_of(place: Place) -> Storage[Any]:
    return _BUCKETS if isinstance(place, BucketPath) else _LOCAL


def write_text(path: Place, text: str) -> None:
    storage_of(path).write(path, text.encode())
