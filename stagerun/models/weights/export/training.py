"""What a model card says of the run that made the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stagerun.spec.job import Job

# The metrics for the card. Times differ from run to run, and other names could contain a path.
_METRIC = re.compile(r"loss|eval_(?!.*second)[-\w]+(/[-\w]+)?")


@dataclass(frozen=True)
class Training:
    task: str
    method: str
    """lora, partial, full or from-scratch."""
    step: int
    metrics: dict[str, float]

    @classmethod
    def of(cls, job: Job, method: str, step: int, line: Mapping[str, Any]) -> Self:
        """`line` is that step's line of metrics.jsonl."""
        numbers = {name: it for name, it in sorted(line.items()) if isinstance(it, int | float)}
        metrics = {name: float(f"{it:.4g}") for name, it in numbers.items() if _METRIC.fullmatch(name)}
        return cls("custom" if job.code.task else job.train.task, method, step, metrics)
