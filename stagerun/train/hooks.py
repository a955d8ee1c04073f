"""The places where a task can take part in the training loop. As they stand, they do plain training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from stagerun.data.pack.batches import Batch
from stagerun.data.pack.hooks import Packing
from stagerun.data.prefixes import regrouped
from stagerun.data.samples import Pack
from stagerun.runtime.backends.base import LoadedModel
from stagerun.runtime.metric_names import Metric, metrics_of
from stagerun.runtime.task_runner import Losses
from stagerun.train.completions import CompletionEvaluator
from stagerun.train.run import Policy, Run

_TASK = "the task's"


class TrainHooks:
    """Made on every rank, before any weight loads. Each method is a collective."""

    needs_whole_steps: ClassVar[bool] = False
    """Whether a row's loss depends on the other rows of its step. Evaluation then has such batches too."""

    drawn: Batch | None = None
    """With `draws_rows`: the last batch that `learn` has taken from the feed."""

    def __init__(self, run: Run) -> None:
        self.run, job = run, run.job
        # An on-policy task evaluates by sampling anyway.
        generates = run.held_out and job.samples_completions("train") and not job.task("train").on_policy
        self._completions = CompletionEvaluator(run) if generates else None

    @property
    def draws_rows(self) -> bool:
        """Whether a step may take more rows than its batch has. The next one then goes on after `drawn`."""
        return False

    def learn(self, batch: Batch, step: int, lr: float, policy: Policy) -> dict[str, Any]:
        """One optimizer step on the feed's next batch. It returns the step's metrics."""
        return policy.train_step.step(replace(batch, packs=self.prepare(batch.packs, policy)), step, lr)

    def prepare(self, packs: Sequence[Pack], policy: Policy) -> list[Pack]:
        """A batch's packs, with all the fields that the loss reads. It serves training and evaluation."""
        if self.regroups(model := policy.model):
            assert model.placement.costs
            ranks = self.run.mesh.pipeline_size, self.run.mesh.data_replicas
            packs = regrouped(packs, model.rank_model.budget, *ranks, model.placement.costs.repeat_cost)
        return policy.reference.annotated(packs) if policy.reference else list(packs)

    def regroups(self, model: LoadedModel) -> bool:
        """Whether `prepare` repacks a batch, so that rows with a common prefix meet."""
        run, task = self.run, self.run.job.task("train")
        # A loss that compares two passes of one model needs them to agree exactly, and so the same packs.
        if not model.shares_prefixes or (task.reference() and not task.uses_dropout) or task.on_policy:
            return False
        # The user's code may count on which rows a pack has.
        return not run.backend.code.task and run.feed.packing == Packing()

    def reference_packs(self, packs: Sequence[Pack]) -> Sequence[Pack]:
        """All that `prepare` will have the reference score for this batch, so that it can be done ahead."""
        return packs

    def evaluate(self, step: int, policy: Policy) -> list[Metric]:
        """The metrics of the held-out rows, without their prefix eval_."""
        mesh, losses = self.run.mesh, dict[str, Losses]()
        for name, feed in self.run.held_out.sets().items():
            batches = self._held_out_batches(feed, step, policy)
            # Each set numbers its rows from 0, so only one can be captured.
            losses[name] = policy.train_step.evaluate(feed, batches, step, captures=not losses)
        metrics = metrics_of(_TASK, Losses.joined(list(losses.values())).metrics(mesh))
        for name in filter(None, losses):
            metrics += [it.of_set(name) for it in metrics_of(_TASK, losses[name].metrics(mesh))]
        return metrics + (self._completions.evaluate(step, policy) if self._completions else [])

    def known_evaluation_metrics(self) -> list[Metric]:
        """With no values. Two that would share a name are refused before any weight loads."""
        job = self.run.job
        names = ("loss",) if job.code.task else job.task("train").evaluation_metrics()
        known = metrics_of(_TASK, dict.fromkeys(names))
        return [it.of_set(name) for name in ("", *self.run.held_out.sets()) for it in known]

    def rewind(self, step: int) -> None:
        """Removes what an earlier job wrote after this step. Only the leading rank calls it."""

    def close(self) -> None:
        """Runs when the loop ends, however it does."""
        if self._completions:
            self._completions.close()

    def _held_out_batches(self, feed: Any, step: int, policy: Policy) -> Iterator[Batch]:
        size = self.run.job.train.microbatches
        for batch in feed.batches(size if self.needs_whole_steps else policy.model.pipeline.packs_per_round):
            policy.stop_if_signalled()
            self.run.watchdog.allow_step(f"Evaluating step {step}")
            yield replace(batch, packs=self.prepare(batch.packs, policy))
