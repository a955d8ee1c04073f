"""The sockets on which a real job on one machine listens."""

import contextlib
import ipaddress
import os
import subprocess
import sys

import launchers
import psutil
import pytest
import shell
from torchx import specs

from stagerun import components

pytestmark = pytest.mark.slow
PROGRAM = """
import psutil, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
for process in (psutil.Process(), psutil.Process().parent()):
    for it in process.net_connections("tcp"):
        if it.status == psutil.CONN_LISTEN:
            print(f"<{it.laddr.ip}>", flush=True)
dist.barrier()
"""


def listening_until_the_end(started):
    found = set()
    while any(it.poll() is None for it in started):
        for launcher in started:
            with contextlib.suppress(psutil.Error):
                for process in [psutil.Process(launcher.pid), *launchers.workers(launcher)]:
                    found |= {it.laddr for it in process.net_connections() if it.status == psutil.CONN_LISTEN}
        with contextlib.suppress(subprocess.TimeoutExpired):
            started[0].wait(0.1)
    for launcher in started:
        shell.finish(launcher)
    return found


@pytest.mark.parametrize("nodes", ["1", "2", "2:3"])
def test_a_pipeline_job_listens_only_on_loopback(job, out, nodes):
    count = int(nodes[0])
    flags = [f"--nnodes={nodes}", f"--nproc-per-node={2 // count}", "--rdzv-backend=c10d"]
    flags += [f"--rdzv-endpoint=localhost:{launchers.free_port()}", "--rdzv-conf=last_call_timeout=1"]
    words = job.words(out, train__steps=2, report__html=False)
    found = listening_until_the_end([launchers.launch(words, flags=flags) for _ in range(count)])
    assert len(found) >= 3 and all(ipaddress.ip_address(it.ip).is_loopback for it in found), found


def test_so_does_a_program_in_an_image_without_stagerun(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    role = components.ddp(script="program.py", rdzv_conf="timeout=90").roles[0]
    role = specs.macros.Values("", "job", "0", "RANK0").apply(role)
    script = role.args[1].replace(f"-x {sys.executable}", "-x /elsewhere")
    environment = os.environ | role.env | {"PATH": f"{shell.BIN}:{os.environ['PATH']}"}
    output = shell.run("/bin/bash", "-c", script, cwd=tmp_path, env=environment)
    assert output.count("<") == output.count("<127.0.0.1>") >= 4, output
