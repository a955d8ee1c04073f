"""profile/: each rank's traces, and what every rank did when in one step."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, Field

from stagerun.storage.lookup import storage_of, write_text
from stagerun.storage.places import Place

VERSION = 1
Lane = list[tuple[str, float, float]]
"""A rank's work: its kind, start and end, in seconds."""


class Lanes(BaseModel):
    version: int = Field(default=VERSION, le=VERSION)
    step: int
    ranks: list[Lane]


def write_trace(folder: Place, step: int, rank: int, export: Callable[[str], None]) -> None:
    path = folder / f"step-{step}-rank-{rank}.trace.json.gz"
    # torch compresses only a file whose name ends in .gz, which a draft's does not.
    with tempfile.TemporaryDirectory() as scratch:
        export(exported := str(Path(scratch) / path.name))
        with storage_of(path).writing(path) as draft:
            shutil.copyfile(exported, draft)


def write_lanes(folder: Place, lanes: Lanes) -> None:
    write_text(folder / "lanes.json", lanes.model_dump_json())


def read_lanes(folder: Place) -> Lanes | None:
    file = folder / "lanes.json"
    return Lanes.model_validate_json(file.read_bytes()) if file.exists() else None
