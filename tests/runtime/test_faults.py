"""Hangs, numbers that are not finite, full disks, too little memory, and two jobs in one folder."""

import os
import re
import resource
import subprocess
import sys
import threading
from functools import partial

import pytest
import shell
import torch
from faults import WRITE, at_step, on_call, sleep
from ranks import metrics, train
from reference import weights
from runs import checkpoints

from stagerun.common.errors import JobError
from stagerun.storage import lock
from stagerun.tasks.causal_lm import CausalLM


def _the_place_where_it_hangs():
    sleep(100)()


@pytest.mark.slow
def test_a_hung_step_dumps_every_ranks_stack_and_fails(job, out):
    hang = at_step(5, _the_place_where_it_hangs, rank=1)
    output = (
        job.run(out, hang, count=3, time__step_minutes=0.1).refused("Step 5 took over 0.1 minutes").output
    )
    assert all(output.count(f"Rank {rank}, MainThread") == 1 for rank in range(3))
    assert "_the_place_where_it_hangs" in output and output.endswith("raise time.step_minutes.\n")


def test_start_up_has_a_timeout_of_its_own(job, out):
    slow = on_call("stagerun.runtime.backends.base.ModelBackend.load", sleep(100), rank=0)
    job.run(out, slow, time__startup_minutes=0.03).refused("start-up took over", "raise time.startup_minutes")


def _poison(row, what):
    def poisoned(_, losses, pack):
        if row not in pack.rows:
            return losses.sum()
        if what == "gradient":
            losses.register_hook(lambda gradient: gradient * torch.inf)
        return losses.sum() * (torch.nan if what == "loss" else 1)

    CausalLM.loss = poisoned


@pytest.mark.parametrize("what", [pytest.param("loss", marks=pytest.mark.slow), "gradient"])
def test_a_step_that_is_not_finite_is_named_and_never_applied(job, out, what):
    outcome = job.run(out, partial(_poison, 17, what)).refused("is not finite", "train.nonfinite=skip")
    step, rows = re.search(
        rf"The {what} of step (\d+) is not finite, on \S+, lines ([\d, ]+)", outcome.output
    ).groups()
    assert 18 in map(int, rows.split(",")) and int(step) > 1
    assert len(metrics(out)) == int(step) - 1 and f"step-{int(step) - 1}" in checkpoints(out)
    job.run(out).succeeded()
    job.assert_identical(out)


def test_a_key_skips_such_steps(job, out):
    output = job.run(out, partial(_poison, 17, "loss"), train__nonfinite="skip").succeeded().output
    skipped = [line for line in metrics(out) if line.get("skipped")]
    assert len(skipped) == output.count("The step is skipped") == 3
    assert all(line["loss"] is None for line in skipped)
    assert all(tensor.isfinite().all() for tensor in weights(out / "model").values())


def test_skipping_gives_up_when_every_step_is_bad(llama, data, out):
    keys = {"train__nonfinite": "skip", "train__steps": 20, "train__microbatches": 2}
    train(2, llama, data, out, before=partial(_poison, 0, "loss"), **keys).refused("the 10 steps before it")


def test_weights_that_overflow_reach_no_checkpoint_and_no_export(llama, data, out):
    train(2, llama, data, out, train__lr=1e39, train__steps=1).refused("not finite, so it was not saved")
    assert not list(out.glob("checkpoints/step-1")) and not (out / "model").exists()


def _fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


@pytest.mark.parametrize("background", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_full_disk_keeps_the_last_good_checkpoint(job, out, background):
    """A limit on file size stands in for the disk: real writes fail part of the way through."""
    full = on_call(WRITE, _fill_the_disk, rank=1, mentioning="step-6")
    outcome = job.run(out, full, checkpoint__keep=1, checkpoint__background=background)
    outcome.refused("Could not save step 6: File too large", "step-3 is intact")
    assert checkpoints(out) == ["step-3"]
    job.run(out).succeeded()
    job.assert_identical(out)


def _allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_keys_to_change(job, out):
    job.run(out, at_step(2, _allocate_too_much, rank=1)).refused(
        "rank 1 ran out of memory", "data.micro_tokens"
    )


@pytest.mark.slow
def test_a_second_job_is_refused_while_the_first_lives(job, tmp_path, out):
    outcomes = []
    hold = at_step(4, partial(shell.until, (tmp_path / "go").exists))
    first = threading.Thread(target=lambda: outcomes.append(job.run(out, hold)))
    first.start()
    shell.until((out / "metrics.jsonl").exists)
    second = job.run(out)
    (tmp_path / "go").touch()
    first.join()
    second.refused("Another job is running")
    outcomes[0].succeeded()
    job.assert_identical(out)


def _steal_the_lock(out):
    (out / ".lock").unlink()
    sleep(100)()


def test_a_job_that_loses_its_lock_ends(job, out):
    job.run(out, at_step(2, partial(_steal_the_lock, out), rank=0)).refused("lost its lock")


HOLDER = """
import pathlib, socket, sys
socket.gethostname = lambda: "another-node"
from stagerun.storage import lock
lock._LEASE_SECONDS = 3
with lock.held(pathlib.Path(sys.argv[1]), print):
    print(flush=True)
    input()
"""


@pytest.mark.slow
def test_a_lock_from_another_node_holds_while_its_job_lives_and_no_longer(out, monkeypatch):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 3)
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert "another-node" in (out / ".lock").read_text()
        with pytest.raises(JobError, match="Another job"), lock.held(out, print):
            pass
        holder.kill()
    with lock.held(out, print):
        assert str(os.getpid()) in (out / ".lock").read_text()
