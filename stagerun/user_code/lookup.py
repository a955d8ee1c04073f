"""Finds the user's code that a key names."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from stagerun.common.errors import JobError
from stagerun.user_code import payload

SERVICES = ("wandb", "mlflow")
"""The trackers that report.tracker takes by name."""


class _FileLoader(SourceFileLoader):
    def get_code(self, _: str) -> CodeType:
        """Skips cached bytecode, which is checked only by size and whole seconds, so it can miss an edit."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _FileFinder:
    """Imports a file whose module name is taken, as the submodule file_HEX, where HEX is its path."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, spelt = name.rpartition(".")
        if package != __name__ or not spelt.startswith("file_"):
            return None
        return _spec_of(name, os.fsdecode(bytes.fromhex(spelt.removeprefix("file_"))))


# With these, a process that a pool has spawned can import such a file too.
__path__: list[str] = []
sys.meta_path.append(_FileFinder)


def _spec_of(name: str, file: str) -> ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, file, loader=_FileLoader(name, file))
    assert spec
    return spec


@functools.cache
def _import_file(file: str) -> ModuleType:
    """Uses a name that other processes can import too, since pickle sends a function to a pool by name."""
    # The file may import its neighbours. They come last, so that none hides an installed module.
    if (folder := os.path.dirname(file)) not in sys.path:
        sys.path.append(folder)
    name = Path(file).stem
    if "." in name or not (found := _file_of_module(name)) or not os.path.samefile(found, file):
        name = f"{__name__}.file_{os.fsencode(file).hex()}"
    if name not in sys.modules:
        spec = _spec_of(name, file)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            _FileLoader(name, file).exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of_module(name: str) -> str | None:
    """The file of the longest prefix of a dotted name that is a module. It imports nothing."""
    outer, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(outer)
    except (ImportError, ValueError):
        return None
    for part in inner:
        places = spec and spec.submodule_search_locations
        if not (deeper := places and PathFinder.find_spec(part, list(places))):
            break
        spec = deeper
    return spec.origin if spec and spec.has_location else None


def _located(file: str) -> str:
    workspace = payload.workspace()
    return os.path.abspath(workspace / file if workspace and (workspace / file).is_file() else file)


def source_digest(path: str) -> str | None:
    """The SHA-256 of the file that a key names, if it names one. None of its code runs."""
    if path.startswith(payload.PREFIX) or not {":", "."} & set(path):
        return None
    module = path.rpartition(":")[0] or path
    located = _located(module)
    if file := located if module.endswith(".py") else _file_of_module(module):
        with contextlib.suppress(OSError):
            return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return None


def find(key: str, path: str) -> Any:
    """`path` is module:name or FILE.py:name."""
    if path.startswith(payload.PREFIX):
        return payload.received(path.removeprefix(payload.PREFIX))
    file, _, name = path.rpartition(":")
    located = _located(file)
    try:
        found = getattr(_import_file(located), name) if file.endswith(".py") else pkgutil.resolve_name(path)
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
