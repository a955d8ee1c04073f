"""With a range of nodes, a job outlives the loss of one, and takes in one that comes."""

import json
import signal

import psutil
import pytest
import shell
from launchers import SLOW_STEPS, free_port, launch, until_a_step_is_logged, workers

pytestmark = pytest.mark.slow
CONF = "keep_alive_interval=2,keep_alive_max_attempt=4"
CARRY_ON = "Lost 1 of 3 nodes. The others carry on"


@pytest.fixture
def start(job, out, tmp_path):
    """Starts a node. Its fifth step waits for a signal or for `start.release`."""
    port, nodes, released = free_port(), [], tmp_path / "released"

    def start(nnodes, *faults, last_call=1):
        conf = f"{CONF},last_call_timeout={last_call},is_host={int(not nodes)}"
        flags = [f"--nnodes={nnodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}"]
        hold = f"held_at(5, {str(released)!r})"
        nodes.append(launch(job.words(out), hold, *faults, flags=[*flags, f"--rdzv-conf={conf}"]))
        return nodes[-1]

    start.release = released.touch
    yield start
    for node in nodes:
        node.kill()


def until_held(out):
    shell.until(lambda: (out / "checkpoints/step-3").exists())
    shell.until(lambda: (out / "metrics.jsonl").read_text().count("\n") == 4)


def attempts(out):
    """For each, the step that it began after, and its ranks."""
    return [
        (it["after"], len(it["ranks"])) for it in json.loads((out / "attempts.json").read_text())["attempts"]
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_three_nodes_lose_one_for_good_and_finish_unaided(job, out, start, number):
    *others, victim = (start("2:3", last_call=5) for _ in range(3))
    until_held(out)
    doomed = [*workers(victim), victim]
    for process in doomed:
        process.send_signal(number)
    start.release()
    try:
        outputs = [shell.finish(node) for node in others]
    finally:
        for process in doomed if number == signal.SIGSTOP else ():
            process.kill()
    assert all(CARRY_ON in output and "Traceback" not in output for output in outputs), outputs
    assert attempts(out) == [(0, 3), (3, 2)]
    job.assert_equal_to_rounding(out)


def test_a_node_joins_and_then_one_leaves_and_no_step_is_lost(job, out, start):
    first = start("1:2")
    until_held(out)
    second = start("1:2", "at_step(6, sleep(1))", "at_step(6, signal_the_launcher)")
    assert "Got SIGTERM" in shell.finish(second, 75)
    output = shell.finish(first)
    assert "A node is waiting to join" in output and "Lost 1 of 2 nodes. The others carry on" in output
    assert attempts(out) == [(0, 1), (5, 2), (6, 1)]
    job.assert_equal_to_rounding(out)


@pytest.mark.parametrize(
    ("faults", "status"),
    [(["at_step(2, KILL, rank=1)"], 1), (["at_step(2, send(), rank=1)"], 75)],
    ids=["a rank fails", "a rank is told to stop"],
)
def test_with_every_node_still_there_the_job_ends_as_any_other(out, start, faults, status):
    for node in [start("1:2", *faults, last_call=30) for _ in range(2)]:
        assert "Lost" not in shell.finish(node, status)
    assert attempts(out) == [(0, 2)]


def test_a_signal_to_the_node_that_hosts_the_rendezvous_stops_all(out, start):
    host, other = (start("1:2", SLOW_STEPS, last_call=30) for _ in range(2))
    start.release()
    until_a_step_is_logged(out)
    host.terminate()
    output = shell.finish(host, 75) + shell.finish(other, 75)
    assert "and saved step" in output and "Lost" not in output and "Traceback" not in output


def test_the_local_scheduler_counts_a_job_that_lost_a_node_as_a_success(job, out):
    flags = ["-j", "1:2x1", "--rdzv_conf", f"{CONF},last_call_timeout=8"]
    words = job.words(out, train__epochs=60)
    run = shell.start("torchx", "run", "-s", "local_durable", "components.py:pipeline_train", *flags, *words)
    until_a_step_is_logged(out)
    family = psutil.Process(run.pid).children(recursive=True)
    launchers = [it for it in family if "stagerun.apps.launcher" in it.cmdline()]
    (guest,) = (it for it in launchers if "LISTEN" not in {own.status for own in it.net_connections()})
    guest.terminate()
    output = shell.finish(run)
    assert "Lost 1 of 2 nodes" in output and "SUCCEEDED" in output
