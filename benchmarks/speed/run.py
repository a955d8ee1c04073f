"""Times whole jobs, from start to exit: stagerun through `torchx run`, and then each peer."""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from cases import GROUPS, HAS_BF16
from rows import Rows

# A job of a few seconds is run this many times, and counts with its median.
_SHORT_SECONDS, _SHORT_ROUNDS = 11, 3
# A machine without swap can hang when its memory runs out, so a job is killed before that.
_LEAST_FREE_BYTES = 3 * 2**30


def run_once(tool, job, rows, most_seconds=300):
    with tempfile.TemporaryDirectory() as scratch:
        data, out, log = (Path(scratch, it) for it in ("rows.jsonl", "out", "log"))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = tool(job | {"data": str(data), "out": str(out)})
        with log.open("w") as file:
            start, peak = time.perf_counter(), 0
            process = psutil.Popen(command, cwd=scratch, stdout=file, stderr=file)
            while not _ends_soon(process):
                peak = max(peak, _resident_bytes(process))
                if time.perf_counter() - start > most_seconds:
                    process.terminate()
            seconds = time.perf_counter() - start
        if process.wait():
            raise subprocess.SubprocessError(log.read_text()[-3000:])
        results = [json.loads(line) for file in out.glob("results*.jsonl") for line in file.open()]
        found = {name: sum(it.get(name, 0) for it in results) for name in ("tokens", "logprob")}
        return found | {"seconds": seconds, "gb": peak / 2**30, "log": log.read_text()[-3000:]}


def _ends_soon(process):
    for _ in range(25):
        if process.poll() is not None:
            return True
        if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            raise subprocess.SubprocessError("The job was killed, since it left too little memory free")
        time.sleep(0.02)
    return False


def _resident_bytes(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            total += each.memory_info().rss
    return total


def measure(name, case, rows, options):
    """Each tool's figures, stagerun's first."""
    method, count = case.job["rows"]
    own = getattr(rows, method)(math.ceil(count * options.scale))
    tools = {"stagerun": partial(case.ours, **dict(it.split("=", 1) for it in options.keys))} | case.peers
    found = {}
    for tool in (it for it in tools if not options.only or it in options.only):
        run = partial(run_once, tools[tool], case.job, own, 60 * options.minutes)
        runs = [run() for _ in range(options.rounds)]
        while runs[-1]["seconds"] < _SHORT_SECONDS and len(runs) < _SHORT_ROUNDS:
            runs.append(run())
        log = runs[0].pop("log")
        found[tool] = {figure: statistics.median(it[figure] for it in runs) for figure in runs[0]}
        print(
            log * options.verbose + f"{name}: {tool}: {json.dumps(found[tool])}", file=sys.stderr, flush=True
        )
    return found


def table_rows(title, found):
    ours = next(iter(found.values()))
    for tool, own in list(found.items())[1:]:
        cells = [title, tool, f"{ours['seconds']:.1f}", f"{own['seconds']:.1f}"]
        cells += [f"**{own['seconds'] / ours['seconds']:.2f}**", f"{ours['gb']:.1f}", f"{own['gb']:.1f}"]
        yield f"| {' | '.join(cells)} |"


def main():
    names = [name for cases in GROUPS.values() for name in cases]
    usual = [it for it in names if HAS_BF16 or not it.endswith("-bf16")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl and test.jsonl")
    parser.add_argument("--cases", nargs="+", default=usual, choices=names)
    parser.add_argument("--only", nargs="+", help="the tools of these names")
    parser.add_argument("--keys", nargs="+", default=[], help="more key=value for stagerun")
    parser.add_argument("--first-row", type=int, default=500, help="of GSM8K")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each job's rows")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=20, help="after which a job counts as hung")
    parser.add_argument("--verbose", action="store_true", help="show the end of each job's log")
    options = parser.parse_args()
    rows, lines, perplexities = Rows(options.gsm8k, options.first_row), [], []
    for group, cases in GROUPS.items():
        lines += [
            f"\n| {group} | Peer | stagerun, s | Peer, s | Speed-up | stagerun, GB | Peer, GB |",
            f"{'|---' * 7}|",
        ]
        for name in (it for it in cases if it in options.cases):
            try:
                found = measure(name, cases[name], rows, options)
            except subprocess.SubprocessError as error:
                print(f"{name} failed:\n{error}", file=sys.stderr, flush=True)
                lines.append(f"| {cases[name].title} | Failed |")
                continue
            lines += table_rows(cases[name].title, found)
            scores = {tool: it for tool, it in found.items() if it["logprob"]}
            perplexities += [
                f"| {name} | {tool} | {math.exp(-it['logprob'] / it['tokens']):.4f} |"
                for tool, it in scores.items()
            ]
    print("\n".join([*lines, "\n| Case | Tool | Perplexity |\n|---|---|---|", *perplexities]))
    return any(line.endswith("Failed |") for line in lines)


if __name__ == "__main__":
    sys.exit(main())
