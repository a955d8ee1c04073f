"""Kills a training job at random moments, again and again, and compares each end with an unbroken run's."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))
import ranks
import runs
import s3
import soaking
import tiny


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true", help="run it through tests/buckets/run.sh")
    parser.add_argument("--errors", type=float, default=0.05, help="the share of its requests that fail")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="stagerun-soak-") as scratch:
        folder, began = Path(scratch), time.monotonic()
        job = runs.Job(tiny.save_model(folder / "model", "gpt2", hidden_size=128, **tiny.DROPOUT), folder)
        job.keys |= {"train__epochs": 10, "checkpoint__every": 2, "train__lr": 1e-3}

        def new_folder():
            return Path(tempfile.mkdtemp(dir=folder))

        storage = {"new_out": new_folder}
        if options.bucket:
            proxy = s3.Proxy(options.errors, options.seed)
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            storage = {
                "new_out": s3.new_url,
                "fetch": lambda url: s3.download(url, new_folder()),
                "slowness": 4,
            }
        hits, count = soaking.soak(job, options.kills, options.seed, say=print, **storage)
        steps = len(ranks.metrics(job.unbroken))
    print(", ".join(f"{n} {hit}" for hit, n in sorted(hits.items())))
    if options.bucket:
        print(
            f"{proxy.faults.total() - proxy.faults[None]:,} of {proxy.faults.total():,} requests were spoilt."
        )
    print(f"In {count} runs of {steps} steps, the metrics and model/ are identical to the unbroken run's.")
    print(f"It took {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
