"""One training step on this rank: the passes, the gradient sums, and the optimizer's update."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stagerun.data.pack.batches import Batch
from stagerun.models.capture import Watch
from stagerun.parallel.sharding import placed_like
from stagerun.runtime.backends.base import AnyFeed, LoadedModel
from stagerun.runtime.backends.parallelize import start_gradients
from stagerun.runtime.metric_names import MetricNames, metrics_of
from stagerun.runtime.task_runner import Losses, Microbatches, NotFinite
from stagerun.store.checkpoints.format import OPTIMIZER, WEIGHTS, Checkpoint, prefixed
from stagerun.telemetry.activation_writer import ActivationWriter
from stagerun.train.optimizer import Optimizer
from stagerun.train.run import Run


class TrainStep:
    def __init__(
        self, run: Run, model: LoadedModel, checkpoint: Checkpoint | None, activation_writer: ActivationWriter
    ) -> None:
        self._job, self._mesh, self._task, self._feed = run.job, run.mesh, run.backend.task, run.feed
        self._inputs, self._activation_writer = run.backend.inputs, activation_writer
        self.rank_model, self.pipeline, placement = model.rank_model, model.pipeline, model.placement
        offloads = "optimizer" in placement.layout.memory_options_of(self._mesh.stage).offload
        self._optimizer = Optimizer(self.rank_model, self._job.train, self._mesh, offloads)
        self._is_adapter = bool(run.backend.job.model.lora.rank)
        self.idle_seconds = 0.0
        """Of the last step: this rank's time that went into neither passes nor the update."""
        if checkpoint:
            checkpoint.fill(OPTIMIZER, self._optimizer.state(self.rank_model.trained))
            self.load_weights(checkpoint)
        # Reading a checkpoint takes room for one more tensor, which the gradients do not need yet.
        self._gradients = start_gradients(
            model.rank_model, self._mesh, model.pipeline.tied_table, placement.layout
        )

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, float]:
        mesh, losses = self._mesh, Losses(self._task)
        watches = self._activation_writer.watches("train", step, batch.packs)
        microbatches = Microbatches(batch, self._feed.contents, self._inputs, watches)
        for side in self.rank_model.side_losses:
            side.start_step(step)
        losses.survey(microbatches.contents)
        self.pipeline.timeline.begin()
        finish = losses.of(microbatches)
        works = microbatches.works(self._job.train.seed, step, step_weight=losses.weight or 1)
        self.pipeline.train(works, finish, self._gradients)
        self._activation_writer.flush()
        gradients = self._gradients.summed()
        norm = self._gradients.norm(gradients)
        self.idle_seconds = self.pipeline.timeline.end()
        named = metrics_of("the task's", losses.metrics(mesh) | {"grad_norm": norm})
        for side in self.rank_model.side_losses:
            sums = mesh.sum_by_name(dict(enumerate(side.take_sums().tolist())))
            own = side.metrics(torch.tensor([sums[place] for place in range(len(sums))]))
            named += metrics_of("the model's", own)
        metrics = MetricNames().values(named)
        if not (math.isfinite(metrics["loss"]) and math.isfinite(norm)):
            self._gradients.clear()
            suspects = losses.broken_rows(mesh) or [row for pack in batch.packs for row in pack.rows]
            raise NotFinite("gradient" if math.isfinite(metrics["loss"]) else "loss", sorted(set(suspects)))
        self._optimizer.step(gradients, norm, lr)
        self._gradients.clear()
        return metrics

    def evaluate(self, feed: AnyFeed, batches: Iterable[Batch], step: int, captures: bool) -> Losses:
        losses = Losses(self._task)
        losses.survey(feed.contents(pack) for batch in feed.batches(1) for pack in batch.packs if len(pack))
        for batch in batches:
            watches: list[Watch | None] = [None] * len(batch.packs)
            if captures:
                watches = self._activation_writer.watches("eval", step, batch.packs)
            microbatches = Microbatches(batch, feed.contents, self._inputs, watches)
            self.pipeline.infer(microbatches.works(), losses.of(microbatches))
        self._activation_writer.flush()
        return losses

    def load_weights(self, checkpoint: Checkpoint) -> None:
        checkpoint.fill(WEIGHTS, self._weights())
        self._optimizer.publish()

    def count_trainable(self) -> int:
        """In the whole model. It is a collective."""
        model = self.rank_model
        shares = dict.fromkeys(model.divided, self._mesh.dims.ep)
        own = sum(
            it.parameter.numel() * shares.get(name, 1)
            for name, it in model.trained.items()
            if model.owns(name)
        )
        return sum(self._mesh.gather(own)) // self._mesh.replicas

    def make_room_for_export(self) -> None:
        self._gradients.release()

    def own_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._weights().items() if self.rank_model.owns(name)}

    def tensors_to_save(self) -> dict[str, Tensor]:
        weights = self.own_weights()
        return prefixed(WEIGHTS, weights) | prefixed(OPTIMIZER, self._optimizer.state(weights))

    def _weights(self) -> dict[str, Tensor]:
        """Only what training changes. What is frozen comes from the source again."""
        masters = {name: placed_like(*trained) for name, trained in self.rank_model.trained.items()}
        return masters if self._is_adapter else masters | self.rank_model.stored_buffers()
