"""The loss over 100 steps of GSM8K: exact, and with 8 bits between the stages."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import matplotlib
from matplotlib.figure import Figure
from running import on_ranks, overrides, read_lines
from timing import MODEL

KEYS = {"model.name": MODEL, "device": "cpu", "model.precision": "fp32", "train.steps": 100, "train.lr": 1e-4}
KEYS |= {"data.prompt": "question", "data.completion": "answer", "data.micro_tokens": 256}
KEYS |= {"train.microbatches": 2, "parallel.schedule": "1f1b", "checkpoint.minutes": 0}
RUNS = {"Exact": [], "parallel.compress=int8": ["parallel.compress=int8"]}
COLOURS = ("#9ca3af", "#2563eb")
HELD_OUT_ROWS = 64


def draw(losses, file):
    figure = Figure((7, 4.2), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    for (name, own), colour, width in zip(losses.items(), COLOURS, (2.5, 1.2), strict=True):
        steps = range(1, len(own) + 1)
        top.plot(steps, own, color=colour, label=name, linewidth=width)
        gaps = [loss - exact for loss, exact in zip(own, losses["Exact"], strict=True)]
        bottom.plot(steps, gaps, color=colour, linewidth=1)
    top.set(ylabel="Training loss")
    bottom.set(xlabel="Step", ylabel="Minus the exact")
    top.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl and test.jsonl")
    parser.add_argument(
        "--runs", type=Path, help="a folder to keep the runs in. Finished ones are not run again"
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw into")
    options = parser.parse_args()
    losses = {}
    with tempfile.TemporaryDirectory() as scratch:
        rows = (options.gsm8k / "test.jsonl").read_text().splitlines(keepends=True)[:HELD_OUT_ROWS]
        (held_out := Path(scratch) / "test.jsonl").write_text("".join(rows))
        for number, (name, words) in enumerate(RUNS.items()):
            out = (options.runs or Path(scratch)) / str(number)
            paths = {"data.path": options.gsm8k / "train.jsonl", "data.eval_path": held_out, "out": out}
            on_ranks(["-m", "stagerun.apps.train", *overrides(KEYS | paths), *words])
            steps = read_lines(out / "metrics.jsonl")
            losses[name] = own = [step["loss"] for step in steps]
            gaps = [abs(loss - exact) for loss, exact in zip(own, losses["Exact"], strict=True)]
            print(
                f"{name:28} mean loss {statistics.mean(own):.4f}, largest gap {max(gaps):.4f}, "
                f"held-out loss {steps[-1]['eval_loss']:.4f}"
            )
    if options.chart:
        draw(losses, options.chart)


if __name__ == "__main__":
    main()
