"""Draws a GRPO run's rewards, for the manual: `python benchmarks/grpo_curve.py RUN CHART.svg`."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from running import read_lines

LINES = {
    "reward": {"label": "Training replies", "color": "#9ca3af"},
    "eval_reward": {"label": "Held-out replies", "color": "#2563eb", "marker": "o"},
}

if __name__ == "__main__":
    steps, figure = read_lines(Path(sys.argv[1], "metrics.jsonl")), Figure((7, 3), layout="constrained")
    axes = figure.subplots()
    for name, style in LINES.items():
        axes.plot(*zip(*((it["step"], it[name]) for it in steps if name in it), strict=True), **style)
    axes.set(xlabel="Step", ylabel="Mean reward")
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(sys.argv[2], metadata={"Date": None})
