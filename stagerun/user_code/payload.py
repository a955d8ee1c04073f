"""A folder that carries Python objects, and a notebook's files, to the workers, and return values back."""

import functools
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from stagerun.common.environment import PAYLOAD, WORKSPACE
from stagerun.common.errors import JobError, require_version
from stagerun.storage.lookup import storage_of, write_file
from stagerun.storage.places import Place, place

VERSION = 1
PREFIX = "(sent from Python) "
"""In a key, before the name of an object in the payload."""


@dataclass(frozen=True)
class Payload:
    folder: Place

    def put(self, name: str, value: Any) -> None:
        """sys.path is stored too, because a function may refer to modules that are found only on it."""
        head = {"version": VERSION, "python": sys.version_info[:2], "path": sys.path}
        write_file(self._file(name), pickle.dumps(head) + cloudpickle.dumps(value))

    def has(self, name: str) -> bool:
        return self._file(name).exists()

    def get(self, name: str, with_path: bool = False) -> Any:
        with self._file(name).open("rb") as file:
            head = pickle.load(file)
            require_version(head["version"], VERSION, self.folder)
            if with_path:
                if head["python"] != sys.version_info[:2]:
                    theirs, ours = (".".join(map(str, it[:2])) for it in (head["python"], sys.version_info))
                    raise JobError(f"Code sent from Python {theirs} cannot run on {ours}. Use one version.")
                sys.path += [entry for entry in head["path"] if entry not in sys.path]
            return pickle.load(file)

    def _file(self, name: str) -> Place:
        return self.folder / f"{name}.pickle"


@functools.cache
def workspace() -> Path | None:
    """A worker's copy of the notebook's files. The first call also puts it on sys.path."""
    if not (folder := os.environ.get(WORKSPACE)):
        return None
    found = place(folder)
    copy = storage_of(found).local_copy(found)
    sys.path.insert(0, str(copy))
    return copy


def received(name: str) -> Any:
    workspace()
    if PAYLOAD not in os.environ:
        raise JobError(f"This job's {name} was sent from Python. Submit it from there again.")
    if not (payload := Payload(place(os.environ[PAYLOAD]))).has(name):
        raise JobError(
            f"The workers do not see {payload.folder}. Give the Launcher a folder that they share."
        )
    return payload.get(name, with_path=True)
