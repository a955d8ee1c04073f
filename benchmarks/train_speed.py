"""Real tokens/s of a full fine-tune on two CPU ranks: stagerun and TRL's SFTTrainer, in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from stagerun.loop.hardware import has_bf16

MODEL = "HuggingFaceTB/SmolLM2-135M"
PACKS, PACK_TOKENS, RANKS = 8, 576, 2
WARM_UP_STEPS = 2
# What stagerun sets for itself with mallopt.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


def torchrun(python):
    return [python, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]


def ours(options, out):
    return [
        *torchrun(sys.executable),
        *["-m", "stagerun.apps.train", f"model.name={MODEL}", f"data.path={options.data}", f"out={out}"],
        *[
            "device=cpu",
            f"model.precision={options.precision}",
            "data.prompt=question",
            "data.completion=answer",
        ],
        *[f"data.micro_tokens={PACK_TOKENS}", f"train.microbatches={PACKS}", f"train.steps={options.steps}"],
    ]


def trl(options, out):
    return [
        *torchrun(options.peer_python),
        *[
            Path(__file__).with_name("trl_peer.py"),
            f"--model={MODEL}",
            f"--data={options.data}",
            f"--out={out}",
        ],
        *[f"--precision={options.precision}", f"--steps={options.steps}", f"--pack-tokens={PACK_TOKENS}"],
        *[f"--batch={options.peer_batch}", f"--accumulate={PACKS // RANKS // options.peer_batch}"],
    ]


def measure(command, options, allocator):
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        environment = os.environ | allocator | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command(options, out), env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][
            WARM_UP_STEPS:
        ]
    tokens = sum(step["tokens"] for step in steps)
    return tokens / sum(step["seconds"] for step in steps), tokens / len(steps), steps[-1]["peak_mb"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument(
        "--peer-batch", type=int, default=4, choices=[1, 2, 4], help="TRL's packs in one pass"
    )
    parser.add_argument("--precision", default="bf16" if has_bf16(torch.device("cpu")) else "fp32")
    parser.add_argument("--steps", type=int, default=WARM_UP_STEPS + 2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.data = options.gsm8k / "train.jsonl"
    print(f"{MODEL} in {options.precision}, {PACKS} packs of {PACK_TOKENS} tokens a step, {RANKS} ranks")
    rates = {"stagerun": [], "TRL": []}
    for _ in range(options.rounds):
        for name, command, allocator in (("stagerun", ours, {}), ("TRL", trl, ALLOCATOR)):
            rate, tokens, peak = measure(command, options, allocator)
            rates[name].append(rate)
            print(
                f"{name:9} {rate:5.0f} tokens/s  {tokens:,.0f} tokens a step  {peak:,.0f} MB a rank",
                flush=True,
            )
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(", ".join(f"{name} {median:.0f}" for name, median in medians.items()), "tokens/s (medians)")
    print(f"stagerun is {medians['stagerun'] / medians['TRL']:.2f} times as fast")


if __name__ == "__main__":
    main()
