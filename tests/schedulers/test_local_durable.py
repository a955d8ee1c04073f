"""The local scheduler, driven through the `torchx` command."""

import contextlib
import os
import signal

import psutil
import pytest
import shell
from ranks import metrics
from torchx import specs
from torchx.runner import get_runner

from stagerun import components

# Leaves a stray process in a session of its own, and takes a second to stop.
SAVER = 'setsid sleep 300 & echo $! > stray; trap "sleep 1; echo saved; exit 75" TERM'
SAVER += "; echo ready; sleep 300 & wait"


def submit(folder, script, *flags):
    words = [
        "run",
        "-s",
        "local_durable",
        *flags,
        "stagerun.components.sh",
        "--entrypoint",
        "bash",
        "--",
        "-c",
        script,
    ]
    return follow(shell.start("torchx", *words, cwd=folder), "ready")


def follow(process, text):
    handle = next(line for line in process.stdout if line.startswith("local_durable://")).strip()
    next(line for line in process.stdout if text in line)
    return process, handle


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def state(handle):
    with get_runner() as runner:
        return runner.status(handle).state.name


@pytest.mark.slow
def test_another_process_sees_a_job_and_cancels_it_after_its_save(tmp_path):
    process, handle = submit(tmp_path, SAVER)
    assert "RUNNING" in shell.run("torchx", "status", handle)
    assert handle in shell.run("torchx", "list", "-s", "local_durable")
    shell.run("torchx", "cancel", handle)
    assert gone((tmp_path / "stray").read_text())
    assert "CANCELLED" in shell.run("torchx", "status", handle)
    assert shell.run("torchx", "log", handle) == "sh/0 ready\nsh/0 saved\n"
    shell.finish(process, 75)


@pytest.mark.slow
def test_a_second_ctrl_c_or_the_end_of_the_grace_period_kills(tmp_path):
    stubborn = "trap '' TERM; echo $$ > pid; echo ready; sleep 300"
    for flags in ([], ["-cfg", "grace_seconds=1"]):
        process, handle = submit(tmp_path, stubborn, *flags)
        process.send_signal(signal.SIGINT)
        assert "Stopping the job" in process.stdout.readline()
        if not flags:
            process.send_signal(signal.SIGINT)
        shell.finish(process, 1)
        assert state(handle) == "CANCELLED" and gone((tmp_path / "pid").read_text())


@pytest.mark.slow
def test_a_job_stops_with_its_submitter_unless_it_is_detached(tmp_path):
    kept, kept_handle = submit(tmp_path, SAVER, "-cfg", "detach=True")
    attached, handle = submit(tmp_path, SAVER)
    for process in (kept, attached):
        process.kill()
        shell.finish(process, -9)
    shell.until(lambda: state(handle) == "CANCELLED")
    assert "saved" in shell.run("torchx", "log", handle)
    assert state(kept_handle) == "RUNNING"
    shell.run("torchx", "cancel", kept_handle)


def test_a_job_whose_supervisor_is_killed_fails_and_leaves_nothing(tmp_path):
    process, handle = submit(tmp_path, SAVER)
    [supervisor] = psutil.Process(process.pid).children()
    supervisor.kill()
    shell.finish(process, 1)
    assert state(handle) == "FAILED" and gone((tmp_path / "stray").read_text())


def test_retries_are_bounded_and_a_missing_program_is_named(tmp_path):
    with get_runner() as runner:
        app = components.sh("bash", "-c", f"echo >> {tmp_path}/tries; exit 3", max_retries=2)
        status = runner.wait(runner.run(app, "local_durable"), 0.1)
        assert (status.state, status.num_restarts) == (specs.AppState.FAILED, 2) and "status 3" in status.msg
        assert (tmp_path / "tries").read_text() == "\n" * 3
        status = runner.wait(runner.run(components.sh(entrypoint="no-such-program"), "local_durable"), 0.1)
        assert status.state == specs.AppState.FAILED and "no-such-program" in status.msg


@pytest.mark.slow
def test_training_survives_a_crash_by_retrying_and_ctrl_c_by_saving(job, out):
    command = [
        "torchx",
        "run",
        "components.py:pipeline_train",
        "--max_retries=1",
        *job.words(out, train__steps=10**6),
    ]
    process, _ = follow(shell.start(*command), "tokens/s")
    shell.until((out / "checkpoints/step-3").exists)
    psutil.Process(process.pid).children(recursive=True)[-1].kill()
    next(line for line in process.stdout if "Resuming after step" in line)
    next(line for line in process.stdout if "tokens/s" in line)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    output = shell.finish(process, 75)
    assert "and saved step" in output and "Traceback" not in output
    assert [line["step"] for line in metrics(out)] == list(range(1, len(metrics(out)) + 1))
    assert all(gone(member.pid) for member in family)


def test_installing_stagerun_changes_neither_the_default_scheduler_nor_the_builtins(tmp_path):
    code = "import torchx.schedulers as s; print(s.get_default_scheduler_name())"
    without_plugins = shell.run(
        "python", "-c", code, cwd=tmp_path, env=os.environ | {"TORCHX_PLUGINS_SOURCE": "0"}
    )
    assert shell.run("python", "-c", code, cwd=tmp_path) == without_plugins == "local_docker\n"
    assert "utils.echo" in shell.run("torchx", "builtins", cwd=tmp_path)
