"""Checks of a job's data that need no tokenizer."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Collection
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.read.batch_file import endpoint_of
from stagerun.data.read.files import find_files, is_hub_name
from stagerun.data.read.requests import body_of
from stagerun.data.read.rows import Reader
from stagerun.data.row_format import RowFormat
from stagerun.preflight.hub import ask_the_hub
from stagerun.spec.job import Data, Job, Kind, changes, flatten, unflatten
from stagerun.spec.keys.data import SHAPE_KEYS
from stagerun.storage.places import place
from stagerun.store.folder import RunFolder
from stagerun.tasks.registry import TASKS

# These bounds keep submission quick. The workers check the rest before they load weights.
_ROWS_CHECKED, _ROWS_COMPARED = 2000, 20
_READING_SECONDS = 0.5
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def check_data(job: Job, data: Data, kind: Kind, path: str, held_out: bool, has_tower: bool) -> None:
    if is_hub_name(path):
        from huggingface_hub import auth_check

        denial = f"The data {path!r} is neither a file or folder here, nor a data set on the hub."
        ask_the_hub(lambda: auth_check(path, repo_type="dataset"), denial, path, "dataset")
        return
    files = find_files(path, data, held_out).paths
    if job.code.model:
        return
    row_format = job.task(kind).row_format()
    reader, shape = row_format.open(files, data, row_format.extras(kind, has_tower).of_set(data.images))
    deadline = time.monotonic() + _READING_SECONDS
    for row in itertools.islice(reader.rows(), _ROWS_CHECKED):
        row_format.check_row(row, shape, data)
        if time.monotonic() > deadline:
            break
    row_format.check_set(path, reader, shape)


def with_task_of_data(job: Job, kind: Kind, given: Collection[str], sees: Callable[[str], Any]) -> Job:
    """Unless infer.task is set, a batch file gets the task that answers its first request."""
    path = job.data.path
    if (
        kind != "infer"
        or "infer.task" in given
        or not path
        or job.code.task
        or is_hub_name(path)
        or not sees(path)
    ):
        return job
    # Whatever is wrong with the data, its own check reports.
    with contextlib.suppress(JobError, OSError):
        row = Reader(find_files(path, job.data).paths, job.data, []).first()
        for name, task in TASKS[kind].items():
            if body_of(row) and endpoint_of(row) in task.endpoints:
                return job.with_keys({"infer.task": name})
    return job


def check_same_rows(job: Job, kind: Kind, sees: Callable[[str], bool]) -> None:
    """Such a key may change on a resume if the rows stay the same, as when a column has another name."""
    folder = RunFolder(job.out)
    if not (earlier := folder.earlier_run()) or job.code.model or job.code.data:
        return
    changed = changes(earlier.keys, flatten(job))
    clues = [changed[key] for name in (*SHAPE_KEYS, "chat", "mix") if (key := f"data.{name}") in changed]
    if not clues:
        return
    before, began = unflatten(earlier.keys).data.sets(), (folder.path / "run.json").stat().st_mtime
    for name, data in job.data.sets().items():
        if (
            name in before
            and sees(data.path)
            and _give_other_rows(before[name], data, job.task(kind).row_format(), began)
        ):
            raise JobError(
                f"{folder.path} holds another run: the data's content differs ({'; '.join(clues)}). "
                "Undo that to carry on, or choose another --out."
            )


def _give_other_rows(before: Data, now: Data, row_format: RowFormat, last_run: float) -> bool:
    """True only where that is certain. The workers compare the tokens."""
    if before.path != now.path:
        return False
    if is_hub_name(now.path):
        # Its rows are out of reach here. But they are one commit's, so other templates give other rows.
        old, new = _templates(before), _templates(now)
        return bool(old) and old.keys() == new.keys() and (old, before.chat) != (new, now.chat)
    files = find_files(now.path, now).paths
    if any(place(file).stat().st_mtime > last_run for file in files):
        return False
    with contextlib.suppress(JobError):
        old_rows, new_rows = (_first_rows(files, data, row_format) for data in (before, now))
        return any(old != new for old, new in zip(old_rows, new_rows, strict=False))
    return False


def _templates(data: Data) -> dict[str, str]:
    """A column is the same with braces and without."""
    given = {key: text for key in ("text", "prompt", "completion") if (text := getattr(data, key))}
    return {key: re.sub(r"^\{([^{}]+)\}$", r"\1", text).lower() for key, text in given.items()}


def _first_rows(files: list[str], data: Data, row_format: RowFormat) -> list[Any]:
    """Tokens cannot be compared with texts, so they give none."""
    reader, shape = row_format.open(files, data)
    return (
        []
        if shape.kind == "tokens"
        else list(map(shape.read, itertools.islice(reader.rows(), _ROWS_COMPARED)))
    )


def check_template(text: str) -> None:
    import jinja2

    try:
        # transformers adds the tags that mark the assistant's text.
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", text))
    except jinja2.TemplateSyntaxError as error:
        raise JobError(f"data.chat_template, line {error.lineno}: {error.message}") from None
