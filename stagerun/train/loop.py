"""The training loop."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from stagerun.common.errors import AgreedError, JobError
from stagerun.data.pack.batches import Batch, Position, prepared_ahead
from stagerun.data.stream import Stream
from stagerun.runtime import garbage_collection
from stagerun.runtime.backends.base import AnyFeed
from stagerun.runtime.generation import Generator
from stagerun.runtime.metric_names import MetricNames
from stagerun.runtime.resume import History
from stagerun.runtime.setup import Setup
from stagerun.runtime.task_runner import NotFinite
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.job import Checkpoints, flatten, unflatten
from stagerun.storage.data_files import ReadFailure
from stagerun.store.checkpoints.format import Checkpoint, State
from stagerun.store.folder import finalize
from stagerun.telemetry.profiler import profiling
from stagerun.train.checkpointer import Checkpointer
from stagerun.train.finishing import export_best
from stagerun.train.hooks import TrainHooks
from stagerun.train.length import total_steps, warnings_about
from stagerun.train.metrics_logger import Effort, MetricsLogger
from stagerun.train.optimizer import learning_rate
from stagerun.train.reference import open_reference
from stagerun.train.run import Policy, Run
from stagerun.train.step import TrainStep
from stagerun.train.update_rules import kernels_for_8_bits

# Past this, the weights are the cause and not the rows.
_MOST_SKIPS_IN_A_ROW = 10


def train(setup: Setup, watchdog: Watchdog) -> None:
    if setup.job.train.optimizer == "adamw_8bit":
        kernels_for_8_bits()
    feed, held_out, history = setup.open()
    if steps := history.finished_steps():
        assert history.earlier
        key = (
            "patience"
            if history.earlier.ran_out_of_patience
            else "steps"
            if setup.job.train.steps
            else "epochs"
        )
        setup.console.say(
            f"This run has already finished, after {steps} steps. The model is in {history.folder.model}. "
            f"Raise train.{key} to extend it."
        )
        history.announce_ignored()
    else:
        Trainer(setup, feed, held_out, history, watchdog).run()


class Trainer:
    def __init__(
        self, setup: Setup, feed: AnyFeed, held_out: AnyFeed | None, history: History, watchdog: Watchdog
    ) -> None:
        self.job, self.mesh, self.console = setup.job, setup.mesh, setup.console
        self.feed, self._history = feed, history
        self.folder, self.record, self.watchdog = history.folder, history.record, watchdog
        self.backend, self.task, self.activation_writer = setup.backend, setup.task, setup.activation_writer
        checkpoint = history.newest_whole_checkpoint()
        saved = checkpoint.state() if checkpoint else None
        self.step = saved.step if saved else 0
        self.metrics: dict[str, Any] = saved.figures if saved else {}
        self.position = Position.from_json(saved.position) if saved and saved.position else None
        has_other_tokens = bool(saved and history.has_other_tokens_than(saved))
        if self.position and has_other_tokens:
            self.position = self.position.with_whole_rows(self.job.data.micro_tokens)
        # A state that cannot be restored is refused now, before any weight loads.
        feed.check(self.position)
        self.total = total_steps(self.job, feed, saved, self.position, recount=has_other_tokens)
        for warning in warnings_about(self.job.train, self.total):
            self.console.say(warning)
        if saved:
            history.announce(saved)
            self.task.load_state_dict(saved.task)
        self.best = history.best_until(self.step)
        self._run = Run(
            self.job, self.mesh, self.console, watchdog, self.folder, self.backend, feed, held_out, self.total
        )
        self.hooks = (self.job.task("train").hooks() or TrainHooks)(self._run)
        self._evaluation_names = MetricNames("eval_")
        if held_out:
            self._evaluation_names.values(self.hooks.known_evaluation_metrics())
        self.placement = self.backend.place(feed, saved, self.total)
        self.layout = self.placement.layout
        self.policy = self._load(checkpoint)
        self.train_step = self.policy.train_step
        self.checkpointer = Checkpointer(
            self._saving_keys(), self.folder, self.mesh, watchdog, self._snapshot, self.step
        )
        self.metrics_logger = MetricsLogger(setup, self.folder, self.record, self.total)
        self._measured = saved.measured if saved else {}
        self.checkpointer.best_step = self.best.step if self.best else 0
        self.checkpointer.former_bests = self.record.former_bests
        self.attempt_log = setup.attempt_log
        self._skips_in_a_row = 0
        self._first_step, self._is_folder_open = self.step, False

    def run(self) -> None:
        self.watchdog.leave_stops_to_the_loop()
        # A run whose length was lowered to where it stands has yet to evaluate its last step.
        needs_evaluation = bool(self._run.held_out) and self.step == self.total
        self._logged = self.mesh.from_leader(lambda: self.folder.logged_until(self.step, needs_evaluation))
        reported = self._logged[0]
        self.activation_writer.look_back(anew_if_finished=True)
        self.activation_writer.open(self.step, reported)
        self._trainable = self._announce_trainable()
        with (
            self._batches() as batches,
            garbage_collection.collected_in_step() as collect_garbage,
            self._stream_counts(),
            contextlib.closing(self.hooks),
            self.metrics_logger.tracking(),
            profiling(self.job, self.mesh, self.train_step.pipeline.timeline, self.console) as profile,
        ):
            if not self.step:
                self._open_folder()
            if reported < self.step or (self.job.train.eval_first and not self.step):
                self.metrics_logger.earlier = self._measured
                self._report(self._resumes_at_end_of_epoch())
            while not self._is_over:
                self.watchdog.allow_step(f"Step {self.step + 1}")
                batch = self._advance(self._next(batches))
                self._open_folder()
                self._report(batch.ends_epoch)
                profile(self.step)
                collect_garbage(self.step)
                if not self._is_over:
                    self.metrics_logger.save_seconds = self.checkpointer.after_step(self.step)
            self._open_folder()
        self.checkpointer.secure(self.step)
        self._export()

    def _load(self, checkpoint: Checkpoint | None) -> Policy:
        run, backend = self._run, self.backend
        reference = open_reference(run, self.hooks, self._history, self.position, self.total - self.step)
        resuming = bool(checkpoint) and not (reference and reference.needs_starting_weights)
        model = backend.load(self.placement, self.feed, resuming)
        # Sampled and regrouped steps vary in size.
        varies = self.job.task("train").on_policy or self.hooks.regroups(model)
        model.pipeline.keeps_every_schedule = not varies
        if reference:
            reference.attach(model)
        train_step = TrainStep(run, model, checkpoint, self.activation_writer)
        backend.tune_allocator(model)
        generator = None
        if self.job.samples_completions("train"):
            generator = Generator(backend, model, self.activation_writer, self.watchdog)
        return Policy(
            model, train_step, reference, generator, lambda: self.checkpointer.stop_if_signalled(self.step)
        )

    @property
    def _is_over(self) -> bool:
        patience = self.job.train.patience
        return self.step >= self.total or bool(
            self.best and patience and self.best.evaluations_since >= patience
        )

    def _announce_trainable(self) -> int:
        count, whole = self.train_step.count_trainable(), self.backend.parameter_count
        share = f", or {count / whole:.2%} of the model's {whole:,}" if whole and whole != count else ""
        self.console.say(f"Trainable parameters: {count:,}{share}.")
        return count

    def _batches(self) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        def from_here() -> Iterator[Batch]:
            return self.feed.batches(self.job.train.microbatches, self.position, epochs=None)

        if self.hooks.draws_rows:
            return contextlib.nullcontext(next(from_here()) for _ in itertools.count())
        return prepared_ahead(from_here())

    def _next(self, batches: Iterator[Batch]) -> Batch:
        try:
            return next(batches)
        except ReadFailure:
            # The other ranks may have gone on to the step, so there is no saving together.
            raise
        except JobError:
            # A stream meets a bad row only now. Every rank meets it at the same step, so they can still save.
            self.checkpointer.secure(self.step)
            raise

    @contextlib.contextmanager
    def _stream_counts(self) -> Iterator[None]:
        """What a corpus reports beforehand, a stream can report only when the run ends or stops."""
        try:
            yield
        finally:
            paths = [keys.path for keys in self.job.data.sets().values()]
            for path, feed in zip(paths, self.feed.sets().values(), strict=True):
                if isinstance(rows := getattr(feed, "rows", None), Stream):
                    self.console.say(f"{path}: this job read {rows.read_so_far.describe()}")
                    for warning in rows.notes_so_far.warnings():
                        self.console.say(warning)

    def _advance(self, batch: Batch) -> Batch:
        """Returns the last batch that the step has taken."""
        step = self.step + 1
        lr = learning_rate(self.job.train, step, self.total, self.train_step.rank_model.side_losses)
        try:
            with self._saving_on_error():
                metrics = self.hooks.learn(batch, step, lr, self.policy)
            self._skips_in_a_row = 0
        except NotFinite as fault:
            self._skip_or_refuse(fault, step)
            metrics = {"loss": None, "grad_norm": None, "skipped": True}
        batch = self.hooks.drawn or batch
        self.step, self.position = step, batch.position
        at_peak = self.backend.seconds_at_peak(batch, self.placement)
        self.metrics_logger.effort = Effort(self.train_step.idle_seconds, at_peak)
        self.metrics = metrics | {"lr": lr, "tokens": metrics.get("tokens", batch.token_count)}
        self.task.after_step({"step": step} | self.metrics)
        return batch

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """All ranks raise an AgreedError together, so they can still save."""
        try:
            yield
        except AgreedError:
            self.checkpointer.secure(self.step)
            raise

    def _skip_or_refuse(self, fault: NotFinite, step: int) -> None:
        problem = f"The {fault.what} of step {step} is not finite, on {self.feed.name_rows(fault.rows)}."
        self._skips_in_a_row += 1
        if self.job.train.nonfinite == "skip" and self._skips_in_a_row <= _MOST_SKIPS_IN_A_ROW:
            return self.console.say(f"Warning: {problem} The step is skipped.")
        self.checkpointer.secure(self.step)
        advice = "To pass over such steps, set train.nonfinite=skip."
        if self.job.train.nonfinite == "skip":
            advice = (
                f"Neither were the {_MOST_SKIPS_IN_A_ROW} steps before it, so look to train.lr or the model."
            )
        raise JobError(f"{problem} It was not applied. {advice}")

    def _resumes_at_end_of_epoch(self) -> bool:
        keys, position = self.job.train, self.position
        if keys.eval_every != "epoch" or not position:
            return False
        return not next(self.feed.batches(keys.microbatches, position, position.epoch + 1), None)

    def _report(self, ends_epoch: bool) -> None:
        every = self.job.train.eval_every
        metrics = dict(self.metrics)
        is_due = ends_epoch if every == "epoch" else every and self.step % every == 0
        if self._run.held_out and (is_due or self.step in (0, self.total)):
            metrics |= self._evaluate()
        self._open_folder()
        self.metrics_logger.record(self.step, metrics)
        if self.best:
            self.best.consider(self.step, metrics)
            self.checkpointer.best_step = self.best.step

    def _evaluate(self) -> dict[str, float]:
        self.metrics_logger.begin_evaluation()
        with self._saving_on_error():
            metrics = self._evaluation_names.values(self.hooks.evaluate(self.step, self.policy))
            if self.best and self.best.goal.metric not in metrics:
                name = self.best.goal.metric
                raise AgreedError(
                    f"train.best: this job has no metric {name!r}. It has {', '.join(metrics)}."
                )
        return metrics

    def _saving_keys(self) -> Checkpoints:
        keys = self.job.checkpoint
        if self.placement.has_room_for_a_copy or not (
            keys.background and (keys.every or keys.minutes or self.job.train.best)
        ):
            return keys
        self.console.say("There is no room for a background save's copy, so training waits for each save.")
        return keys.model_copy(update={"background": False})

    def _snapshot(self) -> tuple[dict[str, Tensor], State]:
        states = self.mesh.gather((self._finishes, self.task.state_dict() if self._finishes else None))
        state = State(
            step=self.step,
            total=self.total,
            keys=flatten(self.job),
            cut=[(layers.start, layers.stop) for layers in self.layout.cut],
            layout=self.placement.to_json(),
            position=self.position.to_json() if self.position else None,
            figures=self.metrics,
            measured=self.metrics_logger.measure(),
            task=next(state for finishes, state in states if finishes),
            classifier=self.backend.classifier.to_json() if self.backend.classifier else None,
            digests=self.record.digests,
            commits=self.record.commits,
            format=self.backend.format,
            has_images=self.backend.has_images,
        )
        return self.train_step.tensors_to_save(), state

    @property
    def _finishes(self) -> bool:
        """The rank whose copy of the task is saved, and finalized."""
        return self.train_step.rank_model.is_last and self.mesh.replica == 0

    def _open_folder(self) -> None:
        """It waits for a resumed job's first result, so one that fails before that has changed nothing."""
        if self._is_folder_open:
            return
        self._is_folder_open, (reported, size) = True, self._logged
        if self.mesh.leads:
            self._history.set_damaged_aside()
            self.folder.write_record(self.record)
            self.folder.write_config(unflatten(self.record.keys))
            self.hooks.rewind(self.step)
            self.folder.storage.log(self.folder.metrics).truncate(size)
        schedule = self.layout.schedule.name
        self.attempt_log.begin(
            self.policy.model.holding, self._first_step, self.total, schedule, self._trainable
        )
        self.metrics_logger.open_trackers(reported)

    def _export(self) -> None:
        exported = export_best(self._run, self.policy, self.record, self.best, self.step)
        if self._finishes:
            finalize(self.task, self.folder)
        self.mesh.barrier()
        self.activation_writer.note(finished=True)
        if self.mesh.leads:
            ending = {"finished_steps": self.step, "exported_step": exported}
            ending["ran_out_of_patience"] = self.step < self.total
            self.folder.write_record(self.record.model_copy(update=ending))
        self.attempt_log.end("finished")
        where = str(self.folder.model)
        if self.job.model.lora.merge:
            where = f"{self.folder.merged}, its adapter in {where}"
        self.console.say(f"Done. The model is in {where}, and the metrics in {self.folder.metrics}")
