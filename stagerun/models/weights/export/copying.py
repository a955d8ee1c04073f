"""Copies a source's small files into an export, and edits those that are JSON."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.storage.hub import Repo

PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_USUAL_NAMES = ("tokenizer.model", "LICENSE", *PROCESSOR_CONFIGS)


def file_names(repo: Repo) -> list[str]:
    if repo.listing is not None:
        return sorted(repo.listing)
    at_hand = os.listdir((repo.find("config.json") or repo.get("adapter_config.json")).parent)
    # Some mirrors of the hub list no files.
    return sorted({*at_hand, *_USUAL_NAMES})


def copy_file(repo: Repo, name: str, folder: Path) -> None:
    try:
        if not (folder / name).exists() and (file := repo.find(name)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    except (JobError, PermissionError) as error:
        # Do not lose the export over this file, which can be copied later.
        print(f"Warning: the export lacks {name}. {error}", file=sys.stderr)


@contextlib.contextmanager
def editing(file: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's content, and rewrites the file only if the content was changed."""
    before = file.read_bytes() if file.exists() else b"{}"
    yield (content := json.loads(before))
    if content != json.loads(before):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
