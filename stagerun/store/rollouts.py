"""rollouts/step-N.jsonl: the completions that a step of reinforcement learning sampled, a line for each."""

import json
import re
from collections.abc import Iterable
from typing import Any

from stagerun.common.errors import require_version
from stagerun.storage.lookup import storage_of, write_text
from stagerun.storage.places import Place
from stagerun.store.folder import RunFolder, read_lines

VERSION = 2
"""Version 1 lacks `mask` and `messages`: all its tokens were sampled."""


def write_rollouts(folder: RunFolder, step: int, lines: Iterable[dict[str, Any]], keep: int) -> None:
    text = (
        "".join(json.dumps(line | {"version": VERSION}, default=str) + "\n" for line in lines) if keep else ""
    )

    def write() -> None:
        if keep:
            write_text(folder.rollouts / f"step-{step}.jsonl", text)
        _remove(path for number, path in _files(folder).items() if number <= step - keep)

    folder.storage.later(write, len(text))


def rewind_rollouts(folder: RunFolder, step: int) -> None:
    """Removes those of later steps, which a resumed run samples again."""
    _remove(path for number, path in _files(folder).items() if number > step)


def newest_rollouts(folder: RunFolder) -> tuple[int, list[dict[str, Any]]]:
    """With their step."""
    if not (files := _files(folder)):
        return 0, []
    lines = list(read_lines(path := files[max(files)]))
    for line in lines[:1]:
        require_version(line["version"], VERSION, path)
    return max(files), lines


def _files(folder: RunFolder) -> dict[int, Place]:
    named = ((re.fullmatch(r"step-(\d+)\.jsonl", path.name), path) for path in folder.rollouts.glob("*"))
    return {int(name[1]): path for name, path in named if name}


def _remove(paths: Iterable[Place]) -> None:
    for path in paths:
        storage_of(path).remove(path)
