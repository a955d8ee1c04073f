"""The real libraries: wandb offline, and MLflow on a store of local files."""

import functools
import json
import os

import faults
import pytest
from ranks import metrics


def killed_and_resumed(job, out, tracker, **environment):
    """The second start repeats step 4."""
    keys = {"report__tracker": tracker, "train__steps": 6, "checkpoint__background": False}
    setting = functools.partial(_set, environment)
    job.run(out, setting, faults.at_step(5, faults.KILL), count=1, **keys).killed()
    output = job.run(out, setting, count=2, **keys).succeeded().output
    assert "Resuming after step 3" in output and "a tracker failed" not in output, output


def _set(environment):
    os.environ.update(environment)


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_step_once(job, tmp_path, out, monkeypatch):
    environment = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment |= {"MLFLOW_ALLOW_FILE_STORE": "true"}
    killed_and_resumed(job, out, "mlflow", **environment)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("stagerun").experiment_id])
    history = [(it.step, it.value) for it in client.get_metric_history(run.info.run_id, "loss")]
    assert history == [(line["step"], pytest.approx(line["loss"], rel=1e-5)) for line in metrics(out)]
    assert (run.info.run_name, run.info.status, run.data.params["train.steps"]) == ("run", "FINISHED", "6")


@pytest.mark.slow
def test_wandb_goes_on_under_the_same_id(job, tmp_path, out):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    killed_and_resumed(job, out, "wandb", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **folders)
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [
        f"run-{json.loads((out / 'run.json').read_text())['id']}.wandb"
    ] * 2
    logged = files[1].read_bytes()
    assert (
        all(repr(line["loss"]).encode() in logged for line in metrics(out)[3:]) and b"train.steps" in logged
    )
