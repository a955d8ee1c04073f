"""Whether a token costs the same time, and a rank the same memory, in a job ten times as long."""

import argparse
import tempfile
from pathlib import Path

from running import HERE, first_rows, on_ranks, overrides, read_lines
from transformers import AutoTokenizer

WARM_UP_STEPS, STEPS, PACKS, ROWS = 1, 2, 4, 64
KEYS = {"model.name": "HuggingFaceTB/SmolLM2-135M", "device": "cpu"}
KEYS |= {"data.prompt": "question", "data.completion": "answer"}


def training(gsm8k, scratch):
    keys = KEYS | {"out": scratch / "run", "data.path": gsm8k / "train.jsonl", "train.epochs": 1}
    keys |= {"data.micro_tokens": 576, "train.microbatches": PACKS}
    last = WARM_UP_STEPS + 10 * STEPS
    on_ranks([HERE / "timed_train.py", *overrides(keys)], environment={"STEPS": str(last)})
    lines = read_lines(scratch / "run/metrics.jsonl")[WARM_UP_STEPS:]
    for steps in (lines[:STEPS], lines):
        tokens, seconds = (sum(step[name] for step in steps) for name in ("tokens", "seconds"))
        yield f"Training, {len(steps)} steps", tokens / seconds, steps[-1]["peak_mb"]


def scored_tokens(data):
    tokenizer = AutoTokenizer.from_pretrained(KEYS["model.name"])
    return sum(
        len(tokenizer(row[name]).input_ids) for row in read_lines(data) for name in ("question", "answer")
    )


def scoring(gsm8k, scratch):
    for rows in (ROWS, 10 * ROWS):
        data = first_rows(gsm8k, rows, scratch)
        keys = KEYS | {"out": scratch / f"scores-{rows}", "data.path": data, "parallel.pp": 2}
        found = on_ranks([HERE / "timed_infer.py", *overrides(keys)])
        yield f"Scoring, {rows} rows", scored_tokens(data) / found["seconds"], found["peak_mb"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
gsm8k = parser.parse_args().gsm8k
print("| Job | Tokens/s | Peak MB a rank |\n|---|---|---|")
with tempfile.TemporaryDirectory() as scratch:
    for job in (training, scoring):
        for name, rate, peak in job(gsm8k, Path(scratch)):
            print(f"| {name} | {rate:,.0f} | {peak:,.0f} |", flush=True)
