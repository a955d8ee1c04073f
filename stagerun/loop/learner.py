"""One rank's share of the model, with all that it takes to train it for a step."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from stagerun.data.batches import Batch
from stagerun.loop.optimizer import Optimizer
from stagerun.loop.setup import Setup
from stagerun.loop.tasks import MeanLoss
from stagerun.pipeline.gradients import global_norm, sum_gradients
from stagerun.pipeline.runner import Pipeline
from stagerun.store.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, prefixed


@dataclass
class NotFinite(Exception):
    """The step was not applied."""

    what: str
    rows: list[int]


class Learner:
    def __init__(self, setup: Setup, cut: list[range], checkpoint: Checkpoint | None) -> None:
        self._job, self._mesh = setup.job, setup.mesh
        self.cut = cut
        self.stage, masters = setup.load(
            cut, functools.partial(checkpoint.fill, WEIGHTS) if checkpoint else None
        )
        self.pipeline = Pipeline(self.stage, self._mesh, self._job.parallel.schedule)
        self._optimizer = Optimizer(self.stage, masters, self._job.train)
        if checkpoint:
            checkpoint.fill(OPTIMIZER, self._optimizer.state(masters))

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, float]:
        task = MeanLoss()
        self.pipeline.train(batch.packs, task.divided_by(batch.label_count), (self._job.train.seed, step))
        gradients = sum_gradients(self.stage, self._mesh)
        norm = global_norm(gradients, self.stage, self._mesh)
        loss = task.mean(self._mesh)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self._optimizer.publish()
            suspects = task.broken_rows(self._mesh) or [row for pack in batch.packs for row in pack.rows]
            raise NotFinite("gradient" if math.isfinite(loss) else "loss", sorted(set(suspects)))
        self._optimizer.step(gradients, norm, lr)
        return {"loss": loss, "grad_norm": norm}

    def evaluate(self, batches: Iterable[Batch]) -> float:
        task = MeanLoss()
        for batch in batches:
            self.pipeline.infer(batch.packs, task.divided_by(1))
        return task.mean(self._mesh)

    def own_weights(self) -> dict[str, Tensor]:
        held = self._optimizer.masters | self.stage.stored_buffers()
        return {name: tensor for name, tensor in held.items() if self.stage.owns(name)}

    def tensors_to_save(self) -> dict[str, Tensor]:
        weights = self.own_weights()
        return prefixed(WEIGHTS, weights) | prefixed(OPTIMIZER, self._optimizer.state(weights))
