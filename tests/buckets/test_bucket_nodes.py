"""Nodes in network and mount namespaces of their own, which have only the bucket in common."""

import os
import signal
import subprocess
import sys

import s3
import shell
import soaking

# An empty folder of the node's own hides the tests' files, and takes all that the node writes.
_NODE = """
ip link set lo up
until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done
ip address add 10.77.0.$0/24 dev eth0 && ip link set eth0 up
hostname 10.77.0.$0
for folder in "$HOME" /dev/shm; do mount -t tmpfs tmpfs "$folder"; done
cd "$HOME" && exec "$@"
"""


def start_node(address, first, words, home):
    own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME", "HF_HOME"), str(home))
    env = os.environ | own | {"GLOO_SOCKET_IFNAME": "eth0"}
    command = [sys.executable, "-m", "stagerun.apps.launcher", "--nnodes=2", "--nproc-per-node=1"]
    command += [
        f"--node-rank={address - first}",
        f"--master-addr=10.77.0.{first}",
        "-m",
        "stagerun.apps.train",
    ]
    namespaces = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    node = subprocess.Popen(
        [*namespaces, "bash", "-c", _NODE, str(address), *command, *words],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    shell.until(lambda: os.readlink(f"/proc/{node.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    link = f"link add node{address} master cluster up type veth peer name eth0 netns {node.pid}"
    subprocess.run(["ip", *link.split()], check=True)
    return node


def test_two_nodes_are_killed_inside_a_save_and_two_fresh_ones_finish(job, url, out, proxy, tmp_path_factory):
    home = tmp_path_factory.getbasetemp()
    inputs = {
        "model__name": job.model,
        "data__path": job.data,
        "data__eval_path": job.keys["data__eval_path"],
    }
    inputs = {key: s3.upload(path, f"{url}/in/{path.name}") for key, path in inputs.items()}
    words, nodes = job.words(f"{url}/run", model__export_dtype="fp32", **inputs), []

    def kill_them(request):
        if request.command == "PUT" and request.key.endswith("step-6/state.json") and len(nodes) == 2:
            # Their processes take a moment to die, in which the save could end.
            proxy.down = True
            for node in nodes:
                node.kill()

    proxy.before = kill_them
    try:
        nodes += [start_node(address, 10, words, home) for address in (10, 11)]
        for node in nodes:
            shell.finish(node, -signal.SIGKILL)
        left = s3.names(f"{url}/run/checkpoints/step-6")
        assert sum("distcp" in name for name in left) == 2 and "manifest.json" not in left
        nodes += [start_node(address, 12, words, home) for address in (12, 13)]
        proxy.down = False
        output = "".join(map(shell.finish, nodes[2:]))
    finally:
        for node in nodes:
            node.kill()
    assert "lock to lapse" in output and "Resuming after step 3" in output
    job.assert_identical(s3.download(f"{url}/run", out))


def test_random_kills_behind_a_proxy_that_fails(job, proxy, tmp_path_factory):
    """A short form of benchmarks/soak.py --bucket."""
    proxy.rate = 0.05
    hits, _ = soaking.soak(
        job, 6, 0, s3.new_url, lambda url: s3.download(url, tmp_path_factory.mktemp("run")), 4
    )
    assert hits.total() >= 6
