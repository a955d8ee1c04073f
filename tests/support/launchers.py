"""Real launchers, whose workers have faults planted."""

import os
import socket

import psutil
import shell
from ranks import metrics

SLOW_STEPS = "on_call('stagerun.train.step.TrainStep.step', sleep(0.5))"


def launch(words, *faults, flags=("--standalone", "--nproc-per-node=2")):
    environment = os.environ | {"FAULTS": f"[{', '.join(faults)}]"}
    command = [
        "python",
        "-m",
        "stagerun.apps.launcher",
        *flags,
        shell.ROOT / "tests/support/faults.py",
        *words,
    ]
    return shell.start(*command, env=environment, start_new_session=True)


def workers(launcher):
    return psutil.Process(launcher.pid).children()


def until_a_step_is_logged(out):
    before = len(metrics(out)) if (out / "metrics.jsonl").exists() else 0
    shell.until(
        lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") > before
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
