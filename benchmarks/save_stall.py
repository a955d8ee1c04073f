"""How long a checkpoint of SmolLM2-135M holds up training on two CPU ranks: background and blocking."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))
import s3


def run(in_bucket, steps, **keys):
    """The metrics of the demo's job."""
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        out = s3.new_url() if in_bucket else Path(scratch) / "run"
        words = [f"checkpoint.{key}={value}" for key, value in keys.items()]
        words += [f"out={out}", f"train.steps={steps}", "train.eval_every=0", "data.eval_path="]
        launcher = [sys.executable, "-m", "stagerun.apps.launcher", "--standalone", "--nproc-per-node=2"]
        command = [*launcher, "-m", "stagerun.apps.train", "device=cpu", "train.microbatches=2", *words]
        subprocess.run(command, check=True, capture_output=True)
        text = s3.read(f"{out}/metrics.jsonl") if in_bucket else (out / "metrics.jsonl").read_bytes()
        return [json.loads(line) for line in text.splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bucket", action="store_true", help="also to a bucket, through tests/buckets/run.sh"
    )
    parser.add_argument("--every", type=int, default=4, help="the steps from one save to the next")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--only-background", action="store_true")
    options, results = parser.parse_args(), {}
    every, kinds = options.every, ["background"] if options.only_background else ["blocking", "background"]
    for place in ("disk", "bucket") if options.bucket else ("disk",):
        for name in kinds:
            lines = run(
                place == "bucket", every * options.saves + 1, every=every, background=name == "background"
            )
            stalls = [line["save_seconds"] for line in lines if "save_seconds" in line]
            results[place, name] = statistics.median(stalls)
            cycle = sum(line["seconds"] for line in lines[every:-1]) / (options.saves - 1)
            print(
                f"{place:6} {name:10} holds the loop for {results[place, name]:.2f} s "
                f"(first save {stalls[0]:.2f} s); {every} steps and a save take {cycle:.1f} s; "
                f"peak {lines[-1]['peak_mb']:,.0f} MB a rank",
                flush=True,
            )
    local = results["disk", "background"]
    if ("bucket", "background") in results:
        print(f"One to the bucket holds it {results['bucket', 'background'] / local:.2f} times as long.")


if __name__ == "__main__":
    main()
