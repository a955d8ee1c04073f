"""Gives each place its storage."""

from typing import Any

from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.storage import BucketStorage
from stagerun.storage.interface import Storage
from stagerun.storage.local import LocalStorage
from stagerun.storage.places import Place

_LOCAL, _BUCKETS = LocalStorage(), BucketStorage()


def storage_of(place: Place) -> Storage[Any]:
    return _BUCKETS if isinstance(place, BucketPath) else _LOCAL


def write_text(path: Place, text: str) -> None:
    storage_of(path).write(path, text.encode())
