"""Charts as data URLs. No text of the user's goes into one."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from stagerun.store.profiles import Lane

Series = Sequence[tuple[float, float]]
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777", "#57534e")
_WORK = {"forward": "#2563eb", "backward": "#ea580c", "weight gradients": "#eab308", "idle": "#e5e7eb"}
_MOST_POINTS, _FEW_POINTS = 1000, 30


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def lines(
    runs: Sequence[Series],
    restarts: Sequence[int] = (),
    from_zero: bool = False,
    evaluated: Sequence[Series] = (),
    bests: Series = (),
) -> str:
    """`evaluated` has a second series for each run, and `bests` the points to put a star on."""
    figure = Figure((4.6, 2.5))
    figure.subplots_adjust(0.15, 0.18, 0.98, 0.93)
    plot = figure.subplots()
    for number, series in enumerate(runs):
        _draw(plot, series, color=colour(number), alpha=0.45 if evaluated else 1, label="training")
    for number, series in enumerate(evaluated):
        _draw(plot, series, color=colour(number if len(runs) > 1 else 1), ls="--", label="evaluation")
    if bests:
        plot.plot(*zip(*bests, strict=True), "*", color="#111827", ms=10, label="best")
    if evaluated or bests:
        keys = dict(zip(*plot.get_legend_handles_labels()[::-1], strict=True))
        keys = keys if evaluated else {"best": keys["best"]}
        plot.legend(keys.values(), keys, frameon=False, fontsize=8)
    for step in restarts:
        plot.axvline(step + 0.5, color="#9ca3af", lw=0.8, ls="--")
    if from_zero:
        plot.set_ylim(0, plot.get_ylim()[1] * 1.05)
    plot.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    plot.set_xlabel("step")
    plot.grid(alpha=0.25)
    plot.spines[["top", "right"]].set_visible(False)
    return _data_url(figure)


def _draw(plot: Any, series: Series, **style: Any) -> None:
    """In a long series, each point is the mean of several steps."""
    if series:
        stretches = np.array_split(np.array(series, float), min(len(series), _MOST_POINTS))
        steps, values = np.array([stretch.mean(0) for stretch in stretches]).T
        plot.plot(steps, values, lw=1.3, marker="." if len(steps) <= _FEW_POINTS else "", **style)


def lanes(ranks: Sequence[Lane]) -> str:
    figure = Figure((11, 1.1 + 0.4 * len(ranks)), layout="constrained")
    plot, end = figure.subplots(), max((span[2] for lane in ranks for span in lane), default=1)
    for rank, lane in enumerate(ranks):
        spans = [("idle", 0.0, end), *lane]
        bars, colours = [(start, stop - start) for _, start, stop in spans], [_WORK[it[0]] for it in spans]
        plot.broken_barh(bars, (rank - 0.4, 0.8), facecolors=colours, edgecolor="white", lw=0.4)
    plot.set_yticks(range(len(ranks)), [f"rank {rank}" for rank in range(len(ranks))])
    plot.set(xlabel="seconds", xlim=(0, end), frame_on=False)
    plot.invert_yaxis()
    shown = {"idle", *(span[0] for lane in ranks for span in lane)}
    keys = [Patch(color=shade, label=kind) for kind, shade in _WORK.items() if kind in shown]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    return _data_url(figure)


def _data_url(figure: Figure) -> str:
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
