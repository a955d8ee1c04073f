"""The layout of a run folder. Nothing here imports torch, since the component checks the folder too."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from stagerun.common.errors import JobError
from stagerun.protocols import Task
from stagerun.spec.job import Job, Kind
from stagerun.spec.origin import INITIAL_MODEL
from stagerun.storage import atomic, lock
from stagerun.storage.lookup import storage_of, write_text
from stagerun.storage.places import AnyPlace, Place, place
from stagerun.store.record import RunRecord

_STEP = re.compile(rb'\{"step": (\d+)')
PAYLOADS = ".stagerun"
"""In a bucket, a run folder also holds what its job was sent from Python."""
_NOT_THE_USERS = re.compile(
    rf"\.lock|run\.json(\.\w+)?\.partial|lost\+found|reference-logprobs\.bin|{INITIAL_MODEL}"
    rf"|teacher-pass$|\.lease$|\.segments$|\{PAYLOADS}$"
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
    "teacher-pass/*",
)


def read_lines(path: Place) -> Iterator[dict[str, Any]]:
    """The lines of a JSONL log. A line that a job has not finished writing is skipped."""
    with storage_of(path).log(path).open() as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def last_lines(path: Place, count: int) -> list[dict[str, Any]]:
    """Like `read_lines`, but it reads only the end of the log."""
    lines: list[bytes] = []
    with storage_of(path).log(path).open() as file:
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
    """Whether a line of the metrics has an evaluation."""
    return "eval_loss" in line or "eval_reward" in line


def checkpoints_in(folder: Place) -> list[Place]:
    """Oldest first."""
    paths = filter(storage_of(folder).is_committed, _step_folders(folder))
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def _step_folders(folder: Place) -> list[Place]:
    return [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]


class RunFolder:
    def __init__(self, path: AnyPlace) -> None:
        self.path = place(path)
        self.storage = storage_of(self.path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.merged = self.path / "merged"
        self.initial_model = self.path / INITIAL_MODEL
        self.replies = self.path / "replies"
        self.rollouts = self.path / "rollouts"
        self.reference = self.path / "reference-logprobs.bin"
        self.teacher_pass = self.path / "teacher-pass"
        self.results = self.path / "results.jsonl"
        self.parquet = self.path / "results.parquet"
        self.summary = self.path / "summary.json"
        self.scores = self.path / "scores-so-far.jsonl"
        self.batch_output = self.path / "batch_output.jsonl"
        self.activations = self.path / "activations"
        self.attempts = self.path / "attempts.json"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self.record_file = self.path / "run.json"

    def checkpoint(self, step: int) -> Place:
        return self.checkpoints / f"step-{step}"

    def kept(self, kind: str) -> Place:
        """The training rows of infer.keep."""
        return self.path / f"{kind}.jsonl"

    def check(self, job: Job, kind: Kind) -> None:
        names = self.storage.check(self.path)
        if self.record_file.name not in names and not all(map(_NOT_THE_USERS.match, names)):
            raise JobError(f"{self.path} already holds other files. Choose a new or empty folder with --out.")
        if earlier := self.earlier_run():
            earlier.require_same(RunRecord.of(job, kind), self.path)

    def read_record(self) -> RunRecord | None:
        return RunRecord.read(self.record_file) if self.record_file.is_file() else None

    def earlier_run(self) -> RunRecord | None:
        """A run that failed before it made anything has no claim on the folder."""
        if not (record := self.read_record()):
            return None
        has_logs = any(self.storage.log(it).stat() for it in (self.metrics, self.results))
        return record if has_logs or self.checkpoints.exists() or self.model.exists() else None

    def is_a_run(self) -> bool:
        """Also true while its first job is starting."""
        return any((self.path / name).is_file() for name in (self.record_file.name, lock.LOCK, lock.LEASE))

    def last_change(self) -> float:
        times = [log.st_mtime for it in (self.metrics, self.results) if (log := self.storage.log(it).stat())]
        for file in (self.path, self.path / lock.LEASE, self.record_file):
            with contextlib.suppress(FileNotFoundError):
                times.append(file.stat().st_mtime)
        return max(times)

    def remove_drafts(self) -> None:
        """Removes what earlier jobs left uncommitted, so that a paused one has nothing to publish."""
        drafts = [draft for pattern in _DRAFTS for draft in self.path.glob(pattern + atomic.PARTIAL)]
        drafts += [it for it in _step_folders(self.checkpoints) if not self.storage.is_committed(it)]
        for draft in drafts:
            self.storage.remove(draft)

    def seal_logs(self) -> None:
        for log in (self.metrics, self.results, self.reference):
            self.storage.log(log).seal()

    def write_record(self, record: RunRecord) -> None:
        write_text(self.record_file, record.model_dump_json(indent=1) + "\n")

    def write_config(self, job: Job) -> None:
        write_text(self.config, yaml.safe_dump(job.model_dump(), sort_keys=False, allow_unicode=True))

    def append_metrics(self, line: dict[str, Any]) -> None:
        # JSON has no NaN or infinity, so those become null.
        valid = json.loads(json.dumps(line), parse_constant=lambda _: None)
        self.storage.log(self.metrics).append((json.dumps(valid) + "\n").encode())

    def logged_until(self, step: int, needs_evaluation: bool = False) -> tuple[int, int]:
        """The last step up to this one that has its line in the metrics, and the bytes up to there.

        With `needs_evaluation`, this step's own line counts only if it has one.
        """
        last = size = 0
        with self.storage.log(self.metrics).open() as file:
            for line in file:
                if last >= step or not line.endswith(b"\n"):
                    break
                if logged := _STEP.match(line):
                    lacks_it = needs_evaluation and b'"evaluation_seconds"' not in line
                    if int(logged[1]) > step or (int(logged[1]) == step and lacks_it):
                        break
                    last = int(logged[1])
                size += len(line)
        return last, size


def finalize(task: Task, folder: RunFolder) -> None:
    """Runs a task's own `finalize`, which takes a local folder wherever the run folder is."""
    if getattr(task.finalize, "__func__", None) is Task.finalize:
        return
    left_out = (".", f"{folder.checkpoints.name}/", f"{folder.initial_model.name}/")
    copy = folder.storage.working_copy(folder.path, lambda name: not name.startswith(left_out))
    task.finalize(copy.path)
    copy.push()
