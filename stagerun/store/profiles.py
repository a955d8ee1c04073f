"""profile/: each rank's traces, and what every rank did when in one step."""

from pathlib import Path

from pydantic import BaseModel, Field

from stagerun.store import durable

VERSION = 1
Lane = list[tuple[str, float, float]]
"""A rank's work: its kind, start and end, in seconds."""


class Lanes(BaseModel):
    version: int = Field(default=VERSION, le=VERSION)
    step: int
    ranks: list[Lane]


def trace_file(folder: Path, step: int, rank: int) -> Path:
    return folder / f"step-{step}-rank-{rank}.trace.json.gz"


def write_lanes(folder: Path, lanes: Lanes) -> None:
    durable.write_text(folder / "lanes.json", lanes.model_dump_json())


def read_lanes(folder: Path) -> Lanes | None:
    file = folder / "lanes.json"
    return Lanes.model_validate_json(file.read_bytes()) if file.exists() else None
