"""attempts.json: each start of a run, and what its ranks held. Reports and `stagerun runs` read it."""

import datetime
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from stagerun.storage.lookup import write_text
from stagerun.storage.places import Place

VERSION = 1


class Rank(BaseModel):
    host: str
    holds: str
    parameters: int
    peak_mb: float | None = None


class Attempt(BaseModel):
    began: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(datetime.UTC))
    after: int
    """The steps, or rows, that were done before it."""
    total: int
    schedule: str | None
    room: int | None
    """The tokens that a step's packs could hold."""
    ranks: list[Rank]
    ending: Literal["finished", "stopped", "failed"] | None = None
    error: str | None = None
    last_seen: datetime.datetime | None = None
    job: str | None = None
    """Its scheduler's handle."""
    trainable: int | None = None
    """The parameters that train."""


class Attempts(BaseModel):
    version: int = Field(default=VERSION, le=VERSION)
    attempts: list[Attempt] = []


def read_attempts(path: Place) -> list[Attempt]:
    """No run should fail for want of them."""
    try:
        return Attempts.model_validate_json(path.read_bytes()).attempts
    except (FileNotFoundError, ValidationError):
        return []


def write_attempts(path: Place, attempts: list[Attempt]) -> None:
    write_text(path, Attempts(attempts=attempts).model_dump_json(indent=1) + "\n")
