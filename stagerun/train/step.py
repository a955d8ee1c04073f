"""One training step on this rank: the passes, the gradient sums, and the optimizer's update."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from stagerun.data.pack.batches import Batch
from stagerun.models.capture import Watch
from stagerun.models.kernels import fast_linear
from stagerun.parallel.gradients import BucketedGradients, Gradients, ShardedGradients
from stagerun.parallel.sharding import placed_like
from stagerun.planner.layout import Layout
from stagerun.runtime.backends.base import AnyFeed
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.metric_names import MetricNames, metrics_of
from stagerun.runtime.setup import Setup
from stagerun.runtime.task_runner import Losses, Microbatches, NotFinite
from stagerun.store.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, prefixed
from stagerun.tasks.rl.grpo import Grpo
from stagerun.tasks.rl.starting_weights import StartingWeights
from stagerun.train.optimizer import Optimizer


class TrainStep:
    def __init__(
        self, setup: Setup, feed: AnyFeed, placement: Placement, checkpoint: Checkpoint | None, steps: int
    ) -> None:
        self._job, self._mesh, self._task = setup.job, setup.mesh, setup.task
        self._feed, self._inputs, self._activation_writer = (
            feed,
            setup.backend.inputs,
            setup.activation_writer,
        )
        has_kl_term = isinstance(setup.task, Grpo) and setup.job.rl.kl
        self.rank_model, self.pipeline = setup.load(
            placement, feed, bool(checkpoint and not has_kl_term), steps
        )
        offloads = "optimizer" in placement.layout.memory_options_of(self._mesh.stage).offload
        self._optimizer = Optimizer(self.rank_model, self._job.train, self._mesh, offloads)
        self._is_adapter = bool(setup.backend.job.model.lora.rank)
        self.before_batch: Callable[[Batch], None] = lambda _: None
        """For training and evaluation alike."""
        if isinstance(setup.task, Grpo):
            self.pipeline.keeps_every_schedule = False
            if has_kl_term:
                self.before_batch = StartingWeights(self.rank_model, self.pipeline, setup.task).score
        self.idle_seconds = 0.0
        """Of the last step: this rank's time that went into neither passes nor the update."""
        if checkpoint:
            checkpoint.fill(OPTIMIZER, self._optimizer.state(self.rank_model.trained))
            self.load_weights(checkpoint)
        # Reading a checkpoint takes room for one more tensor, which the gradients do not need yet.
        self._gradients = self._start_gradients(placement.layout)
        setup.tune_allocator(placement, self.rank_model)

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, float]:
        mesh, losses = self._mesh, Losses(self._task)
        watches = self._activation_writer.watches("train", step, batch.packs)
        microbatches = Microbatches(batch, self._feed.contents, self._inputs, watches)
        for side in self.rank_model.side_losses:
            side.start_step(step)
        losses.survey(microbatches.contents)
        self.before_batch(batch)
        self.pipeline.timeline.begin()
        finish = losses.of(microbatches)
        works = microbatches.works(self._job.train.seed, step, step_weight=losses.weight or 1)
        self.pipeline.train(works, finish, self._gradients)
        self._activation_writer.flush()
        gradients = self._gradients.summed()
        norm = self._gradients.norm(gradients)
        self.idle_seconds = self.pipeline.timeline.end()
        metrics = metrics_of("the task's", losses.figures(mesh) | {"grad_norm": norm})
        for side in self.rank_model.side_losses:
            sums = mesh.sum_by_name(dict(enumerate(side.take_sums().tolist())))
            own = side.metrics(torch.tensor([sums[place] for place in range(len(sums))]))
            metrics += metrics_of("the model's", own)
        figures = MetricNames().values(metrics)
        if not (math.isfinite(figures["loss"]) and math.isfinite(norm)):
            self._gradients.clear()
            suspects = losses.broken_rows(mesh) or [row for pack in batch.packs for row in pack.rows]
            raise NotFinite("gradient" if math.isfinite(figures["loss"]) else "loss", sorted(set(suspects)))
        self._optimizer.step(gradients, norm, lr)
        self._gradients.clear()
        return figures

    def evaluate(self, feed: AnyFeed, batches: Iterable[Batch], step: int, captures: bool) -> Losses:
        losses = Losses(self._task)
        losses.survey(feed.contents(pack) for batch in feed.batches(1) for pack in batch.packs if len(pack))
        for batch in batches:
            self.before_batch(batch)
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
        own = sum(it.parameter.numel() for name, it in model.trained.items() if model.owns(name))
        return sum(self._mesh.gather(own)) // self._mesh.replicas

    def make_room_for_export(self) -> None:
        self._gradients.release()

    def own_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._weights().items() if self.rank_model.owns(name)}

    def tensors_to_save(self) -> dict[str, Tensor]:
        weights = self.own_weights()
        return prefixed(WEIGHTS, weights) | prefixed(OPTIMIZER, self._optimizer.state(weights))

    def _start_gradients(self, layout: Layout) -> Gradients:
        if self.rank_model.sharded:
            return ShardedGradients(self.rank_model, self._mesh, layout.stays_gathered)
        gradients = BucketedGradients(self.rank_model, self._mesh, self.pipeline.tied_table)
        # An adapter's matrices are too small to gain from it.
        large = [it.parameter for name, it in self.rank_model.trained.items() if ".lora_" not in name]
        fast_linear.add_gradients_to(self.rank_model, {it: gradients.totals[it] for it in large})
        return gradients

    def _weights(self) -> dict[str, Tensor]:
        """Only what training changes. What is frozen comes from the source again."""
        masters = {name: placed_like(*trained) for name, trained in self.rank_model.trained.items()}
        return masters if self._is_adapter else masters | self.rank_model.stored_buffers()
