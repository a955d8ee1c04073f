"""Runs a task's `finalize`, which takes a local folder wherever the run folder is."""

import tempfile
from pathlib import Path

from stagerun.protocols import Task
from stagerun.storage import downloads, lock
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.uploads import upload
from stagerun.storage.digests import Stamp
from stagerun.store.folder import RunFolder


def finalize(task: Task, folder: RunFolder) -> None:
    if not isinstance(folder.path, BucketPath):
        lock.confirm()
        task.finalize(folder.path)
    elif getattr(task.finalize, "__func__", None) is not Task.finalize:
        with tempfile.TemporaryDirectory(dir=downloads.scratch()) as scratch:
            _finalize_a_copy(task, folder, folder.path, Path(scratch))


def _finalize_a_copy(task: Task, folder: RunFolder, bucket: BucketPath, copy: Path) -> None:
    left_out = (".", f"{folder.checkpoints.name}/", f"{folder.initial_model.name}/")
    for name, stat in bucket.files().items():
        if not name.startswith(left_out):
            downloads.download(bucket / name, stat, copy / name)
    before = _stamps(copy)
    task.finalize(copy)
    after = _stamps(copy)
    for name in before.keys() - after.keys():
        folder.storage.remove(bucket / name)
    for name, stamp in after.items():
        if stamp != before.get(name):
            with (copy / name).open("rb") as file:
                upload(bucket / name, file)


def _stamps(folder: Path) -> dict[str, Stamp]:
    return {it.relative_to(folder).as_posix(): Stamp.of(it) for it in folder.rglob("*") if it.is_file()}
