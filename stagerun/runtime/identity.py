"""Tells whether a run's rows are still the same, where its record has no digest of their bytes."""

import json
from typing import Any

from stagerun.common.errors import JobError
from stagerun.runtime.backends.base import AnyFeed
from stagerun.storage.places import is_absolute, place
from stagerun.store.attempts import read_attempts
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.results.lines import as_stored

# A run folder and its data that are copied together get nearly the same time.
_SPARE_SECONDS = 1


def require_untouched(feed: AnyFeed, folder: RunFolder) -> None:
    """For training whose tokens differ. If the files are as they were, the cause is an upgrade."""
    began = folder.record_file.stat().st_mtime + _SPARE_SECONDS
    # A file on the hub is held at its commit.
    for file in (it for it in feed.files if is_absolute(it) or "://" not in it):
        if place(file).stat().st_mtime > began:
            raise JobError(
                f"{folder.path} holds another run: the data's content differs, and {file} was written after "
                f"the run last started. If it holds the same rows, `touch {folder.record_file}` to carry on. "
                "Otherwise choose another --out."
            )


def require_rows_of_results(feed: AnyFeed, folder: RunFolder) -> None:
    """For inference, whose results repeat their rows."""
    refusal = f"{folder.path} holds another run: the data's content differs"
    advice = "Undo that to carry on, or choose another --out."
    done = 0
    for done, (result, row) in enumerate(zip(read_lines(folder.results), feed.inputs(), strict=False), 1):
        if result.get("row") == done - 1 and _canonical(result["input"]) != _canonical(as_stored(row)):
            raise JobError(f"{refusal}, first in row {done:,}. {advice}")
    attempts, record = read_attempts(folder.attempts), folder.read_record()
    total = attempts[-1].total if attempts else done if record and record.results_bytes else feed.row_count
    if total != feed.row_count:
        raise JobError(f"{refusal}. It had {total:,} rows, and has {feed.row_count:,}. {advice}")


def _canonical(value: Any) -> str:
    """A null field is the same as none."""
    text = json.dumps(value)
    return json.dumps(json.loads(text, object_pairs_hook=lambda all: [it for it in all if it[1] is not None]))
