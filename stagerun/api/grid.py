"""The points of a sweep, and their run folders."""

import hashlib
import itertools
import os
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from stagerun.api.keywords import flattened
from stagerun.common.errors import JobError
from stagerun.spec.job import Job, changes, flatten
from stagerun.storage.bucket.path import BucketPath
from stagerun.store.folder import RunFolder


def points(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    axes = {}
    for key, values in flattened(grid):
        listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        listed = list(map(_plain, listed))
        if not listed or not all(isinstance(it, str | int | float | list | tuple | None) for it in listed):
            raise JobError(f"The grid's {key} must be a list of texts or numbers, such as [1e-4, 3e-4].")
        if len(set(map(str, listed))) < len(listed):
            raise JobError(f"The grid's {key} has a value twice. Remove one.")
        axes[key] = listed
    if not axes:
        raise JobError("The grid has no keys. Write it like {'train.lr': [1e-4, 3e-4]}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _plain(value: Any) -> Any:
    if isinstance(value, BucketPath):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value


def folder_name(point: Mapping[str, Any]) -> str:
    name = ",".join(f"{key}={urllib.parse.quote(str(point[key]), safe='')}" for key in sorted(point))
    return name if len(name) <= 200 else f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def has_finished(job: Job) -> bool:
    """With any key changed, the workers decide what is left to do."""
    record = RunFolder(job.out).earlier_run()
    finished = record and (record.finished_steps or record.results_bytes)
    return bool(record and finished and not changes(record.keys, record.resolved.filled(flatten(job))))
