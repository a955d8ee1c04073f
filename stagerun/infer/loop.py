"""The inference loop."""

import contextlib
import itertools
import time
from collections.abc import Iterator

from stagerun.data.pack.batches import Feed
from stagerun.episodes.loop import Episodes
from stagerun.generation.replicas import Progress
from stagerun.infer.batch_inference import forward_passes
from stagerun.infer.generation_loop import generation
from stagerun.infer.outputs import Outputs
from stagerun.parallel.pipeline.timeline import Timeline
from stagerun.runtime import garbage_collection, hardware
from stagerun.runtime.backends.base import AnyFeed, Holding
from stagerun.runtime.generation import Generator
from stagerun.runtime.resume import History
from stagerun.runtime.setup import Setup
from stagerun.runtime.shutdown import Stopped
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.folder import RunFolder, finalize
from stagerun.store.results.lines import ResultsFile, ResultsWriter
from stagerun.tasks.base import BuiltinTask
from stagerun.telemetry.profiler import profiling

_CARRY_ON = "The results so far are kept. Run the same command to carry on."


def infer(setup: Setup, watchdog: Watchdog) -> None:
    watchdog.parting_words = f"Stopped. {_CARRY_ON}"
    feed, _, history = setup.open()
    with contextlib.closing(Outputs(setup, feed, history, watchdog)) as outputs:
        _infer(setup, feed, history, outputs, watchdog)
        if setup.mesh.leads:
            outputs.announce_rewards()


def _infer(setup: Setup, feed: AnyFeed, history: History, outputs: Outputs, watchdog: Watchdog) -> None:
    mesh, folder, activation_writer = setup.mesh, history.folder, setup.activation_writer
    activation_writer.look_back()
    uncaptured = activation_writer.wanted_rows[: max(0, feed.row_count - activation_writer.wanted_rows.start)]
    has_all = history.has_all_results()
    if has_all and not uncaptured and mesh.from_leader(outputs.are_current):
        setup.console.say(f"This job has already finished. The results are in {folder.results}")
        return history.announce_ignored()
    mesh.from_leader(lambda: outputs.prepare(has_all))
    results = ResultsFile(folder.results, feed.inputs()) if mesh.leads else None
    done = mesh.from_leader(lambda: results.summary.rows if results else 0)
    setup.attempt_log.results = results.summary if results else None
    if has_all:
        setup.console.say("Every row has its result already, and keeps it.")
    else:
        history.announce_rows(done, feed.row_count)
    unwritten = range(done, feed.row_count)
    if spans := [span for span in (unwritten, uncaptured) if span]:
        rows = range(min(span.start for span in spans), max(span.stop for span in spans))
        with _writing(results, setup) as writer:
            for progress in _run(setup, feed, history, rows, watchdog):
                if writer:
                    writer.add({row: result | feed.marks(row) for row, result in progress.results.items()})
                activation_writer.note(progress.rows_done)
    else:
        if results:
            results.add({})
        setup.attempt_log.begin_with_all_done(feed.row_count)
    watchdog.allow_long("Finishing the results")
    _finish(setup, history, outputs, feed.row_count, watchdog)
    setup.attempt_log.end("finished")
    if results:
        setup.console.say(f"Done. {results.summary.describe()} The results are in {folder.results}")


@contextlib.contextmanager
def _writing(results: ResultsFile | None, setup: Setup) -> Iterator[ResultsWriter | None]:
    """Only the leading rank has a writer. At the end, or at an agreed stop, its results are on disk."""
    writer = ResultsWriter(results) if results else None
    try:
        yield writer
        if writer:
            writer.wait()
    except Stopped:
        if writer:
            writer.wait()
            RunFolder(setup.job.out).storage.settle()
        # No rank may say that the results are kept, or exit, before they are.
        setup.mesh.barrier()
        raise
    finally:
        if writer:
            writer.close()


