"""Checks stagerun on this machine's GPUs against plain transformers, and then measures its speed.

It needs no network, installs nothing for good, and ends within 9 minutes. The report is written as it goes,
and a failure stops nothing.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
MINUTES = 8.8
# The tests may use this share of the time, so that the benchmark gets its turn.
TESTS_SHARE = 0.55
DESCRIBE = """
import importlib.metadata as packages, os, platform, torch
print("Python", platform.python_version(), "on", os.cpu_count(), "cores, with CUDA", torch.version.cuda)
for name in ("torch", "transformers", "peft", "triton", "liger-kernel", "bitsandbytes"):
    print(name, next((it.version for it in packages.distributions(name=name)), "is not installed"))
for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GB")
"""


def pytest_runtest_logreport(report):
    """pytest loads this file as a plugin, so that a test's result is in the report as soon as it is known."""
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        name = report.nodeid.rpartition("::")[2]
        detail = "" if report.passed else f"\n{report.longreprtext[-8000:]}"
        print(f"{report.outcome:8}{report.duration:4.0f} s  {name}{detail}", file=sys.__stdout__, flush=True)


class Report:
    def __init__(self, file, environment):
        self._file, self._environment = file, environment
        self.failures = []

    def say(self, text):
        for stream in (sys.stdout, self._file):
            print(text, file=stream, flush=True)

    def run(self, title, words, seconds):
        self.say(f"\n## {title}\n")
        start = time.monotonic()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with subprocess.Popen([sys.executable, *words], cwd=ROOT, env=self._environment, **options) as child:
            timer = threading.Timer(max(0, seconds), kill_with_children, [child.pid])
            timer.start()
            try:
                for line in child.stdout:
                    self.say(line.rstrip())
            finally:
                timer.cancel()
        took = time.monotonic() - start
        if child.returncode:
            self.failures.append(f"{title} (out of time)" if took >= seconds else title)
        self.say(f"\nThat took {took:.0f} s.")


def kill_with_children(pid):
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu is a rehearsal")
    parser.add_argument("--wheels", type=Path, help="the folder that wheels.py filled")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--only", choices=["tests", "speed"])
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the limit, for a slower machine")
    options = parser.parse_args()
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. Fill it with benchmarks/gpu/wheels.py.")
    return options


def main():
    options, start = arguments(), time.monotonic()

    def left():
        return 60 * options.minutes - (time.monotonic() - start)

    with tempfile.TemporaryDirectory() as scratch, options.report.open("w") as file:
        site = f"{scratch}/site"
        path = [site, str(ROOT), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
        environment |= {"HF_HUB_OFFLINE": "1", "STAGERUN_CHECK_DEVICE": options.device}
        # Other plugins on the machine would be imported by every worker, and some start CUDA.
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        report = Report(file, environment)
        report.say(f"# stagerun's check on {options.device}, {time.strftime('%Y-%m-%d')}")
        if options.wheels:
            wheels = map(str, options.wheels.resolve().glob("*.whl"))
            install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
            report.run("Wheels", [*install, f"--target={site}", *wheels], left())
        report.run("Machine", ["-c", DESCRIBE], left())
        if options.only != "speed":
            workers = min(12, max(1, len(os.sched_getaffinity(0)) * 3 // 4))
            words = ["-m", "pytest", "tests/gpu/test_gpu.py", "-k", options.k, f"--basetemp={scratch}/tests"]
            words += ["-p", "xdist.plugin", f"-n{workers}", "--maxschedchunk=1"]
            words += ["-p", "check", "-p", "no:cacheprovider", "-p", "no:terminal"]
            report.run("Tests", words, left() if options.only else left() * TESTS_SHARE)
        if options.only != "tests":
            report.run("Speed of generation", [HERE / "generate.py", f"--device={options.device}"], left())
            report.run("Speed of training", [HERE / "speed.py", f"--device={options.device}"], left())
        verdict = f"FAILED: {', '.join(report.failures)}." if report.failures else "All passed."
        report.say(f"\n{verdict} It took {time.monotonic() - start:.0f} s. The report is {options.report}")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
