"""Rows that the user's code gives to a language model. They go into a file, and from there the usual way."""

import filecmp
import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.protocols import DataProvider
from stagerun.spec.job import Job
from stagerun.storage.digests import lease


def with_provided_rows(job: Job, provider: DataProvider, training: bool) -> Job:
    folder = job.data.cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    paths = {"path": _write(provider("train" if training else "infer") or (), folder), "format": "json"}
    if training and (held_out := provider("eval")) is not None:
        paths["eval_path"] = _write(held_out, folder)
    return job.model_copy(update={"data": job.data.model_copy(update=paths)})


def _write(rows: Iterable[Any], folder: Path) -> str:
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch) / "rows"
        with draft.open("wb") as file:
            for number, row in enumerate(rows):
                if not isinstance(row, Mapping):
                    raise JobError(f"Row {number} of code.data is a {type(row).__name__}. It must be a dict.")
                line = json.dumps(
                    dict(row), default=lambda it: it.tolist() if hasattr(it, "tolist") else str(it)
                )
                digest.update(data := line.encode() + b"\n")
                file.write(data)
        path = folder / f"provided-{digest.hexdigest()[:16]}.jsonl"
        with lease(path):
            # Other ranks may be reading it already, and would take a fresh copy for a change.
            if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                draft.replace(path)
        return str(path)
