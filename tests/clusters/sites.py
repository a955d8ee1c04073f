"""A test cluster, and the `torchx` command run inside it. LSF is a stand-in. The others are real."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import shell

IMAGE = "localhost:5000/stagerun-test:1"
AWKWARD = "a b 'c' \"d\", $HOME $$ $(HOME) ${app_id} `id` %j \\ é\n#BSUB -q none"
# Rounding depends on them, and containers do not inherit the tests' environment.
THREADS = {"OMP_NUM_THREADS": "1"}
_SUBMIT = """
import json, sys
from torchx.runner import get_runner
from stagerun import components
component, words, flags, scheduler, cfg = json.load(sys.stdin)
print(get_runner().run(getattr(components, component)(*words, **flags), scheduler, cfg))
"""


class Site:
    def __init__(self, name, folder, shared):
        self.name, self.folder, self.shared = name, folder, shared
        self.script = shell.ROOT / "schedulers" / name / "cluster.sh"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("DOCKER_", "KUBE"))}
        self.env |= {"KUBECONFIG": str(folder / "kubeconfig"), "TORCHXCONFIG": "", "HF_HUB_OFFLINE": "1"}
        self.env |= {"HF_HOME": str(shared / "hub"), "LSF_MINUTE_SECONDS": "20"}
        self.env["PATH"] = f"{shell.ROOT}/.clusters/kubernetes/bin:/usr/bin:{os.environ['PATH']}"
        self._poller = None

    def start(self):
        # Two workers may install at once, and apt would refuse the second.
        subprocess.run(["flock", shell.ROOT / "schedulers", self.script, "install"], check=True)
        subprocess.run(
            [self.script, "start", self.folder], check=True, env=self.env | {"PYTHON": sys.executable}
        )

    def stop(self):
        if self._poller:
            self._poller.communicate()
        subprocess.run([self.script, "stop", self.folder], check=True)

    def run(self, *words, status=0, env=None, text=None):
        done = subprocess.run(
            [self.script, "enter", self.folder, *map(str, words)],
            env=self.env | (env or {}),
            cwd=self.shared,
            input=text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert status is None or done.returncode == status, done.stdout
        return done.stdout

    def torchx(self, *words, **options):
        return self.run(shell.BIN / "torchx", *words, **options)

    def poll(self, *words):
        """What a `torchx` command prints to stdout, whether or not it fails. One process runs them all."""
        if not self._poller or self._poller.poll() is not None:
            self._poller = subprocess.Popen(
                [self.script, "enter", self.folder, sys.executable, Path(__file__).with_name("poller.py")],
                env=self.env,
                cwd=self.shared,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        print(json.dumps(words), file=self._poller.stdin, flush=True)
        return json.loads(self._poller.stdout.readline())

    def submit(self, component, *words, cfg=None, flags=None, **options):
        """Returns the handle. Under `local_docker`, `torchx run` itself would wait for the end."""
        flags = self.flags() | (flags or {})
        flags["env"] = THREADS | flags.get("env", {})
        call = [component, list(map(str, words)), flags, self.name, cfg or {}]
        return self.run(sys.executable, "-c", _SUBMIT, text=json.dumps(call), **options).splitlines()[-1]

    def flags(self):
        """For a container: the image has no Python, so this machine's is mounted into it."""
        if self.name not in ("k8s", "local_docker"):
            return {}
        binds = {path: ["readonly"] for path in (sys.base_prefix, sys.prefix, shell.ROOT)}
        # On Docker, stagerun must mount a pipeline job's own paths.
        binds[self.shared if self.name == "k8s" else self.shared / "exchange"] = []
        mounts = [
            word
            for path, more in binds.items()
            for word in ("type=bind", f"src={path}", f"dst={path}", *more)
        ]
        return {"image": IMAGE, "mounts": mounts, "cpu": -1}

    def words(self):
        flags = [f"--{k}={','.join(v) if k == 'mounts' else v}" for k, v in self.flags().items()]
        return [*flags, *(f"--env={name}={value}" for name, value in THREADS.items())]

    def status(self, handle):
        output = self.poll("status", "--json", handle)
        assert output.endswith("}\n"), output
        return json.loads(output.splitlines()[-1])

    def wait(self, handle, state="SUCCEEDED"):
        """Returns the log."""
        log = self.torchx("log", "--tail", handle, status=None)
        until(lambda: self.status(handle)["state"] in ("SUCCEEDED", "FAILED", "CANCELLED"))
        assert (found := self.status(handle))["state"] == state, f"{found}\n{log}"
        return log

    def see(self, handle, text):
        until(lambda: text in self.poll("log", handle))


def until(condition, seconds=200):
    """A scheduler's own commands answer each question, so asking more often would slow the job."""
    shell.until(lambda: condition() or time.sleep(0.3), seconds)


def job_id(handle):
    return handle.rpartition("/")[2]
