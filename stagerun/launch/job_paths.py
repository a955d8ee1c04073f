"""The paths that a job's nodes need. A component notes them in the role, and a scheduler checks them."""

import dataclasses
import glob
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import TypeVar

import torchx
from torchx import specs

_KEY = "stagerun"
_Mount = TypeVar("_Mount")


@dataclasses.dataclass(frozen=True)
class JobPaths:
    out: str
    inputs: list[str]
    """Files, folders or globs."""
    token_cache: str
    shares_out: bool = False
    """Whether the elements of an array may have the same `out`, as those of a function map do."""

    def note_in(self, role: specs.Role) -> None:
        role.metadata[_KEY] = dataclasses.asdict(self)

    @classmethod
    def of(cls, role: specs.Role) -> "JobPaths | None":
        return cls(**role.metadata[_KEY]) if _KEY in role.metadata else None

    def missing_inputs(self) -> list[str]:
        return [it for it in self.inputs if not (os.path.exists(it) or any(glob.iglob(it, recursive=True)))]


def image_problem(role: specs.Role) -> str | None:
    if JobPaths.of(role) and role.image == torchx.IMAGE:
        return (
            "--image is TorchX's default, which lacks stagerun. Build one from "
            "schedulers/local_docker/Dockerfile, and name it with --image."
        )
    return None


def within(path: str, folder: str) -> bool:
    return PurePath(path).is_relative_to(folder)


def mount_of(path: str, mounts: Mapping[str, _Mount]) -> _Mount | None:
    """The innermost mount that holds `path`. The keys of `mounts` are their mount points."""
    points = [point for point in mounts if within(path, point)]
    return mounts[max(points, key=len)] if points else None
