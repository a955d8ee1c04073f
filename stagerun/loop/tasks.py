"""The built-in task, and running any task over the microbatches of a step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.data.batches import Batch
from stagerun.data.samples import Pack
from stagerun.errors import JobError
from stagerun.loop.entropy import token_losses
from stagerun.models.share import Work
from stagerun.pipeline.mesh import Mesh
from stagerun.protocols import Task

_RESERVED = {"step", "loss", "grad_norm", "lr", "tokens", "seconds", "save_seconds", "peak_mb", "skipped"}


def _token_losses(logits: Tensor, pack: Pack) -> Tensor:
    targets = torch.as_tensor(pack.tokens[pack.labelled], dtype=torch.long, device=logits.device)
    return token_losses(logits, targets)


class NextToken(Task):
    def loss(self, outputs: Tensor, batch: Pack) -> Tensor:
        return _token_losses(outputs, batch).sum()

    def results(self, outputs: Tensor, batch: Pack) -> list[dict[str, Any]]:
        logprobs = np.zeros(len(batch))
        logprobs[batch.labelled] = -_token_losses(outputs, batch).cpu().numpy()
        ends = np.cumsum(batch.lengths)[:-1]
        documents = zip(np.split(logprobs, ends), np.split(batch.labelled, ends), strict=True)
        return [{"logprob": float(values.sum()), "tokens": int(scored.sum())} for values, scored in documents]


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

    def __init__(self, batch: Batch, contents: Callable[[Pack], Any], inputs: Callable[[Any], Any]) -> None:
        self.packs = batch.packs
        self.contents = [contents(pack) if len(pack) else None for pack in batch.packs]
        self._inputs = inputs
        self._tokens = batch.token_count

    def works(self, *key: int) -> list[Work | None]:
        return [
            Work(self._inputs(contents), (*key, number), len(pack.lengths), self._tokens)
            if len(pack)
            else None
            for number, (pack, contents) in enumerate(zip(self.packs, self.contents, strict=True))
        ]


class Losses:
    """Sums losses, weights and metrics, on whichever replica they arise."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._losses: list[tuple[Tensor, tuple[int, ...]]] = []
        self._metrics: list[Mapping[str, Any]] = []
        self._weight = 0.0

    def of(self, batch: Microbatches) -> Callable[[Any, int], Tensor]:
        weight = sum(self._task.weight(contents) for contents in batch.contents if contents is not None)
        self._weight += weight
        return functools.partial(self._finish, batch, weight)

    def figures(self, mesh: Mesh) -> dict[str, float]:
        total = torch.stack([loss for loss, _ in self._losses]).double().sum().item() if self._losses else 0.0
        own = [
            ("loss", total),
            *((name, float(value)) for part in self._metrics for name, value in part.items()),
        ]
        sums: dict[str, float] = {}
        for name, value in (entry for part in mesh.gather(own) for entry in part):
            sums[name] = sums.get(name, 0.0) + value
        return sums | {"loss": sums["loss"] / (self._weight or 1)}

    def broken_rows(self, mesh: Mesh) -> list[int]:
        """The rows of the microbatches whose loss is not finite."""
        own = [row for loss, rows in self._losses if not loss.isfinite() for row in rows]
        return [row for rows in mesh.gather(own) for row in rows]

    def _finish(self, batch: Microbatches, weight: float, outputs: Any, number: int) -> Tensor:
        answer = self._task.loss(outputs, batch.contents[number])
        loss, metrics = answer if isinstance(answer, tuple) else (answer, {})
        if not isinstance(loss, Tensor) or loss.ndim:
            raise JobError("The task's loss must be a tensor of one number: the sum over its batch.")
        _refuse_reserved(metrics, _RESERVED)
        self._losses.append((loss.detach(), batch.packs[number].rows))
        self._metrics.append(
            {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        )
        return loss / (weight or 1)


class Results:
    def __init__(self, task: Task, batch: Microbatches) -> None:
        self._task = task
        self._batch = batch
        self._found: list[tuple[int, int, dict[str, Any]]] = []

    def __call__(self, outputs: Any, number: int) -> Tensor:
        rows, results = (
            self._batch.packs[number].rows,
            self._task.results(outputs, self._batch.contents[number]),
        )
        if len(results) != len(rows):
            raise JobError(f"The task gave {len(results)} results for a batch of {len(rows)}.")
        for row, result in zip(rows, results, strict=True):
            _refuse_reserved(result, {"row", "input"})
            plain = {
                name: value.tolist() if hasattr(value, "tolist") else value for name, value in result.items()
            }
            self._found.append((number, row, plain))
        return torch.zeros(())

    def collect(self, mesh: Mesh) -> list[tuple[int, dict[str, Any]]]:
        """In the order of the microbatches, whichever replica ran them."""
        found = sorted(
            (entry for part in mesh.gather(self._found) for entry in part), key=lambda entry: entry[0]
        )
        return [(row, result) for _, row, result in found]
