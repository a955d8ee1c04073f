"""Runs a list of rows as a pipeline job, in a folder that is named after them. So the same list resumes."""

import hashlib
import json
import sys
from collections.abc import Mapping
from typing import Any

from stagerun.api import Launcher
from stagerun.common.errors import JobError
from stagerun.spec.job import KEYS, on_resume
from stagerun.storage.digests import short_hash
from stagerun.storage.lookup import write_file
from stagerun.storage.places import absolute, place


class Jobs:
    def __init__(self, launcher: Launcher, out: str, keys: Mapping[str, Any], model_digest: str) -> None:
        self._launcher, self._out, self._keys = launcher, place(absolute(out)), keys
        self._model_digest = model_digest

    def run(self, name: str, rows: list[Any], own_keys: Mapping[str, Any]) -> list[dict[str, Any]]:
        """A result for each row. The user's keys win over `own_keys`."""
        if not rows:
            return []
        keys, text = {**own_keys, **self._keys}, "".join(json.dumps(row) + "\n" for row in rows).encode()
        # Keys of the layout or the time are left out, so that a job can resume with others.
        identity = {
            key: it
            for key, it in sorted(keys.items())
            if key not in KEYS or on_resume(key, "infer") != "free"
        }
        stem = f"{name}-{short_hash([identity, self._model_digest, hashlib.sha256(text).hexdigest()])[:12]}"
        if not (data := self._out / f"{stem}.jsonl").exists():
            write_file(data, text)
        handle = self._launcher.infer(**keys | {"data.path": str(data), "out": str(self._out / stem)})
        print(f"{len(rows):,} requests run as {handle.id}, in {handle.out}", file=sys.stderr)
        for line in handle.logs(follow=True):
            print(line, file=sys.stderr, flush=True)
        results = handle.results()
        if failed := next((it for it in results if "error" in it), None):
            raise JobError(f"{data}, line {failed['row'] + 1}: {failed['error']}")
        return results
