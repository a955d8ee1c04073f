"""run.json: which run a folder holds, so that the same job carries on there and any other is refused."""

import datetime
import json
import uuid
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, Field

from stagerun.common.errors import JobError, require_version
from stagerun.spec.job import Job, Kind, changes, flatten, on_resume
from stagerun.storage.places import Place
from stagerun.store import migrations
from stagerun.tasks.base import BuiltinTask
from stagerun.tasks.registry import TASKS

VERSION = 2
_PATH_KEYS = ("model.name", "data.path")


class Resolved(BaseModel):
    """What the keys resolved to, with this model and this hardware. None is unknown, or does not apply."""

    precision: str | None = None
    adapted: list[str] | None = None
    """The modules that LoRA adapts."""
    quantized: list[str] = ["linear", "experts"]
    """The kinds of weight that model.quantize applies to."""
    sampling: dict[str, Any] | None = None
    """Each setting of generation that has an effect."""
    code: dict[str, str] = {}
    """The digest of each file of the user's code, by its key and the function's name."""
    adapter_keys: dict[str, Any] = {}
    """The model.lora.* keys that the run took from the adapter that it started from."""

    def filled(self, keys: dict[str, Any]) -> dict[str, Any]:
        """The keys, with the adapter's values for those that are not set."""
        return keys | {key: value for key, value in self.adapter_keys.items() if not keys.get(key)}

    def sampling_changes(self, new: "Resolved") -> list[str]:
        old, now = self.sampling, new.sampling
        if old is None or now is None:
            return []
        return [
            f"{name} was {old.get(name, 'off')!s:.100} and is now {now.get(name, 'off')!s:.100}"
            for name in sorted(old | now)
            if old.get(name) != now.get(name)
        ]


class RunRecord(BaseModel):
    version: int
    kind: Kind
    keys: dict[str, Any]
    began: datetime.date = Field(default_factory=datetime.date.today)
    resolved: Resolved = Field(default_factory=Resolved)
    digests: dict[str, str] = {}
    """Of the model and the data, which may move, so long as they stay the same.

    - model: its config, and samples of its weights. weights: all of them, where a resume reads them again.
    - reference, reference_weights: the same for the task's frozen model.
    - input: the data's bytes. tokens: what they became. tokenizer: the model's part in that.
    - limit: in inference, the length at which rows were cut or left out, or 0 if none was.
    - samples, rows: for code.model, some of its rows, and all of them.
    - held_out: the tokens of the rows that are evaluated.
    """
    commits: dict[str, str] | None = None
    """What each hub name and revision stood for when the run began, if that is known."""
    finished_steps: int | None = None
    """The last step, once model/ is written."""
    exported_step: int | None = None
    """The step that model/ holds, if that is known. Otherwise it is the last."""
    ran_out_of_patience: bool = False
    scorings: list[tuple[int, str]] = []
    """Each change in how steps are scored: its first step, and a digest of the held-out rows and rewards."""
    former_bests: list[int] = []
    """Steps that were the best by another measure. No later step compares with them, so they are kept."""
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
            stored = json.loads(text)
            require_version(stored["version"], VERSION, path)
            return cls.model_validate(migrations.upgraded_record(stored, path.parent))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JobError(f"{path} is not the record of a stagerun run. Choose another --out.") from None

    @property
    def task(self) -> type[BuiltinTask] | None:
        """None for one that this release does not know."""
        task = TASKS[self.kind].get(self.keys.get(f"{self.kind}.task", ""))
        return task and task.variant(self.keys.get)

    def is_scored_as_now(self, step: int) -> bool:
        then = [digest for first, digest in self.scorings if first <= step]
        return not then or then[-1] == self.scorings[-1][1]

    def unlike(self, new: "RunRecord") -> set[str]:
        """The digests that both have, and that differ."""
        return {name for name, digest in new.digests.items() if self.digests.get(name, digest) != digest}

    def require_same(self, new: "RunRecord", folder: Place) -> None:
        """Tokens may differ only where the same bytes are read with the same keys, as after an upgrade."""
        if new.kind != self.kind:
            raise JobError(f"{folder} was made by pipeline_{self.kind}. Choose another --out.")
        if differences := list(self._differences(new)):
            raise JobError(
                f"{folder} holds another run: {', and '.join(differences)}. "
                "Undo that to carry on, or choose another --out."
            )

    def _differences(self, new: "RunRecord") -> Iterator[str]:
        resolved = self.resolved if self.resolved.adapter_keys else new.resolved
        changed, unlike = changes(resolved.filled(self.keys), resolved.filled(new.keys)), self.unlike(new)

        def clues(section: str) -> str:
            found = "; ".join(text for key, text in changed.items() if key.startswith(section))
            return f" ({found})" if found else ""

        fixed = [key for key in changed if on_resume(key, self.kind) == "fixed"]
        is_sampled_with_it = new.keys["infer.temperature"] and new.keys["infer.seed"] is None
        if "train.seed" in changed.keys() - fixed and (
            is_sampled_with_it or new.keys["model.init"] == "random"
        ):
            fixed.append("train.seed")
        yield from (changed[key] for key in fixed)

        if unlike & {"model", "weights"}:
            yield "the model differs" + clues("model.")
        has_lost_or_gained = bool(self.keys.get("train.reference")) != bool(new.keys["train.reference"])
        if has_lost_or_gained or unlike & {"reference", "reference_weights"}:
            yield f"the model of {(self.task or BuiltinTask).reference_key} differs"
        if self._has_other_data(new, changed, unlike):
            yield "the data's content differs" + clues("data.")
        elif {"tokenizer", "tokens"} <= unlike:
            yield "the model's tokenizer, chat template or end tokens differ"
        if self.kind == "infer" and not fixed and (sampling := self.resolved.sampling_changes(new.resolved)):
            yield f"the replies would be sampled in another way ({'; '.join(sampling)})"

    def _has_other_data(self, new: "RunRecord", changed: dict[str, str], unlike: set[str]) -> bool:
        # Results repeat every column of their row.
        if unlike & {"samples", "rows", "limit"} or (self.kind == "infer" and "input" in unlike):
            return True
        if "tokens" not in new.digests or self.digests.get("tokens") == new.digests["tokens"]:
            return False
        return "input" in unlike or any(
            on_resume(key, self.kind) == "same content" and key not in _PATH_KEYS for key in changed
        )
