"""What is kept of a submission, so that its id alone gives its handle back."""

import json
import shlex
import urllib.parse
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel
from torchx import specs

from stagerun.schedulers.files import Record, state_folder


class Element(BaseModel):
    """A job, a point of a sweep, or one call."""

    element: int | None = 0
    """Its place in the submission. None for a point that had finished before."""
    out: str | None = None
    point: dict[str, Any] = {}


class Ticket(Record):
    kind: Literal["train", "infer", "call", "other"]
    parts: list[Element]
    is_array: bool = False
    parcel: str | None = None
    """The payload's folder. The name is part of the stored format."""

    def save(self, id: str) -> None:
        self.write(_file(id))

    @classmethod
    def load(cls, id: str) -> Self | None:
        return cls.read(_file(id)) if _file(id).exists() else None

    @classmethod
    def of(cls, app: specs.AppDef) -> Self:
        """For a job that `torchx run` submitted. Its command holds the resolved job."""
        command = " ".join(app.roles[0].args) if app.roles else ""
        _, found, rest = command.partition(" --resolved ")
        if not found:
            return cls(kind="other", parts=[Element()])
        # It is escaped once for TorchX's macros, and once for torchrun's.
        out = json.loads(shlex.split(rest)[0].replace("$$$$", "$"))["out"]
        return cls(kind="train" if "stagerun.apps.train --" in command else "infer", parts=[Element(out=out)])


def _file(id: str) -> Path:
    return state_folder() / "tickets" / f"{urllib.parse.quote(id, safe='')}.json"
