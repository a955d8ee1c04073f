"""A signal, to whichever process, saves one agreed step and ends every node with status 75."""

import contextlib
import os
import signal

import psutil
import pytest
import shell
from faults import at_step, on_call, send, sleep
from launchers import SLOW_STEPS, free_port, launch, until_a_step_is_logged, workers
from ranks import metrics
from runs import checkpoints


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
@pytest.mark.parametrize("rank", [2, None])
def test_a_signal_to_one_rank_or_all_saves_one_step_on_all(job, out, number, rank):
    output = job.run(out, at_step(1, send(number), rank), count=3).stopped().output
    assert f"Stopped by {number.name}, and saved step 1" in output
    assert checkpoints(out) == ["step-1"] and len(metrics(out)) == 1


def test_the_time_budget_stops_the_run_in_the_same_way(job, out):
    assert "time.budget_minutes" in job.run(out, time__budget_minutes=1e-6).stopped().output
    job.run(out, time__budget_minutes=1e-6).stopped()
    assert checkpoints(out) == ["step-1", "step-2"]


def _signal_and_go_on_slowly():
    send()()
    sleep(100)()


def test_a_signal_during_start_up_ends_every_rank_at_once(job, out):
    slow = on_call("stagerun.runtime.backends.base.ModelBackend.load", _signal_and_go_on_slowly, rank=1)
    assert "nothing new to save" in job.run(out, slow, count=3).stopped().output
    job.run(out).succeeded()
    job.assert_identical(out)


def test_a_stop_does_not_wait_for_an_evaluation_which_the_next_run_makes_up(job, out):
    job.run(out, at_step(4, send(), rank=1)).stopped()
    assert "step-4" in checkpoints(out) and len(metrics(out)) == 3
    job.run(out).succeeded()
    job.assert_identical(out)


@pytest.mark.slow
def test_signals_to_the_launcher_or_its_group_then_a_save_of_45_seconds(job, out):
    launcher = launch(job.words(out), SLOW_STEPS)
    until_a_step_is_logged(out)
    os.killpg(launcher.pid, signal.SIGUSR1)
    assert "and saved step" in shell.finish(launcher, 75)

    launcher = launch(job.words(out, checkpoint__every=0), SLOW_STEPS, "on_call(WRITE, sleep(45), rank=1)")
    until_a_step_is_logged(out)
    # Slurm signals the launcher and the workers, twice.
    for process in 2 * [launcher, *workers(launcher)]:
        process.terminate()
    output = shell.finish(launcher, 75)
    assert "and saved step" in output and "Traceback" not in output
    job.run(out).succeeded()
    job.assert_identical(out)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["training", "starting"])
def test_a_signal_to_one_node_gives_75_on_every_node(job, out, moment):
    port = free_port()
    flags = ["--nnodes=2", "--nproc-per-node=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}"]
    nodes = [launch(job.words(out), SLOW_STEPS, flags=flags) for _ in range(2)]
    if moment == "training":
        until_a_step_is_logged(out)
    else:
        shell.until(lambda: psutil.Process(nodes[1].pid).num_threads() > 1)
    nodes[1].send_signal(signal.SIGUSR2)
    output = "".join(shell.finish(node, 75) for node in nodes)
    assert output.count("Run the same command") == 1 and "Traceback" not in output


@pytest.mark.slow
def test_workers_do_not_outlive_their_launcher(job, out):
    launcher = launch(job.words(out), "at_step(2, sleep(300))")
    until_a_step_is_logged(out)
    orphans = workers(launcher)
    assert len(orphans) == 2
    launcher.kill()
    # They hold the launcher's output open, so it closes only once they are gone.
    shell.finish(launcher, -9)
    for orphan in orphans:
        with contextlib.suppress(psutil.NoSuchProcess):
            shell.until(lambda orphan=orphan: orphan.status() == psutil.STATUS_ZOMBIE, 10)
