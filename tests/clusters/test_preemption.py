"""Interrupted jobs finish by themselves, bit for bit as an unbroken run."""

import re
from pathlib import Path

import pytest
import shell
from sites import job_id

TASK = f"{Path(__file__).parent}/pause.py:Pause"
SAVER = "[ -e $0 ] && exit; trap 'touch $0; exit 75' TERM USR1; echo ready; sleep 300 & wait"


def paused(site, job, out, folder, j="2x1", **cfg):
    flags = {"j": j, "env": {"PAUSE": str(folder)}}
    handle = site.submit("pipeline_train", *job.words(out, code__task=TASK), flags=flags, cfg=cfg)
    shell.until((folder / "paused").exists)
    return handle


def release_when_told(site, handle, folder):
    site.see(handle, "Waiting for the ranks to save")
    (folder / "released").touch()


def preempt(site):
    site.run("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", "--wrap", "true")


def evict(site, handle, index):
    """Returns the Job's name."""
    name = job_id(handle).partition(":")[2]
    pod = re.search(rf"{name}-{index}-\w+", site.run("kubectl", "get", "pods"))[0]
    eviction = f'{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{pod}"}}}}'
    site.run(
        "kubectl", "create", "--raw", f"/api/v1/namespaces/default/pods/{pod}/eviction", "-f-", text=eviction
    )
    return name


@pytest.mark.on("sbatch")
def test_a_job_preempted_by_a_higher_partition(site, job, out, exchange):
    handle = paused(site, job, out, exchange)
    preempt(site)
    release_when_told(site, handle, exchange)
    assert "Resuming after step 4" in site.wait(handle)
    assert site.status(handle)["num_restarts"] == 1
    job.assert_identical(out)


@pytest.mark.on("sbatch")
@pytest.mark.parametrize("partition", ["abrupt", "cancelling"])
def test_a_job_preempted_with_no_grace_time(site, exchange, partition):
    flags = {"entrypoint": "bash"}
    handle = site.submit("sh", "-c", SAVER, exchange / "saved", flags=flags, cfg={"partition": partition})
    site.see(handle, "ready")
    preempt(site)
    site.wait(handle)
    assert site.status(handle)["num_restarts"] >= 1


@pytest.mark.on("sbatch", "bsub")
def test_a_job_that_reaches_its_time_limit(site, job, out, exchange):
    # Slurm warns up to a minute early. The stand-in's minutes are short.
    limits = {"time": 2, "signal_lead": 30} if site.name == "sbatch" else {"time": 4, "signal_lead": 60}
    handle = paused(site, job, out, exchange, signal="usr1", **limits)
    release_when_told(site, handle, exchange)
    log = site.wait(handle)
    assert "Got SIGUSR1" in log and "Resuming after step 4" in log
    job.assert_identical(out)


@pytest.mark.on("sbatch")
def test_a_warning_right_after_another_signal_is_never_lost(site, exchange):
    flags = {"entrypoint": "bash"}
    handles = [
        site.submit("sh", "-c", SAVER, exchange / str(n), flags=flags, cfg={"signal": "USR1"})
        for n in range(6)
    ]
    for handle in handles:
        site.see(handle, "ready")
    # Slurm's own warning is this pair. The test's cluster has one process table.
    site.run(
        "sh",
        "-c",
        "for pid in $(pgrep -P $(pgrep -d, slurmstepd) -f 'job.sh lead'); do kill -CONT $pid; kill -USR1 "
        "$pid; done",
    )
    shell.until(lambda: len(list(exchange.iterdir())) == len(handles), 20)
    for handle in handles:
        site.torchx("cancel", handle)


@pytest.mark.on("k8s")
@pytest.mark.parametrize("victim", [0, 1])
def test_a_job_whose_pod_is_evicted_uses_no_retry(site, job, out, exchange, victim):
    handle = paused(site, job, out, exchange)
    name = evict(site, handle, victim)
    release_when_told(site, handle, exchange)
    assert "Resuming after step 4" in site.wait(handle)
    assert (
        site.run("kubectl", "get", "job", name, "-o", "jsonpath={.spec.backoffLimit},{.status.failed}")
        == "0,"
    )
    job.assert_identical(out)


@pytest.mark.on("k8s")
def test_an_elastic_job_does_not_wait_for_an_evicted_pod(site, job, out, exchange):
    handle = paused(site, job, out, exchange, j="1:2x1")
    evict(site, handle, 1)
    release_when_told(site, handle, exchange)
    log = site.wait(handle)
    assert "Lost 1 of 2 nodes. The others carry on" in log and "Resuming after step 4" in log
    job.assert_equal_to_rounding(out)
