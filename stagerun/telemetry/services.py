"""Weights & Biases and MLflow as trackers. Each takes its server and its credentials from the environment."""

import contextlib
import hashlib
import os
import posixpath
import re
import time
from collections.abc import Sequence
from typing import Any

import psutil

from stagerun.storage.places import local_path
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.record import RunRecord
from stagerun.telemetry.console import Console
from stagerun.telemetry.sender import Line, Sender, scalars

_PROJECT = "stagerun"
_MOST_PARAMETER_CHARACTERS, _MOST_NAME_CHARACTERS = 500, 250
_SECONDS_TO_CLOSE = 30


class Wandb:
    name = "Weights & Biases"

    def __init__(self, folder: RunFolder, record: RunRecord) -> None:
        import wandb

        self._wandb, self._folder, self._record = wandb, folder, record
        self._run: Any = None

    def connect(self) -> int:
        folder, record = self._folder, self._record
        # Once it has a run, wandb's own process keeps the lines on disk, and reconnects.
        self._run = self._run or self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", folder.path.name),
            id=record.id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", local_path(folder.path) or "."),
            # It would otherwise take over the log, and add its own lines to it.
            settings=self._wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(record.keys, allow_val_change=True)
        return self._run.step

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log(scalars(line), step=line["step"], commit=True)

    def finish(self) -> None:
        self._run.finish()

    def abandon(self) -> None:
        # At exit, wandb waits for this process, which waits for the server.
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()


class Mlflow:
    name = "MLflow"

    def __init__(self, folder: RunFolder, record: RunRecord) -> None:
        from mlflow import MlflowClient

        # By itself it would spend a quarter of an hour on one request, and might send it twice.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        self._new_client, self._folder, self._record = MlflowClient, folder, record

    def connect(self) -> int:
        from mlflow.entities import Param

        folder, record = self._folder, self._record
        self._client = client = self._new_client()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.stagerun_id = '{record.id}'", max_results=1):
            run = earlier[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = client.create_run(experiment, tags={"stagerun_id": record.id}, run_name=folder.path.name)
        self._id = run.info.run_id
        # MLflow lets no parameter change, so each keeps the first value that it was given.
        keys = {mlflow_name(key): str(value) for key, value in record.keys.items() if value is not None}
        new = [Param(key, keys[key][:_MOST_PARAMETER_CHARACTERS]) for key in keys.keys() - run.data.params]
        client.log_batch(self._id, params=new, synchronous=True)
        return max((it.step + 1 for it in client.get_metric_history(self._id, "seconds")), default=0)

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [
            Metric(mlflow_name(name), value, now, line["step"])
            for line in lines
            # `seconds` goes last: a batch may be sent in parts, and `connect` counts a step as sent by it.
            for name, value in sorted(scalars(line).items(), key=lambda item: item[0] == "seconds")
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self) -> None:
        self._client.set_terminated(self._id)

    def abandon(self) -> None:
        pass


def mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as pass@1. The digest keeps two names apart."""
    is_plain_path = posixpath.normpath(name) == name != "." and not name.startswith(("/", ".."))
    if is_plain_path and re.fullmatch(r"[\w./: -]+", name) and len(name) <= _MOST_NAME_CHARACTERS:
        return name
    readable = re.sub(r"[^\w -]", "_", name.replace("@", "_at_"))[: _MOST_NAME_CHARACTERS // 2]
    return f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def service_tracker(name: str, folder: RunFolder, record: RunRecord, console: Console) -> Sender:
    service = Wandb(folder, record) if name == "wandb" else Mlflow(folder, record)
    # The watchdog counts the wait at the end as part of the last step.
    half_a_step = 30 * record.keys["time.step_minutes"]
    return Sender(service, lambda: read_lines(folder.metrics), console, min(_SECONDS_TO_CLOSE, half_a_step))
