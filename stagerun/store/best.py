"""Which evaluation of a run is the best. It follows from metrics.jsonl, so a checkpoint need not hold it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from stagerun.spec.keys.train import Goal
from stagerun.store.folder import RunFolder, checkpoints_in, last_lines, read_lines
from stagerun.store.record import RunRecord


@dataclass
class Best:
    goal: Goal
    step: int = 0
    """0 until a trained step has been evaluated."""
    value: float = math.nan
    evaluations_since: int = 0
    at_start: float | None = None
    """The value before the first step, if there was such an evaluation."""

    @classmethod
    def among(cls, lines: Iterable[Mapping[str, Any]], goal: Goal) -> Self:
        best = cls(goal)
        for line in lines:
            best.consider(line["step"], line)
        return best

    @classmethod
    def kept_in(cls, folder: RunFolder, record: RunRecord, last_step: float = math.inf) -> Self | None:
        """The best step by train.best, if that is set. Only steps that still have a checkpoint count."""
        if not (key := record.keys.get("train.best")):
            return None
        best = cls(Goal.of(key))
        saved = set(checkpoints_in(folder.checkpoints))
        for line in read_lines(folder.metrics):
            if (
                best.goal.metric in line
                and line["step"] <= last_step
                and record.is_scored_as_now(line["step"])
            ):
                best.consider(line["step"], line, folder.checkpoint(line["step"]) in saved)
        return best

    def consider(self, step: int, metrics: Mapping[str, Any], can_be_kept: bool = True) -> None:
        """A tie goes to the earlier step."""
        if self.goal.metric not in metrics:
            return
        value = metrics[self.goal.metric]
        is_number = value is not None and math.isfinite(value)
        if not step:
            self.at_start = value if is_number else None
        elif is_number and can_be_kept and (not self.step or self.beats(value, self.value)):
            self.step, self.value, self.evaluations_since = step, value, 0
        elif self.step:
            self.evaluations_since += 1

    def beats(self, value: float, other: float) -> bool:
        return value < other if self.goal.minimizes else value > other


def exported_metrics(folder: RunFolder, record: RunRecord | None) -> dict[str, Any] | None:
    """The metrics of the step that model/ holds, once the run has finished."""
    if not (record and record.finished_steps):
        return None
    step = record.exported_step or record.finished_steps
    lines = last_lines(folder.metrics, 1) if step == record.finished_steps else read_lines(folder.metrics)
    return next((line for line in lines if line["step"] == step), None)
