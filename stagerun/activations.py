"""Saving tensors from your own code, and reading a capture. See docs/extending/activations.md."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from stagerun.common.errors import suggestion
from stagerun.models.capture import context, save
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import AnyPlace
from stagerun.store.activations import PHASES, Version, joined
from stagerun.store.folder import RunFolder

__all__ = ["context", "load", "save", "versions"]

_Entry = tuple[str, int | None, int | None]
"""Phase, step and row."""
_Places = list[tuple[int, Path, str]]


class _Series(Sequence[Tensor]):
    """The tensors of one name, by phase, step and row. Only those that are indexed are read."""

    def __init__(self, places: dict[_Entry, _Places]) -> None:
        self._places = places
        self._order = sorted(
            places, key=lambda it: (PHASES.index(it[0]), it[1] or 0, it[2] is None, it[2] or 0)
        )
        self.phases, self.steps, self.rows = ([entry[part] for entry in self._order] for part in range(3))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if isinstance(index := index.tolist() if hasattr(index, "tolist") else index, list | tuple):
            return [self[each] for each in index]
        places = sorted(self._places[self._order[index]], key=lambda place: place[0])
        return joined([_read(path, key) for _, path, key in places])

    def __repr__(self) -> str:
        return f"<{len(self):,} captured tensors>"

    def where(self, phase: str | None = None, step: int | None = None, row: int | None = None) -> "_Series":
        if phase not in (None, *PHASES) or not all(
            it is None or hasattr(it, "__index__") for it in (step, row)
        ):
            raise ValueError(f"phase is one of {', '.join(PHASES)}, and step and row are one integer each.")
        return _Series(
            {
                entry: places
                for entry, places in self._places.items()
                if all(wanted in (None, own) for wanted, own in zip((phase, step, row), entry, strict=True))
            }
        )


class _Capture:
    def __init__(self, version: Version) -> None:
        self.version = version.number
        self.finished = version.about().finished
        self._places: dict[str, dict[_Entry, _Places]] = defaultdict(lambda: defaultdict(list))
        for part in version.parts():
            path = storage_of(part.path).local_copy(part.path)
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    name, row, start = json.loads(key)
                    step = None if part.phase == "infer" and row is not None else part.step
                    self._places[name][part.phase, step, row].append((start, path, key))
        self.names = sorted(self._places)

    def __repr__(self) -> str:
        return f"<Version {self.version} of the activations: {', '.join(self.names):.300}>"

    def __getitem__(self, name: str) -> _Series:
        if name not in self.names:
            hint = suggestion(name, self.names) or f" The names are {', '.join(self.names):.300}."
            raise KeyError(f"Nothing named {name!r} was captured.{hint}")
        return _Series(self._places[name])


def versions(run: AnyPlace) -> list[int]:
    """The numbers of the run folder's captures."""
    return [version.number for version in Version.all_in(RunFolder(run).activations)]


def load(run: AnyPlace, version: int | None = None) -> _Capture:
    """The run folder's latest capture, or that of this number."""
    if not (numbers := versions(run)):
        raise FileNotFoundError(
            f"{run} holds no activations. Name the --out of a job that set capture.modules."
        )
    if version is not None and version not in numbers:
        raise FileNotFoundError(f"{run} has no version {version}. It has {', '.join(map(str, numbers))}.")
    return _Capture(Version.at(RunFolder(run).activations, version or numbers[-1]))


def _read(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)
