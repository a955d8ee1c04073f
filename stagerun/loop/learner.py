"""One rank's share of the model, with all that it takes to train it for a step."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from stagerun.data.batches import Batch
from stagerun.loop.optimizer import Optimizer
from stagerun.loop.setup import Setup
from stagerun.loop.subject import AnyFeed
from stagerun.loop.tasks import Losses, Microbatches
from stagerun.pipeline.gradients import global_norm, sum_gradients
from stagerun.pipeline.layout import Layout
from stagerun.pipeline.placement import placed_like
from stagerun.store.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, prefixed


@dataclass
class NotFinite(Exception):
    """The step was not applied."""

    what: str
    rows: list[int]


class Learner:
    def __init__(
        self, setup: Setup, feed: AnyFeed, layout: Layout, checkpoint: Checkpoint | None, steps: int
    ) -> None:
        self._job, self._mesh, self._task = setup.job, setup.mesh, setup.task
        self._feed, self._inputs, self._recorder = feed, setup.subject.inputs, setup.recorder
        self.share, self.pipeline = setup.load(layout, feed, bool(checkpoint), steps)
        self._optimizer = Optimizer(self.share, self._job.train)
        self.idle_seconds = 0.0
        """Of the last step: this rank's time that went into neither passes nor the update."""
        if checkpoint:
            checkpoint.fill(WEIGHTS, self._weights())
            checkpoint.fill(OPTIMIZER, self._optimizer.state(self.share.trained))
            self._optimizer.publish()

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, float]:
        mesh, losses = self._mesh, Losses(self._task)
        watches = self._recorder.watches("train", step, batch.packs)
        microbatches = Microbatches(batch, self._feed.contents, self._inputs, watches)
        for side in self.share.side_losses:
            side.start_step(step)
        self.pipeline.timeline.begin()
        self.pipeline.train(microbatches.works(self._job.train.seed, step), losses.of(microbatches))
        self._recorder.flush()
        gradients = sum_gradients(self.share, mesh)
        norm = global_norm(gradients, self.share, mesh)
        self.idle_seconds = self.pipeline.timeline.end()
        figures = losses.figures(mesh) | {"grad_norm": norm}
        for side in self.share.side_losses:
            figures |= side.figures(functools.reduce(torch.add, mesh.gather(side.take_sums())))
        if not (math.isfinite(figures["loss"]) and math.isfinite(norm)):
            self._optimizer.publish()
            suspects = losses.broken_rows(mesh) or [row for pack in batch.packs for row in pack.rows]
            raise NotFinite("gradient" if math.isfinite(figures["loss"]) else "loss", sorted(set(suspects)))
        self._optimizer.step(gradients, norm, lr)
        return figures

    def evaluate(self, feed: AnyFeed, batches: Iterable[Batch], step: int) -> dict[str, float]:
        losses = Losses(self._task)
        for batch in batches:
            watches = self._recorder.watches("eval", step, batch.packs)
            microbatches = Microbatches(batch, feed.contents, self._inputs, watches)
            self.pipeline.infer(microbatches.works(), losses.of(microbatches))
        self._recorder.flush()
        return {f"eval_{name}": value for name, value in losses.figures(self._mesh).items()}

    def own_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._weights().items() if self.share.owns(name)}

    def tensors_to_save(self) -> dict[str, Tensor]:
        weights = self.own_weights()
        return prefixed(WEIGHTS, weights) | prefixed(OPTIMIZER, self._optimizer.state(weights))

    def _weights(self) -> dict[str, Tensor]:
        """Only what training changes. An adapter's base comes from the source again."""
        masters = {name: placed_like(*trained) for name, trained in self.share.trained.items()}
        return masters if self._job.model.lora.rank else masters | self.share.stored_buffers()
