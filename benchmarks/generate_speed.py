"""Generated tokens/s on two CPU ranks: stagerun on two stages, and transformers on two whole copies."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from train_speed import ALLOCATOR, RANKS, torchrun

from stagerun.loop.hardware import has_bf16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent


def figures(command, allocator):
    environment = os.environ | allocator | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*torchrun(sys.executable), *command], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def ours(options, data, out):
    keys = {"model.name": MODEL, "model.precision": options.precision, "device": "cpu", "out": out}
    keys |= {"data.path": data, "data.prompt": "question", "data.chat": True, "infer.task": "generate"}
    keys |= {"infer.max_new_tokens": options.new_tokens, "infer.rows_in_flight": options.in_flight}
    found = figures([HERE / "timed_infer.py", *(f"{key}={value}" for key, value in keys.items())], {})
    lengths = [json.loads(line)["tokens"] for line in (out / "results.jsonl").read_text().splitlines()]
    return found | {"tokens": sum(lengths), "lengths": sorted(lengths)}


def peer(options, data, _):
    flags = [f"--model={MODEL}", f"--data={data}", f"--precision={options.precision}"]
    flags += [f"--batch={options.in_flight // RANKS}", f"--new-tokens={options.new_tokens}"]
    return figures([HERE / "generate_peer.py", *flags], ALLOCATOR)


def measure(name, run, options, rows):
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "rows.jsonl"
        data.write_text("".join((options.gsm8k / "train.jsonl").read_text().splitlines(keepends=True)[:rows]))
        found = run(options, data, Path(scratch) / "run")
    found["rate"] = found["tokens"] / found["seconds"]
    text = "{rate:5.1f} tokens/s  {tokens:,} tokens in {seconds:.0f} s  {peak_mb:,.0f} MB a rank".format(
        **found
    )
    if lengths := found.get("lengths"):
        text += f"  replies of {lengths[0]} to {lengths[-1]}, median {lengths[len(lengths) // 2]}"
    print(f"{name:12} {rows} rows  {text}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--precision", default="bf16" if has_bf16(torch.device("cpu")) else "fp32")
    parser.add_argument("--rows", type=int, default=192)
    parser.add_argument("--in-flight", type=int, default=32, help="over both ranks")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", action="store_true", help="compare ten times the rows, and no peer")
    options = parser.parse_args()
    if options.scale:
        few, many = (measure("stagerun", ours, options, options.rows * times) for times in (1, 10))
        ratios = (many[name] / few[name] for name in ("seconds", "peak_mb"))
        return print("Ten times the rows: {:.1f} times the time, {:.2f} times the memory".format(*ratios))
    rates = {"stagerun": [], "transformers": []}
    for _ in range(options.rounds):
        for name, run in zip(rates, (ours, peer), strict=True):
            rates[name].append(measure(name, run, options, options.rows)["rate"])
    own, other = map(statistics.median, rates.values())
    print(f"Medians: {own:.1f} and {other:.1f} tokens/s. stagerun is {own / other:.2f} times as fast")


if __name__ == "__main__":
    main()
