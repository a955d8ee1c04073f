"""The layout of a run folder. Nothing here imports torch, since the component checks the folder too."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from stagerun.errors import JobError
from stagerun.spec.job import Job, Kind
from stagerun.store import durable


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.results = self.path / "results.jsonl"

    def check(self, job: Job, kind: Kind) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise JobError(
                f"{nearest} is a file, so {self.path} cannot be the run folder. Choose another --out."
            )
        if not os.access(nearest, os.W_OK):
            raise JobError(f"You cannot write to {nearest}. Choose another --out.")
        if nearest == self.path and any(self.path.iterdir()):
            raise JobError(f"{self.path} already holds other files. Choose a new or empty folder with --out.")

    def create(self, job: Job) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        durable.write_text(self.config, yaml.safe_dump(job.model_dump(), sort_keys=False, allow_unicode=True))

    def append_metrics(self, line: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