def _run(
    setup: Setup, feed: AnyFeed, history: History, rows: range, watchdog: Watchdog
) -> Iterator[Progress]:
    turns = Episodes.of(setup.backend, feed)
    if isinstance(setup.task, BuiltinTask) and (notice := setup.task.notice(feed)):
        setup.console.say(notice)
    model = setup.backend.load(setup.backend.place(feed), feed)
    setup.backend.tune_allocator(model)
    setup.activation_writer.open()
    if model.uses_engine:
        assert isinstance(feed, Feed)
        generator = Generator(setup.backend, model, setup.activation_writer, watchdog)
        updates = generation(setup, generator, feed, rows, turns)
    else:
        updates = forward_passes(setup, model.pipeline, feed, rows, watchdog)
    updates = _recorded(updates, setup, history, model.holding, rows.start, feed.row_count)
    return _reported(updates, rows, setup, watchdog, model.pipeline.timeline)


def _recorded(
    updates: Iterator[Progress], setup: Setup, history: History, holding: Holding, done: int, total: int
) -> Iterator[Progress]:
    """Writes the run's record. A resume waits for its first results, so that a failure changes nothing."""
    first = list(itertools.islice(updates, 1)) if done else []
    if setup.mesh.leads:
        history.folder.write_record(history.record)
        history.folder.write_config(setup.job)
    setup.attempt_log.begin(holding, done, total)
    yield from first
    yield from updates


def _reported(
    updates: Iterator[Progress], rows: range, setup: Setup, watchdog: Watchdog, timeline: Timeline
) -> Iterator[Progress]:
    """After each update: shows the progress, checks the time budget, profiles, and notes the peak memory."""
    mesh, start, tokens, done, peaks = setup.mesh, time.perf_counter(), 0, rows.start, None
    with (
        garbage_collection.collected_in_step() as collect_garbage,
        profiling(setup.job, mesh, timeline, setup.console) as profile,
    ):
        for number, progress in enumerate(updates, 1):
            yield progress
            seconds = time.perf_counter() - start
            tokens, done = tokens + progress.tokens, min(done + len(progress.results), rows.stop)
            text = f"{done:,}/{rows.stop:,} rows  {tokens / seconds:,.0f} {setup.backend.unit}/s"
            left = seconds * (rows.stop - done) / (done - rows.start) if done > rows.start else None
            setup.console.progress(text, left, keep=done == rows.stop)
            collect_garbage(number)
            is_late = setup.job.time.budget_minutes and any(mesh.gather(watchdog.out_of_time))
            if is_late and rows.start < progress.rows_done < rows.stop:
                raise Stopped(f"Stopped by time.budget_minutes. {_CARRY_ON}")
            profile(number)
            if peaks:
                setup.attempt_log.note_memory(peaks.result())
            # Less and less often, since the peak soon stops rising.
            peaks = mesh.gather_later(hardware.peak_mb(mesh.device)) if number.bit_count() == 1 else None
    setup.attempt_log.note_memory(mesh.gather_later(hardware.peak_mb(mesh.device)).result())


def _finish(setup: Setup, history: History, outputs: Outputs, rows: int, watchdog: Watchdog) -> None:
    mesh, folder = setup.mesh, history.folder
    if mesh.leads:
        folder.seal_logs()
    steps = outputs.write()
    while progress := mesh.from_leader(lambda: next(steps, None)):
        watchdog.allow_long("Finishing the results")
        setup.console.progress(progress, None)
        if (
            setup.job.time.budget_minutes
            and setup.job.rewards("infer")
            and any(mesh.gather(watchdog.out_of_time))
        ):
            mesh.from_leader(folder.storage.settle)
            raise Stopped(f"Stopped by time.budget_minutes. {_CARRY_ON}")
    if mesh.stage == mesh.pipeline_size - 1 and mesh.replica == 0:
        finalize(setup.task, folder)
    mesh.barrier()
    # From here the job finishes, unless it has already said that it stops.
    watchdog.leave_stops_to_the_loop()
    if mesh.leads:
        setup.activation_writer.note(rows, finished=True)
        folder.write_config(setup.job)
        folder.write_record(
            history.record.model_copy(update={"results_bytes": folder.results.stat().st_size})
        )
    mesh.barrier()
