"""Running any task over the microbatches of a step."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Batch
from stagerun.data.samples import Pack
from stagerun.models.capture import Place, Watch, watching
from stagerun.models.cut.rank_model import Work
from stagerun.parallel.mesh import Mesh
from stagerun.protocols import Task
from stagerun.tasks.base import Averaged, BuiltinTask, Pending

_RESERVED = {"step", "loss", "grad_norm", "lr", "tokens", "seconds", "save_seconds", "peak_mb", "skipped"}
_RESERVED |= {"evaluation_seconds", "idle_seconds", "mfu"}


@dataclass
class NotFinite(Exception):
    """The step was not applied."""

    what: str
    rows: list[int]


def completed(given: Any, needs: str) -> Task:
    """A class is made into an object, and an object of any class gets the methods that it lacks."""
    task = given() if isinstance(given, type) else given
    if getattr(type(task), needs, getattr(Task, needs)) is getattr(Task, needs):
        raise JobError(f"code.task has no method {needs}, which this job needs.")
    whole = Task()
    vars(whole).update(
        {name: getattr(task, name) for name in vars(Task) if name[0] != "_" and hasattr(task, name)}
    )
    return whole


def _refuse_reserved(fields: Mapping[str, Any], reserved: set[str]) -> None:
    if taken := reserved & fields.keys():
        raise JobError(f"The task gave a field {min(taken)!r}, which stagerun writes itself. Rename it.")


class Microbatches:
    """One batch, as the task and the stages see it."""

    def __init__(
        self,
        batch: Batch,
        contents: Callable[[Pack], Any],
        inputs: Callable[[Any], Any],
        watches: list[Watch | None],
    ) -> None:
        self.packs = batch.packs
        self._watches = watches
        self.contents = [contents(pack) if len(pack) else None for pack in batch.packs]
        self._inputs = inputs
        self._tokens = batch.token_count

    def works(self, *key: int, step_weight: float = 1.0) -> list[Work | None]:
        return [
            Work(
                self._inputs(contents),
                (*key, number),
                len(pack.lengths),
                self._tokens,
                self._watches[number],
                step_weight=step_weight,
            )
            if len(pack)
            else None
            for number, (pack, contents) in enumerate(zip(self.packs, self.contents, strict=True))
        ]

    def watched(self, number: int) -> AbstractContextManager[None]:
        """For the task's own code."""
        if watch := self._watches[number]:
            pack = self.packs[number]
            labels = np.add.reduceat(pack.labelled.astype(int), np.cumsum((0, *pack.lengths[:-1])))
            watch = replace(watch, labels=tuple(labels.tolist()))
        return watching(watch)


class Losses:
    """Sums losses, weights and metrics, on whichever replica they arise."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._losses: list[tuple[Tensor, tuple[int, ...]]] = []
        self._metrics: list[Mapping[str, Any]] = []
        self.weight = 0.0

    @classmethod
    def joined(cls, parts: Sequence["Losses"]) -> "Losses":
        whole = cls(parts[0]._task)
        for part in parts:
            whole._losses += part._losses
            whole._metrics += part._metrics
            whole.weight += part.weight
        return whole

    def survey(self, contents: Iterable[Any]) -> None:
        if isinstance(self._task, BuiltinTask):
            self._task.survey(it for it in contents if it is not None)

    def of(self, batch: Microbatches) -> Callable[[Any, int], Tensor]:
        weight = sum(self._task.weight(contents) for contents in batch.contents if contents is not None)
        self.weight += weight
        return functools.partial(self._finish, batch, weight)

    def metrics(self, mesh: Mesh) -> dict[str, float]:
        total = torch.stack([loss for loss, _ in self._losses]).double().sum().item() if self._losses else 0.0
        own = defaultdict(float, {("loss", "mean"): total})
        for name, value in (entry for part in self._metrics for entry in part.items()):
            if not isinstance(value, Averaged):
                own[name, "sum"] += float(value)
                continue
            own[name, "mean"] += float(value.total)
            if value.over is not None:
                own[name, "count"] += float(value.over)
        sums, found = mesh.sum_by_name({} if mesh.repeats_outputs else dict(own)), {}
        for (name, kind), value in sums.items():
            if kind == "sum":
                found[name] = value
            elif kind == "mean" and (count := sums.get((name, "count"), self.weight or 1)):
                found[name] = value / count
        return found | (self._task.derived_metrics(found) if isinstance(self._task, BuiltinTask) else {})

    def broken_rows(self, mesh: Mesh) -> list[int]:
        """The rows of the microbatches whose loss is not finite."""
        own = [row for loss, rows in self._losses if not loss.isfinite() for row in rows]
        return [row for rows in mesh.gather(own) for row in rows]

    def _finish(self, batch: Microbatches, weight: float, outputs: Any, number: int) -> Tensor:
        with batch.watched(number):
            answer = self._task.loss(outputs, batch.contents[number])
        loss, metrics = answer if isinstance(answer, tuple) else (answer, {})
        if not isinstance(loss, Tensor) or loss.ndim:
            raise JobError("The task's loss must be a tensor of one number: the sum over its batch.")
        _refuse_reserved(metrics, _RESERVED)
        if taken := [name for name in metrics if str(name).startswith("eval_")]:
            raise JobError(
                f"The task gave a metric {taken[0]!r}. Rename it: evaluation adds eval_ by itself."
            )
        self._losses.append((loss.detach(), batch.packs[number].rows))
        self._metrics.append(
            {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        )
        return loss / (weight or 1)


class Results:
    def __init__(self, task: Task, batch: Microbatches) -> None:
        self._task = task
        self._batch = batch
        self._found: list[tuple[Place, dict[str, Any]]] = []
        self._pending: list[tuple[list[Place], Pending]] = []

    def __call__(self, outputs: Any, number: int) -> Tensor:
        rows = self._batch.packs[number].places
        with self._batch.watched(number):
            results = self._task.results(outputs, self._batch.contents[number])
        if not isinstance(results, Pending):
            self._add(rows, results)
        elif results.values.is_cpu:
            # There is no device to wait for, and a small tensor that lives on splits the heap's free blocks.
            self._found += zip(rows, results.to_results(results.values.numpy()), strict=True)
        else:
            self._pending.append((rows, results))
        return torch.zeros(())

    def own(self) -> list[tuple[Place, dict[str, Any]]]:
        """The row and start of each document that this rank finished, with its result."""
        for rows, (values, to_results) in self._pending:
            self._found += zip(rows, to_results(values.cpu().numpy()), strict=True)
        return self._found

    def _add(self, rows: list[Place], results: Sequence[Mapping[str, Any]]) -> None:
        if len(results) != len(rows):
            raise JobError(f"The task gave {len(results)} results for a batch of {len(rows)}.")
        for row, result in zip(rows, results, strict=True):
            _refuse_reserved(result, {"row", "input"})
            plain = {
                name: value.tolist() if hasattr(value, "tolist") else value for name, value in result.items()
            }
            self._found.append((row, plain))
