"""run.json: which run a folder holds, so that the same job carries on there and any other is refused."""

import datetime
import uuid
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from stagerun.errors import JobError, require_version
from stagerun.filesystem.places import Place
from stagerun.spec.job import KEYS, Job, Kind, changes, flatten, on_resume

VERSION = 1
MODEL_RULES = 2
"""Under the first, NF4 left stacked experts plain, LoRA's default targets were all linear layers, and a chat
with an image only got a warning."""


class _Versioned(BaseModel):
    version: int


class RunRecord(_Versioned):
    kind: Kind
    keys: dict[str, Any]
    began: datetime.date = Field(default_factory=datetime.date.today)
    tokenizing: int = 1
    """The version of the rules that gave the rows their tokens."""
    model_rules: int = 1
    """The version of the rules that chose how its model is run."""
    digests: dict[str, str] = {}
    """Of the model, all its weights, and the data's tokens. Each may move, so long as it stays the same."""
    commits: dict[str, str] | None = None
    """What each hub name and revision stood for when the run began. The first release kept none."""
    finished_steps: int | None = None
    """The last step, once model/ is written."""
    exported_step: int | None = None
    """The step that model/ holds. Earlier releases always exported the last."""
    ran_out_of_patience: bool = False
    best_from: int = 0
    """The first step that counts for train.best. Those before it had other rewards."""
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """It stays the same through every resume, so that a tracker can go on with its run."""
    results_bytes: int | None = None
    """The size of results.jsonl, once it is whole."""

    @classmethod
    def of(cls, job: Job, kind: Kind) -> Self:
        return cls(version=VERSION, kind=kind, keys=flatten(job))

    @classmethod
    def read(cls, path: Place) -> Self:
        text = path.read_bytes()
        try:
            require_version(_Versioned.model_validate_json(text).version, VERSION, path)
            return cls.model_validate_json(text)
        except ValidationError:
            raise JobError(f"{path} is not the record of a stagerun run. Choose another --out.") from None

    def require_same(self, new: "RunRecord", folder: Place) -> None:
        changed = changes(self.keys, new.keys)
        draws = new.keys["model.init"] == "random" or (
            new.keys["infer.temperature"] and new.keys["infer.seed"] is None
        )
        fixed = {key for key in KEYS if on_resume(key, self.kind) == "fixed"}
        if draws:
            fixed.add("train.seed")
        differences = [text for key, text in changed.items() if key in fixed]
        unlike = {name for name, digest in new.digests.items() if self.digests.get(name, digest) != digest}
        for part, names in (("model", {"model", "weights"}), ("data", {"data"})):
            if unlike & names:
                clues = "; ".join(text for key, text in changed.items() if key.startswith(f"{part}."))
                what = "model" if part == "model" else "data's content"
                differences.append(f"the {what} differs" + (f" ({clues})" if clues else ""))
        if "reference" in unlike:
            differences.append("the model of train.reference differs")
        if new.kind != self.kind:
            raise JobError(f"{folder} was made by pipeline_{self.kind}. Choose another --out.")
        if differences:
            raise JobError(
                f"{folder} holds another run: {', and '.join(differences)}. "
                "Undo that to carry on, or choose another --out."
            )
