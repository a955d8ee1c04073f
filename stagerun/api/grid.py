"""The points of a sweep, and their run folders."""

import hashlib
import itertools
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from stagerun.api.keywords import flattened, path_as_text
from stagerun.common.errors import JobError
from stagerun.spec.job import Job, changes, flatten
from stagerun.store.folder import RunFolder


def points(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    axes = {}
    for key, values in flattened(grid):
        listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        # `item` turns one of numpy's numbers into Python's.
        listed = [it.item() if hasattr(it, "item") else path_as_text(it) for it in listed]
        if not listed or not all(isinstance(it, str | int | float | list | tuple | None) for it in listed):
            raise JobError(f"The grid's {key} must be a list of texts or numbers, such as [1e-4, 3e-4].")
        if len(set(map(str, listed))) < len(listed):
            raise JobError(f"The grid's {key} has a value twice. Remove one.")
        axes[key] = listed
    if not axes:
        raise JobError("The grid has no keys. Write it like {'train.lr': [1e-4, 3e-4]}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def folder_name(point: Mapping[str, Any]) -> str:
    name = ",".join(f"{key}={urllib.parse.quote(str(point[key]), safe='')}" for key in sorted(point))
    return name if len(name) <= 200 else f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def has_finished(job: Job) -> bool:
    """False if any key has changed. The workers then decide what is left to do."""
    record = RunFolder(job.out).earlier_run()
    finished = record and (record.finished_steps or record.results_bytes)
    return bool(record and finished and not changes(record.keys, record.resolved.filled(flatten(job))))
