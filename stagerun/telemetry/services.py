"""Weights & Biases and MLflow as trackers. Each takes its server and its credentials from the environment."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stagerun.store.folder import RunFolder
from stagerun.store.record import RunRecord
from stagerun.telemetry.trackers import scalars

_PROJECT = "stagerun"
_MOST_PARAMETER_CHARACTERS = 500


class TrackedRun(NamedTuple):
    folder: RunFolder
    record: RunRecord


class Wandb:
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.folder.path.name),
            id=run.record.id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", run.folder.path if isinstance(run.folder.path, Path) else "."),
            # It would otherwise take over the log, and add its own lines to it.
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(run.record.keys, allow_val_change=True)
        self._next_step = self._run.step

    def __call__(self, figures: Mapping[str, Any], /) -> None:
        # A resume repeats the steps since its checkpoint, and the service has those already.
        if figures["step"] >= self._next_step:
            self._run.log(scalars(figures), step=figures["step"], commit=True)

    def close(self) -> None:
        self._run.finish()


class Mlflow:
    def __init__(self, run: TrackedRun) -> None:
        from mlflow import MlflowClient

        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.stagerun_id = '{run.record.id}'", max_results=1)
        self._next_step = 0
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            history = client.get_metric_history(self._id, "seconds")
            self._next_step = max((it.step + 1 for it in history), default=0)
        else:
            self._begin(experiment, run)

    def __call__(self, figures: Mapping[str, Any], /) -> None:
        from mlflow.entities import Metric

        step, now = figures["step"], round(1000 * time.time())
        if step >= self._next_step:
            metrics = [Metric(name, value, now, step) for name, value in scalars(figures).items()]
            self._client.log_batch(self._id, metrics)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    def _begin(self, experiment: str, run: TrackedRun) -> None:
        from mlflow.entities import Param

        tags = {"stagerun_id": run.record.id}
        self._id = self._client.create_run(experiment, tags=tags, run_name=run.folder.path.name).info.run_id
        # MLflow lets no parameter change, so these are the keys of the first start.
        keys = {key: str(value) for key, value in run.record.keys.items() if value is not None}
        parameters = [Param(key, text[:_MOST_PARAMETER_CHARACTERS]) for key, text in keys.items()]
        self._client.log_batch(self._id, params=parameters)


TRACKERS = {"wandb": Wandb, "mlflow": Mlflow}
