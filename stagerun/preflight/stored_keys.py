"""The keys that a job takes from the run in its folder, or from its model, before it is checked."""

import contextlib
from collections.abc import Callable
from typing import Any

from stagerun.preflight.data import with_task_of_data
from stagerun.preflight.hub import file_from_hub
from stagerun.spec.job import Job, Kind, flatten
from stagerun.spec.load import Command
from stagerun.spec.model_format import with_model_format
from stagerun.spec.resuming import with_kept_keys
from stagerun.storage.places import Place, is_absolute, local_path, place
from stagerun.storage.retries import Denied, NoAccess
from stagerun.store.folder import RunFolder

_SUBJECTS = ("model.name", "data.path", "data.mix", "code.data")


def _stored_keys(job: Job) -> dict[str, Any]:
    """Of the run in the job's folder, if there is one. The check of that folder reports any fault in it."""
    with contextlib.suppress(OSError):
        if earlier := RunFolder(job.out).earlier_run():
            return earlier.keys
    return {}


def keys_of_own_run(command: Command) -> dict[str, Any]:
    """Those of the run that the command would resume, for a command that only looks at a job.

    If it names no folder, the default one may hold a run of other data or another model. That does not count.
    """
    try:
        keys, stored = flatten(command.job), _stored_keys(command.job)
    except (NoAccess, Denied):
        # A cluster's job file may name a bucket that this machine cannot read.
        return {}
    is_own = "out" in command.given or all(keys[key] == stored.get(key) for key in _SUBJECTS)
    return stored if is_own else {}


def as_resumed(command: Command) -> Job:
    """With the keys that it keeps from the run in its folder, if there is one."""
    job, given = command
    return with_kept_keys(job, given, stored) if (stored := _stored_keys(job)) else job


def as_resumed_on_disk(kind: Kind, command: Command) -> Job:
    """For a caller that does not yet know whether it can reach a bucket."""
    command = command._replace(job=with_task_of_data(command.job, kind, command.given, local_path))
    return as_resumed(command) if local_path(command.job.out) else command.job


def as_run(command: Command, kind: Kind, sees: Callable[[str], bool] = lambda path: True) -> Job:
    """With the keys that it keeps from its run, or else takes from its data and its model."""
    job, given = command
    if sees(job.out) and (stored := _stored_keys(job)):
        return with_kept_keys(job, given, stored)
    job = with_task_of_data(job, kind, given, sees)
    if not (job.model.name and sees(job.model.name)):
        return job

    def find(name: str, revision: str | None, file: str) -> Place | None:
        if not is_absolute(name):
            return file_from_hub(name, revision, file)
        return path if sees(name) and (path := place(name) / file).is_file() else None

    return with_model_format(job, kind, given, find)
