"""Writes what a submission's workers need from this process into a folder that they share with it."""

import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec

from stagerun.common.errors import JobError
from stagerun.storage.lookup import write_file
from stagerun.storage.places import Place
from stagerun.user_code.payload import Payload

# Where TorchX's %%workspacefile writes. Its own module can be imported only inside IPython.
_WORKSPACE = "/torchx-workspace/"


def copy_workspace(folder: Place) -> tuple[Place | None, dict[str, str]]:
    """Returns the copy, and each file's path in it. Its name is a digest, so no edit reaches a queued job."""
    memory = fsspec.filesystem("memory")
    contents = {name.removeprefix(_WORKSPACE): memory.cat(name) for name in sorted(memory.find(_WORKSPACE))}
    if not contents:
        return None, {}
    copy = folder / f"workspace-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}"
    for name, content in contents.items():
        if ".." in Path(name).parts:
            raise JobError(f"The workspace file {name} is outside the workspace. Give it a plain name.")
        if not (file := copy / name).exists() or file.read_bytes() != content:
            write_file(file, content)
    return copy, {name: str(copy / name) for name in contents}


def send(payload: Payload, objects: Mapping[str, Any]) -> None:
    for key, value in objects.items():
        try:
            payload.put(key, value)
        except (pickle.PicklingError, TypeError) as error:
            raise JobError(
                f"The {key} cannot be sent to the workers: {error}. Create that object inside the function."
            ) from None
