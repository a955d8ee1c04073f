"""How long a checkpoint of SmolLM2-135M holds up training on two CPU ranks: background and blocking."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EVERY, SAVES = 4, 5


def run(**keys):
    """The metrics of the demo's job."""
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        out = Path(scratch) / "run"
        words = [f"checkpoint.{key}={value}" for key, value in keys.items()]
        words += [f"out={out}", f"train.steps={EVERY * (SAVES + 1)}", "train.eval_every=0", "data.eval_path="]
        launcher = [sys.executable, "-m", "stagerun.apps.launcher", "--standalone", "--nproc-per-node=2"]
        command = [*launcher, "-m", "stagerun.apps.train", "device=cpu", "train.microbatches=2", *words]
        subprocess.run(command, check=True, capture_output=True)
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = {}
    for name, background in (("blocking", False), ("background", True)):
        lines = run(every=EVERY, background=background)
        stalls = [line["save_seconds"] for line in lines if "save_seconds" in line]
        results[name] = statistics.median(stalls)
        cycle = sum(line["seconds"] for line in lines[EVERY:]) / SAVES
        print(
            f"{name:10} holds the loop for {results[name]:.2f} s (first save {stalls[0]:.2f} s); "
            f"{EVERY} steps and a save take {cycle:.1f} s; peak {lines[-1]['peak_mb']:,.0f} MB a rank"
        )
    print(f"A background save holds it for {results['background'] / results['blocking']:.2f} of the time.")


if __name__ == "__main__":
    main()
