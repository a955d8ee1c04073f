"""One self-contained page, for a run or for several side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from stagerun.report import charts
from stagerun.report.comparison import compare
from stagerun.report.run import Run
from stagerun.storage.lookup import write_file
from stagerun.storage.places import AnyPlace, Place
from stagerun.store.results.lines import Summary

_WITH_EVALUATION = ("reward", "loss")
_FIRST = {"reward": "Reward", "loss": "Loss", "grad_norm": "Gradient norm", "lr": "Learning rate"}
_FROM_ZERO = {
    " rate": "Tokens/s",
    " fill": "Pack fill, %",
    " idle": "Idle time, %",
    "peak_mb": "Peak MB of the largest rank",
}
_NOT_DRAWN = {"step", "tokens", "seconds", "save_seconds", "evaluation_seconds", "eval_loss", "eval_reward"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("stagerun.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def write_report(folders: Sequence[AnyPlace], file: Place, results: Summary | None = None) -> None:
    runs = list(map(Run, folders))
    facts = [run.facts(results) for run in runs]
    keys = dict.fromkeys(key for run in runs for key in run.record.keys if key != "out")
    differing = {key: [run.record.keys.get(key) for run in runs] for key in keys}
    page = _TEMPLATES.get_template("page.html").render(
        runs=list(map(_shown, runs, _names(runs), range(len(runs)))),
        facts={title: [own.get(title, "") for own in facts] for each in facts for title in each},
        differing={key: values for key, values in differing.items() if values[1:] != values[:-1]},
        charts=_charts(runs),
        comparisons=[None, *(compare(runs[0], run) for run in runs[1:])],
    )
    # The job and `stagerun report` may write at once.
    write_file(file, page.encode(errors="backslashreplace"))


def _names(runs: list[Run]) -> list[str]:
    paths = [Path("/", str(run.folder.path.resolve())) for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _shown(run: Run, name: str, number: int) -> dict[str, Any]:
    return {
        "name": name,
        "colour": charts.colour(number),
        "run": run,
        "columns": list(dict.fromkeys(column for sample in run.samples for column in sample)),
        "lanes": run.lanes and charts.lanes(run.lanes.ranks),
    }


def _charts(runs: list[Run]) -> list[tuple[str, str]]:
    others = sorted({name for run in runs for line in run.metrics for name in line} - _NOT_DRAWN)
    titles = _FIRST | _FROM_ZERO | {name: name for name in others if name not in _FIRST | _FROM_ZERO}
    restarts = [attempt.after for attempt in runs[0].attempts[1:]] if len(runs) == 1 else []
    found = []
    for name, title in titles.items():
        series = [run.series(name) for run in runs]
        if name in _WITH_EVALUATION and any(evaluated := [run.series(f"eval_{name}") for run in runs]):
            chart = charts.lines(series, restarts, evaluated=evaluated, bests=_bests(runs, f"eval_{name}"))
            found.append((f"Training and evaluation {name}", chart))
        elif any(series):
            chart = charts.lines(series, restarts, name in _FROM_ZERO, bests=_bests(runs, name))
            found.append((title, chart))
    return found


def _bests(runs: list[Run], metric: str) -> list[tuple[float, float]]:
    bests = [run.best for run in runs]
    return [(best.step, best.value) for best in bests if best.step and best.goal.metric == metric]
