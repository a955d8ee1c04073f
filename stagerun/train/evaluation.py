"""Evaluates on the held-out rows: the loss of each set, and replies to their prompts."""

from collections.abc import Callable, Iterator

from stagerun.data.pack.batches import Batch, Feed
from stagerun.runtime.backends.base import AnyFeed
from stagerun.runtime.generation import Generator
from stagerun.runtime.metric_names import Metric, MetricNames, metrics_of
from stagerun.runtime.setup import Setup
from stagerun.runtime.task_runner import Losses
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.keys.train import Goal, Train
from stagerun.store.best import Best
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.record import RunRecord
from stagerun.tasks.rl.rollouts import Policy, RolloutMaker
from stagerun.train.completions import CompletionEvaluator, keep_and_show
from stagerun.train.step import TrainStep

_TASK = "the task's"


class Evaluator:
    def __init__(
        self, setup: Setup, held_out: AnyFeed, watchdog: Watchdog, rollouts: RolloutMaker | None
    ) -> None:
        self._setup, self._sets, self._watchdog = setup, held_out.sets(), watchdog
        self._rollouts, self._replies = rollouts, None
        if setup.job.draws_replies("train") and not rollouts:
            assert isinstance(held_out, Feed)
            self._replies = CompletionEvaluator(setup, held_out, watchdog)
        self._names = MetricNames("eval_")
        # The names that are known by now collide before any weight loads.
        if rollouts:
            self._names.values(rollouts.held_out_metrics([], []))
        else:
            own = () if setup.job.code.task else setup.job.task("train").metrics
            known = metrics_of(_TASK, dict.fromkeys(("loss", *own)))
            self._names.values(it.of_set(name) for name in ("", *self._sets) for it in known)

    def evaluate(
        self,
        train_step: TrainStep,
        generator: Generator | None,
        step: int,
        stop_if_signalled: Callable[[], None],
    ) -> dict[str, float]:
        """A long evaluation must not use up a grace period. The resumed run does it again."""
        if self._rollouts and generator:
            policy = Policy(train_step.rank_model, generator, stop_if_signalled)
            metrics, replies = self._rollouts.evaluate(step, policy)
            if self._setup.mesh.leads:
                keep_and_show(replies, step, self._setup)
        else:
            metrics = self._losses(train_step, step, stop_if_signalled)
        if self._replies and generator:
            metrics += self._replies.evaluate(generator, step, stop_if_signalled)
        return self._names.values(metrics)

    def _losses(
        self, train_step: TrainStep, step: int, stop_if_signalled: Callable[[], None]
    ) -> list[Metric]:
        def batches(feed: AnyFeed) -> Iterator[Batch]:
            for batch in feed.batches(train_step.pipeline.packs_per_round):
                stop_if_signalled()
                self._watchdog.allow_step(f"Evaluating step {step}")
                yield batch

        mesh, losses = self._setup.mesh, dict[str, Losses]()
        for name, feed in self._sets.items():
            # Each set numbers its rows from 0, so only one can be captured.
            losses[name] = train_step.evaluate(feed, batches(feed), step, captures=not losses)
        metrics = metrics_of(_TASK, Losses.joined(list(losses.values())).figures(mesh))
        for name in filter(None, losses):
            metrics += [it.of_set(name) for it in metrics_of(_TASK, losses[name].figures(mesh))]
        return metrics


def closing_remarks(
    keys: Train, best: Best | None, folder: RunFolder, record: RunRecord, step: int, total: int
) -> Iterator[str]:
    """About which step is exported, where that may come as a surprise."""
    if not best:
        lines = [it for it in read_lines(folder.metrics) if record.is_scored_as_now(it["step"])]
        lowest = Best.among(lines, Goal.of("eval_loss"))
        if lowest.step not in (0, step):
            yield (
                f"Notice: eval_loss was lowest at step {lowest.step}, with {lowest.value:.4f}, and the "
                f"export is of step {step}. train.best=eval_loss keeps the best."
            )
        return
    name = best.goal.metric
    if step < total:
        yield f"Finishing early, at step {step} of {total}: {name} has not improved since step {best.step}."
    if not best.step:
        yield f"Warning: no evaluation gave a finite {name}, so the last step is exported."
        return
    yield f"Exporting step {best.step}, which has the best {name}: {best.value:.4f}."
    if best.at_start is not None and best.beats(best.at_start, best.value):
        yield f"Warning: {name} was better before the first step: {best.at_start:.4f}."
