"""A tracking server that hangs, fails or comes late costs no step, and gets each step once."""

import functools
import os
import socket
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import metrics

from stagerun.telemetry import sender
from stagerun.telemetry.console import Console
from stagerun.telemetry.services import mlflow_name


class Flaky:
    """A mock of a server, which loses its reply to every third batch."""

    name = "It"

    def __init__(self, steps):
        self.steps, self.batches, self.is_up, self.is_finished = steps, 0, threading.Event(), False

    def connect(self):
        self.is_up.wait()
        return len(self.steps)

    def send(self, lines):
        self.steps += [line["step"] for line in lines]
        self.batches += 1
        if not self.batches % 3:
            raise ConnectionError

    def finish(self):
        self.is_finished = True


def test_a_late_server_gets_what_it_lacks_from_the_log(monkeypatch):
    monkeypatch.setattr(sender, "_LINES_KEPT", 20)
    monkeypatch.setattr(sender, "_FIRST_PAUSE", 0.001)
    # An earlier start logged 30 steps, and sent 10.
    log, server = [{"step": step} for step in range(30)], Flaky(list(range(10)))
    tracker = sender.Sender(server, lambda: log, Console(True), 60)
    for step in range(30, 500):
        log.append({"step": step})
        tracker(log[-1])
    server.is_up.set()
    tracker.close()
    assert server.steps == list(range(500)) and server.is_finished


@pytest.mark.slow
@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("a1@_/. :é(", min_size=1, max_size=4), unique=True))
def test_mlflow_takes_every_name_and_no_two_meet(names):
    from mlflow.utils.validation import _validate_metric

    names += ["pass@1", "pass_at_1", "x" * 300, "x" * 301]
    for name in names:
        _validate_metric(mlflow_name(name), 1.0, 0, 0)
    assert len(set(map(mlflow_name, names))) == len(set(names)) and mlflow_name("eval_loss") == "eval_loss"


def _set(environment):
    os.environ.update(environment)


@pytest.mark.slow
@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
def test_a_server_that_never_answers_does_not_end_the_job(job, tmp_path, out, tracker):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        environment = {"MLFLOW_TRACKING_URI": url, "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_BASE_URL": url}
        environment |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
        environment |= {"WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false"}
        keys = {"report__tracker": tracker, "train__steps": 3, "time__step_minutes": 0.15}
        output = job.run(out, functools.partial(_set, environment), count=1, **keys).succeeded().output
    assert "did not answer within" in output and len(metrics(out)) == 3
