"""Two scored inference runs, row by row: what got better, and what got worse."""

import heapq
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from stagerun.report.run import Run, cell
from stagerun.spec.key_rules import split_list
from stagerun.storage.digests import short_hash
from stagerun.store.folder import read_lines
from stagerun.store.results.lines import Result, samples_of
from stagerun.store.results.summary import Score, Tally

_SHOWN = 10
_Key = tuple[str, int]


class Change(NamedTuple):
    input: str
    sides: list[tuple[float, str]]
    """For each run, the row's reward and a completion."""


class Comparison(NamedTuple):
    better: int
    worse: int
    same: int
    difference: Score
    """Of the rewards. Since the rows are paired, its standard error is often below that of either run."""
    most_better: list[Change]
    most_worse: list[Change]


def compare(base: Run, other: Run) -> Comparison | None:
    """Rows are matched by their input. None unless the same rewards have scored some of the same rows."""
    if not _rewards(base) or _rewards(base) != _rewards(other):
        return None
    before = {key: reward for key, reward, _ in _scored(base)}
    gains = {key: reward - before[key] for key, reward, _ in _scored(other) if key in before}
    if not gains:
        return None
    tally = Tally()
    for gain in gains.values():
        tally.add([gain])
    better, worse = ([key for key, gain in gains.items() if sign * gain > 0] for sign in (1, -1))
    shown = [heapq.nlargest(_SHOWN, keys, lambda key: abs(gains[key])) for keys in (better, worse)]
    wanted = {key for keys in shown for key in keys}
    found = [{key: it for key, *it in _scored(run) if key in wanted} for run in (base, other)]
    most_better, most_worse = ([_change([own[key] for own in found]) for key in keys] for keys in shown)
    difference = tally.score().model_copy(update={"pass_at_k": {}})
    return Comparison(
        len(better), len(worse), len(gains) - len(better) - len(worse), difference, most_better, most_worse
    )


def _rewards(run: Run) -> dict[str, float]:
    """Each function's weight, by its name."""
    names = run.status.summary.functions if run.status.summary else {}
    weights = map(float, split_list(run.record.keys.get("infer.weights")))
    return dict.fromkeys(names, 1.0) | dict(zip(names, weights, strict=False))


def _scored(run: Run) -> Iterator[tuple[_Key, float, Result]]:
    seen = Counter[str]()
    for result in read_lines(run.folder.results):
        seen[digest := short_hash(result["input"])] += 1
        if rewards := [it["reward"] for it in samples_of(result) if it.get("reward") is not None]:
            yield (digest, seen[digest]), statistics.fmean(rewards), result


def _change(sides: list[list]) -> Change:
    """Of several samples, it shows the one whose reward is nearest to the row's."""
    shown = []
    for reward, result in sides:
        samples = [it for it in samples_of(result) if it.get("reward") is not None]
        distances = [abs(it["reward"] - reward) for it in samples]
        shown.append((reward, cell(samples[distances.index(min(distances))]["generated"])))
    return Change(cell(sides[0][1]["input"]), shown)
