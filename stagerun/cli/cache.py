"""`stagerun cache`: shows the tokenized data sets that are kept, and removes those that are not in use."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stagerun.cli.runs import print_table
from stagerun.report.status import duration
from stagerun.storage import atomic, downloads
from stagerun.telemetry.console import printable

# An entry, a draft of one that a killed job left, or the rows that code.data gave.
_OURS = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.\w+|provided-[0-9a-f]{16}\.jsonl|features-[0-9a-f]{32}")
_LEAST_AGE_OF_A_DRAFT = 3600


class _Entry(NamedTuple):
    used: float
    path: Path
    size: int
    what: str


def show_cache(folder: Path, prune_days: float | None) -> None:
    entries = sorted([*_entries(folder), *_entries(folder / downloads.FOLDER)])
    if prune_days is not None:
        unused = [it for it in entries if _is_unused(it, prune_days)]
        for entry in unused:
            # A job finds out that an entry is not whole, and makes it again.
            atomic.remove_draft(entry.path)
        removed = [it for it in unused if not it.path.exists()]
        freed = _size(sum(it.size for it in removed))
        print(f"Removed {len(removed):,} of {len(entries):,} entries, and freed {freed}.")
        entries = [it for it in entries if it not in removed]
    if entries:
        now = time.time()
        rows = [[_size(it.size), f"{duration(now - it.used)} ago", printable(it.what)] for it in entries]
        print_table([["SIZE", "LAST USED", "DATA"], *rows])
    tokens = _size(sum(it.size for it in entries if it.path.parent == folder))
    compiled = _size(_bytes_in(folder / "compiled"))
    copied = sum(it.size for it in entries if it.path.parent != folder)
    copies = f"{_size(copied)} of copies from buckets, " if copied else ""
    print(f"{folder} holds {tokens} of tokens, {copies}and {compiled} of compiled code.")


def _entries(folder: Path) -> Iterator[_Entry]:
    for path in folder.iterdir() if folder.is_dir() else ():
        if _OURS.fullmatch(path.name):
            # A job may publish or replace it meanwhile.
            with contextlib.suppress(FileNotFoundError):
                yield _Entry(_last_use(path), path, _bytes_in(path), _content_of(path))


def _last_use(path: Path) -> float:
    """A folder's own time does not change when a file in it grows."""
    return max(os.path.getmtime(it) for it in (path, *path.rglob("*")))


def _is_unused(entry: _Entry, days: float) -> bool:
    least = _LEAST_AGE_OF_A_DRAFT if entry.path.name.startswith(".") else 0
    return time.time() - entry.used >= max(least, 86400 * days)


def _content_of(path: Path) -> str:
    if path.is_file():
        return "(rows from code.data)"
    if path.name.startswith("features-"):
        return "(features of images)"
    if (path / downloads.SOURCE).is_file():
        return f"(a copy of {(path / downloads.SOURCE).read_text(encoding='utf-8')})"
    try:
        about = json.loads((path / "about.json").read_bytes())
        first, *others = about["files"]
        more = f" and {len(others):,} more" if others else ""
        return f"{first}{more}: {about['bytes']['labelled']:,} tokens"
    except (OSError, ValueError, KeyError, TypeError):
        return "(not whole)"


def _bytes_in(path: Path) -> int:
    return sum(it.stat().st_size for it in (path, *path.rglob("*")) if it.is_file())


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GB" if count >= 2**30 else f"{count / 2**20:,.1f} MB"
