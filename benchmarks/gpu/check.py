"""Checks stagerun on this machine's GPUs against plain transformers, and then measures its speed.

It needs no network and installs nothing for good. Each of the two parts ends within 10 minutes. The report is
written as it goes, a failure stops nothing, and a summary comes last.
"""

import argparse
import collections
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
MINUTES = 9.4
# Training may use this share of the speed part's time, so that generation gets its turn.
TRAINING_SHARE = 0.65
# Some machines return only the end of a command's output.
SUMMARY_CHARACTERS = 10_000
PLUGINS = ["-p", "xdist.plugin", "-p", "check", "-p", "no:cacheprovider", "-p", "no:terminal"]
DESCRIBE = """
import importlib.metadata as packages, os, platform, torch
print("Python", platform.python_version(), "on", os.cpu_count(), "cores, with CUDA", torch.version.cuda)
for name in ("torch", "transformers", "peft", "triton", "liger-kernel", "bitsandbytes"):
    print(name, next((it.version for it in packages.distributions(name=name)), "is not installed"))
for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GB")
"""


def pytest_xdist_node_collection_finished(node, ids):
    """pytest loads this file as a plugin, so that all that is known is in the report if time runs out."""
    if node.gateway.id == "gw0":
        print(*(f"queued {it.rpartition('::')[2]}" for it in ids), sep="\n", file=sys.__stdout__, flush=True)


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        name = report.nodeid.rpartition("::")[2]
        detail = f"\n{report.longreprtext[-8000:]}" if report.failed else ""
        print(f"{report.outcome:8}{report.duration:4.0f} s  {name}{detail}", file=sys.__stdout__, flush=True)


def pytest_collectreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and report.failed:
        print(f"failed     0 s  {report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True)


def summary_of_tests(lines):
    """The counts, the failed tests with the last error of each, and those that did not finish."""
    outcomes, errors, name = {}, {}, None
    for line in lines:
        if found := re.fullmatch(r"(queued|passed|failed|skipped) +(?:\d+ s  )?(test.+)", line):
            name = found[2]
            outcomes[name] = found[1].replace("queued", "not finished")
        elif found := re.match(r"E +(.*(?:Error|Exception|failed its trial|ranks hung)\b.*)", line):
            errors[name] = found[1][:300]
    counts = collections.Counter(outcomes.values())
    yield ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "No test ran."
    failed = collections.defaultdict(list)
    for name in (it for it in outcomes if outcomes[it] == "failed"):
        failed[errors.get(name, "See above.")].append(name)
    for error, names in failed.items():
        yield f"failed: {', '.join(names[:3])}{f' and {len(names) - 3} more' * (len(names) > 3)}\n    {error}"
    for kind in ("not finished", "skipped"):
        if counts[kind]:
            yield f"{kind}: {', '.join(it for it in outcomes if outcomes[it] == kind)}"


def summary_of_speed(lines):
    telling = r"(stagerun|transformers)[,: ]|Warning|Not timed|Generating|\S*Error"
    return (line[:300] for line in lines if re.match(telling, line))


class Report:
    def __init__(self, file, environment):
        self._file, self._environment = file, environment
        self.failures, self.summary = [], []

    def say(self, text):
        for stream in (sys.stdout, self._file):
            print(text, file=stream, flush=True)

    def run(self, title, words, seconds, summarize=list, **variables):
        self.say(f"\n## {title}\n")
        start, lines = time.monotonic(), []
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace", "cwd": ROOT}
        with subprocess.Popen(
            [sys.executable, *words], env=self._environment | variables, **options
        ) as child:
            timer = threading.Timer(max(0, seconds), kill_with_children, [child.pid])
            timer.start()
            try:
                for line in child.stdout:
                    lines.append(line.rstrip())
                    if not line.startswith("queued "):
                        self.say(lines[-1])
            finally:
                timer.cancel()
        took = time.monotonic() - start
        if child.returncode:
            self.failures.append(f"{title} (out of time)" if took >= seconds else title)
        self.say(f"\nThat took {took:.0f} s.")
        self.summary += [f"\n{title}, {took:.0f} s:", *summarize(lines)]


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
    parser.add_argument(
        "--minutes", type=float, default=MINUTES, help="each part's limit, for a slower machine"
    )
    options = parser.parse_args()
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. Fill it with benchmarks/gpu/wheels.py.")
    return options


def main():
    options, start = arguments(), time.monotonic()
    deadline = start + 60 * options.minutes

    def left():
        return deadline - time.monotonic()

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
            install += ["--disable-pip-version-check", "--root-user-action=ignore"]
            report.run("Wheels", [*install, f"--target={site}", *wheels], left())
        report.run("Machine", ["-c", DESCRIBE], left())
        if options.only != "speed":
            workers = min(12, max(1, len(os.sched_getaffinity(0)) * 3 // 4))
            words = ["-m", "pytest", "tests/gpu/test_gpu.py", "-k", options.k, f"--basetemp={scratch}/tests"]
            words += [*PLUGINS, f"-n{workers}", "--maxschedchunk=1"]
            # Else each rank that compiles would start a process for every core.
            report.run("Tests", words, left(), summary_of_tests, TORCHINDUCTOR_COMPILE_THREADS="1")
            deadline = time.monotonic() + 60 * options.minutes
        if options.only != "tests":
            device = f"--device={options.device}"
            report.run("Training", [HERE / "speed.py", device], left() * TRAINING_SHARE, summary_of_speed)
            report.run("Generation", [HERE / "generate.py", device], left(), summary_of_speed)
        report.say("\n## Summary\n" + "\n".join(report.summary)[:SUMMARY_CHARACTERS])
        verdict = f"FAILED: {', '.join(report.failures)}." if report.failures else "All passed."
        report.say(f"\n{verdict} It took {time.monotonic() - start:.0f} s. The report is {options.report}")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
