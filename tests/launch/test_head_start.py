"""Workers that the launcher starts before torchrun would, with real processes."""

import contextlib
import os

import psutil
import pytest
import shell
from launchers import free_port
from ranks import overrides
from steps import assert_reference_scores

pytestmark = pytest.mark.slow


def launcher(llama, data, out, *flags):
    keys = {"model__name": llama, "data__path": data, "out": str(out).replace("$", "$$")}
    keys |= {"model__precision": "fp32", "report__html": False}
    words = [
        "-m",
        "stagerun.apps.launcher",
        "--nproc_per_node",
        "2",
        *flags,
        "-m",
        "--",
        "stagerun.apps.infer",
    ]
    process = shell.start("python", *words, *overrides(keys), start_new_session=True)
    shell.until(lambda: len(psutil.Process(process.pid).children()) == 2)
    return process, psutil.Process(process.pid).children()


def test_they_become_the_ranks_and_write_to_torchruns_logs(llama, rows, data, tmp_path):
    out, logs, seen = tmp_path / "a $run", tmp_path / "logs", set()
    process, early = launcher(llama, data, out, "--standalone", "--tee=3", f"--log-dir={logs}")
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            seen |= {it.pid for it in psutil.Process(process.pid).children()}
        with contextlib.suppress(psutil.TimeoutExpired):
            early[0].wait(0.05)
    assert process.returncode == 0 and seen <= {it.pid for it in early}
    assert "Done. 13 rows" in next(logs.rglob("0/stdout.log")).read_text()
    assert_reference_scores(llama, rows, out)


@pytest.mark.parametrize("is_killed", [False, True])
def test_they_end_with_a_launcher_that_never_met_its_peers(llama, data, out, is_killed):
    meeting = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-conf=join_timeout=1",
    ]
    process, early = launcher(llama, data, out, "--nnodes=2", *meeting)
    if is_killed:
        process.kill()
    assert process.wait(60) and not os.path.exists(out)
    shell.until(lambda: not any(it.is_running() and it.status() != psutil.STATUS_ZOMBIE for it in early))
