"""The format of activations/vN/, and writing it.

about.json has the format's version, the capture's keys, and how far the job has come. Each other file is
PHASE-STEP-RANK-PART.safetensors, in which a tensor's key is the JSON list [name, row, start]. start is
where in its row a piece begins.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from safetensors.torch import save_file
from torch import Tensor

from stagerun.common.errors import require_version
from stagerun.storage import atomic
from stagerun.storage.lookup import storage_of, write_text
from stagerun.storage.places import Place

VERSION = 1
PHASES = ("train", "eval", "infer")


class About(BaseModel):
    version: int = VERSION
    keys: dict[str, Any]
    rows_done: int = 0
    """In inference, every row before this one is whole."""
    finished: bool = False


class ActivationPart(NamedTuple):
    phase: str
    step: int
    """In inference, the first row of the rows that ran together."""
    number: int
    rank: int
    path: Place


@dataclass(frozen=True)
class Version:
    folder: Place
    number: int

    @classmethod
    def all_in(cls, root: Place) -> list["Version"]:
        """Oldest first."""
        names = [re.fullmatch(r"v(\d+)", about.parent.name) for about in root.glob("v*/about.json")]
        return [cls.at(root, number) for number in sorted(int(name[1]) for name in names if name)]

    @classmethod
    def at(cls, root: Place, number: int) -> "Version":
        return cls(root / f"v{number}", number)

    def about(self) -> About:
        saved = json.loads((self.folder / "about.json").read_bytes())
        require_version(saved["version"], VERSION, self.folder)
        return About.model_validate(saved)

    def write_about(self, about: About) -> None:
        write_text(self.folder / "about.json", about.model_dump_json(indent=1))

    def parts(self) -> list[ActivationPart]:
        names = (
            re.fullmatch(r"(\w+)-(\d+)-(\d+)-(\d+)\.safetensors", path.name) for path in self.folder.iterdir()
        )
        return sorted(
            ActivationPart(n[1], int(n[2]), int(n[4]), int(n[3]), self.folder / n[0]) for n in names if n
        )

    def discard_from(self, first_steps: dict[str, int]) -> None:
        """Removes what a resumed job will capture again."""
        for part in self.parts():
            if part.step >= first_steps[part.phase]:
                storage_of(part.path).remove(part.path)

    def write(self, phase: str, step: int, rank: int, part: int, tensors: dict[Any, Tensor]) -> None:
        path = self.folder / f"{phase}-{step}-{rank}-{part}.safetensors"
        with storage_of(path).writing(path) as draft:
            save_file({json.dumps(key): tensor for key, tensor in tensors.items()}, draft)
            atomic.open_up(draft)


def joined(tensors: list[Tensor]) -> Tensor:
    """What was saved more than once for a row, as the pieces of a split row are, goes end to end."""
    if len(tensors) == 1:
        return tensors[0]
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        return torch.cat([tensor.flatten() for tensor in tensors])
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])
