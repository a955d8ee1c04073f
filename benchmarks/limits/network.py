"""Two ranks, each pinned to a core, in network namespaces whose link can be slowed. It needs root."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

CORES = sorted(os.sched_getaffinity(0))[:2]
_ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Network:
    def __init__(self, ends, address):
        self.ends, self.address = ends, address
        """For each rank, its namespace and its interface. Ranks with the same share the link's rate."""

    def limit(self, mbit):
        for namespace, interface in set(self.ends) if mbit else ():
            shape = f"tbf rate {mbit}mbit burst 256kb latency 400ms"
            _run(f"tc -n {namespace} qdisc replace dev {interface} root {shape}")

    def bytes_sent(self):
        return sum(
            int(_run(f"ip netns exec {namespace} cat /sys/class/net/{interface}/statistics/tx_bytes"))
            for namespace, interface in set(self.ends)
        )

    @contextlib.contextmanager
    def ranks(self, command, log, environment=None):
        """Yields their processes, and kills those that are left at the end."""
        shared = os.environ | (environment or {}) | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        shared |= {"MASTER_ADDR": self.address, "MASTER_PORT": "29500"}
        shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        with contextlib.ExitStack() as stack:
            output, processes = stack.enter_context(open(log, "w")), []
            for rank, (namespace, interface) in enumerate(self.ends):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": interface}
                words = ["ip", "netns", "exec", namespace, "taskset", "-c", str(CORES[rank]), *command]
                processes.append(stack.enter_context(running(words, env=shared | own, stdout=output)))
            yield processes


@contextlib.contextmanager
def running(words, stdout=subprocess.DEVNULL, **options):
    process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=stdout, stderr=stdout, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def shared_link():
    """Both directions share one rate, as on a hub or on Wi-Fi."""
    with _namespace("a") as namespace:
        yield Network([(namespace, "lo")] * 2, "127.0.0.1")


@contextlib.contextmanager
def delayed_link(milliseconds):
    """Each direction has its own rate, and this delay. It needs Debian's vde-switch and vde-wirefilter."""
    with _namespace("a") as first, _namespace("b") as second, tempfile.TemporaryDirectory() as folder:
        inside, hub = ["ip", "netns", "exec", first], Path(folder) / "hub"
        ends = [(first, "tap0"), (second, "tap1")]
        for _, tap in ends:
            _run(f"ip -n {first} tuntap add {tap} mode tap")
        with running([*inside, "vde_switch", "--hub", "--tap", "tap0", "--sock", hub]):
            time.sleep(1)
            with running([*inside, "wirefilter", "-v", f"{hub}:tap://tap1", "-d", str(milliseconds)]):
                time.sleep(1)
                _run(f"ip -n {first} link set tap1 netns {second}")
                for (namespace, tap), address in zip(ends, _ADDRESSES, strict=True):
                    _run(f"ip -n {namespace} address add {address}/24 dev {tap}")
                    _run(f"ip -n {namespace} link set {tap} up")
                yield Network(ends, _ADDRESSES[0])


@contextlib.contextmanager
def _namespace(suffix):
    name = f"stagerun-{os.getpid()}-{suffix}"
    _run(f"ip netns add {name}")
    try:
        _run(f"ip -n {name} link set lo up")
        yield name
    finally:
        _run(f"ip netns delete {name}")


def _run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
