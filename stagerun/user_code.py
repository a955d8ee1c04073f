"""Finds the user's code that a key names."""

import functools
import importlib.util
import os
import pkgutil
import runpy
import sys
from types import ModuleType
from typing import Any

from stagerun import payload
from stagerun.errors import JobError

SERVICES = ("wandb", "mlflow")
"""The trackers that report.tracker takes by name."""


@functools.cache
def _run_file(file: str) -> dict[str, Any]:
    # The file may import its neighbours. They come last, so that none hides an installed module.
    if (folder := os.path.dirname(os.path.abspath(file))) not in sys.path:
        sys.path.append(folder)
    return runpy.run_path(file)


def find(key: str, path: str) -> Any:
    """`path` is module:name or FILE.py:name."""
    if path.startswith(payload.PREFIX):
        return payload.received(path.removeprefix(payload.PREFIX))
    file, _, name = path.rpartition(":")
    if (workspace := payload.workspace()) and (workspace / file).is_file():
        file = str(workspace / file)
    try:
        found = _run_file(file)[name] if file.endswith(".py") else pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, KeyError, OSError) as error:
        raise JobError(
            f"{key}: cannot import {path}: {error!r}. Write module:name or FILE.py:name."
        ) from None
    if isinstance(found, ModuleType):
        raise JobError(f"{key}: {path} is not a function. Write module:name or FILE.py:name.")
    return found


def require_service(name: str) -> None:
    """For a tracker that is named by its library."""
    if not importlib.util.find_spec(name):
        raise JobError(f"report.tracker={name} needs that library. Install it with `pip install {name}`.")
