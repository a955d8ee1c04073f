"""The layout of a run folder. Nothing here imports torch, since the component checks the folder too."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from stagerun.errors import JobError
from stagerun.filesystem import atomic, lock
from stagerun.spec.job import Job, Kind
from stagerun.spec.origin import INITIAL_MODEL
from stagerun.store.record import RunRecord

_STEP = re.compile(rb'\{"step": (\d+)')
_NOT_THE_USERS = re.compile(
    rf"\.lock|run\.json(\.\w+)?\.partial|lost\+found|reference-logprobs\.bin|{INITIAL_MODEL}"
)
# A task may keep files at the top too, so there a draft must bear one of our names, or a job's tag.
_DRAFTS = (
    "model*",
    "merged*",
    "*." + "[0-9a-f]" * 8,
    "checkpoints/step-*",
    "activations/v*/*",
    "profile/*",
    "replies/*",
    "rollouts/*",
)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Of a file that a job may be writing, or may have left with a torn line."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    yield json.loads(line)


def last_lines(path: Path, count: int) -> list[dict[str, Any]]:
    """It reads only the end of the file."""
    lines: list[bytes] = []
    if path.exists():
        with path.open("rb") as file:
            size, reach = file.seek(0, os.SEEK_END), 2**15
            while len(lines) < count and reach // 2 < max(size, 2**15):
                start = file.seek(max(0, size - reach))
                # The first may lack its start, and the last its end.
                lines, reach = file.read(size - start).split(b"\n")[bool(start) : -1], 2 * reach
    found = []
    for line in lines[-count:]:
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return found


def is_evaluated(line: dict[str, Any]) -> bool:
    """For a line of the metrics."""
    return "eval_loss" in line or "eval_reward" in line


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.merged = self.path / "merged"
        self.initial_model = self.path / INITIAL_MODEL
        self.replies = self.path / "replies"
        self.rollouts = self.path / "rollouts"
        self.reference = self.path / "reference-logprobs.bin"
        self.results = self.path / "results.jsonl"
        self.parquet = self.path / "results.parquet"
        self.activations = self.path / "activations"
        self.attempts = self.path / "attempts.json"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self._record = self.path / "run.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def check(self, job: Job, kind: Kind) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise JobError(
                f"{nearest} is a file, so {self.path} cannot be the run folder. Choose another --out."
            )
        if not os.access(nearest, os.W_OK):
            raise JobError(f"You cannot write to {nearest}. Choose another --out.")
        names = os.listdir(self.path) if nearest == self.path else []
        if self._record.name not in names and not all(map(_NOT_THE_USERS.match, names)):
            raise JobError(f"{self.path} already holds other files. Choose a new or empty folder with --out.")
        if earlier := self.earlier_run():
            earlier.require_same(RunRecord.of(job, kind), self.path)

    def read_record(self) -> RunRecord | None:
        return RunRecord.read(self._record) if self._record.is_file() else None

    def earlier_run(self) -> RunRecord | None:
        """A run that failed before it made anything has no claim on the folder."""
        record, made = self.read_record(), (self.metrics, self.checkpoints, self.model, self.results)
        return record if any(path.exists() for path in made) else None

    def remove_drafts(self) -> None:
        """Those of earlier jobs. One that was only paused then has nothing left to publish."""
        drafts = [draft for pattern in _DRAFTS for draft in self.path.glob(pattern + atomic.PARTIAL)]
        lock.confirm()
        for draft in drafts:
            atomic.remove_draft(draft)

    def write_record(self, record: RunRecord) -> None:
        atomic.write_text(self._record, record.model_dump_json(indent=1) + "\n")

    def write_config(self, job: Job) -> None:
        atomic.write_text(self.config, yaml.safe_dump(job.model_dump(), sort_keys=False, allow_unicode=True))

    def append_metrics(self, line: dict[str, Any]) -> None:
        # JSON has no NaN or infinity, so those become null.
        valid = json.loads(json.dumps(line), parse_constant=lambda _: None)
        atomic.append(self.metrics, (json.dumps(valid) + "\n").encode())

    def rewind_metrics(self, step: int) -> int:
        """Removes the lines of later steps, and a torn line. Returns the last step that is left."""
        if not self.metrics.exists():
            return 0
        last = size = 0
        with self.metrics.open("rb+") as file:
            for line in file:
                if last >= step or not line.endswith(b"\n"):
                    break
                if logged := _STEP.match(line):
                    if int(logged[1]) > step:
                        break
                    last = int(logged[1])
                size += len(line)
            lock.confirm()
            file.truncate(size)
        return last
