"""Pairs a second in one epoch of DPO on two CPU ranks, with the reference pass: stagerun against TRL."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from running import ALLOCATOR, BEST_PRECISION, HERE, RANKS, on_ranks, overrides, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEP_PAIRS = 8
# GSM8K's pairs have about 350 tokens, so these hold about as many as TRL's step.
PACKS = {"train.microbatches": 4, "data.micro_tokens": 768}


def write_pairs(gsm8k, count, folder):
    """A row's answer against the next row's."""
    rows = read_lines(gsm8k / "train.jsonl")[: count + 1]
    with (path := folder / "pairs.jsonl").open("w") as file:
        for row, following in itertools.pairwise(rows):
            pair = {
                "prompt": f"{row['question']}\n",
                "chosen": row["answer"],
                "rejected": following["answer"],
            }
            print(json.dumps(pair), file=file)
    return path


def ours(data, out, options):
    keys = PACKS | {"model.name": MODEL, "device": "cpu", "data.path": data, "out": out, "train.task": "dpo"}
    keys |= {"model.precision": options.precision, "data.overlong": "error"}
    reference = on_ranks([HERE / "timed_dpo.py", *overrides(keys), *options.keys])["seconds"]
    steps = read_lines(out / "metrics.jsonl")
    print(f"stagerun took {reference:.1f} s for the reference, and {len(steps)} steps.")
    return {"seconds": reference + sum(it["seconds"] for it in steps), "peak_mb": steps[-1]["peak_mb"]}


def trl(data, out, options, pass_pairs, ahead):
    flags = {"model": MODEL, "data": data, "out": out, "precision": options.precision}
    flags |= {"step-pairs": STEP_PAIRS, "pass-pairs": pass_pairs, "ahead": ahead}
    words = [HERE / "peers/trl_dpo_peer.py", *(f"--{word}" for word in overrides(flags))]
    return on_ranks(words, options.peer_python, ALLOCATOR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--pairs", type=int, default=3 * STEP_PAIRS)
    parser.add_argument("--pass-pairs", type=int, nargs="*", default=[1, 2], help="in one pass of TRL")
    parser.add_argument("--ahead", type=int, nargs="+", default=[0, 1], help="TRL's precompute_ref_log_probs")
    parser.add_argument("--keys", nargs="+", default=[], help="more key=value for stagerun")
    parser.add_argument("--precision", default=BEST_PRECISION)
    options = parser.parse_args()
    print(f"{MODEL} in {options.precision}, on {RANKS} ranks")
    with tempfile.TemporaryDirectory() as scratch:
        data = write_pairs(options.gsm8k, options.pairs, Path(scratch))
        own = ours(data, Path(scratch, "ours"), options)

        def show(name, run):
            ratios = f"{run['seconds'] / own['seconds']:.2f} | {own['peak_mb'] / run['peak_mb']:.2f}"
            rate = options.pairs / run["seconds"]
            print(f"| {name} | {rate:.3f} | {run['peak_mb']:,.0f} | {ratios} |", flush=True)

        print(f"| | Pairs/s | Peak MB a rank | stagerun's speed | stagerun's memory |\n{'|---' * 5}|")
        show("stagerun", own)
        for size, ahead in itertools.product(options.pass_pairs, options.ahead):
            run = trl(data, Path(scratch, f"trl-{size}-{ahead}"), options, size, ahead)
            show(f"TRL, {size} in a pass, reference {'ahead' if ahead else 'in memory'}", run)


if __name__ == "__main__":
    main()
