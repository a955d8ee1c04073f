"""A job that lost its lock leaves the folder exactly as it finds it."""

import os
import pickle
import signal
import threading
from functools import partial

import psutil
import pytest
import runs
import shell
import tiny
from faults import WRITE, at_step, on_call, send
from ranks import infer, read_lines

from stagerun.storage import lock


def snapshot(out):
    """Each file's bytes and time, and each folder's name."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in out.rglob("*")
        if path.name != ".lock"
    }


def _short_lease():
    lock._LEASE_SECONDS = 1


def _pause(note):
    if not note.exists():
        note.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)


def overtaken(run, pause, tmp_path, out):
    """Runs a job until it pauses, and the same job to its end. Then it wakes the first."""
    note, outcomes = tmp_path / "pid", []
    first = threading.Thread(target=lambda: outcomes.append(run(_short_lease, pause(partial(_pause, note)))))
    first.start()
    paused = psutil.Process(int(shell.until(lambda: note.exists() and note.read_text())))
    try:
        shell.until(lambda: paused.status() == psutil.STATUS_STOPPED)
        run(_short_lease).succeeded()
        finished = snapshot(out)
    finally:
        paused.resume()
        first.join()
    assert snapshot(out) == finished
    outcomes[0].refused("lost its lock")


def test_a_paused_inference_job_adds_no_results_to_those_of_the_next(llama, tmp_path, out):
    rows = tiny.rows(40)
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)

    def run(*faults):
        return infer(1, llama, data, out, before=partial(runs.plant, faults), data__micro_tokens=40)

    overtaken(run, partial(on_call, "stagerun.store.results.lines._as_json"), tmp_path, out)
    assert [line["input"] for line in read_lines(out / "results.jsonl")] == rows


def test_a_training_job_paused_in_a_save_spoils_nothing_of_the_next(job, tmp_path, out):
    run = partial(job.run, out, count=1, train__steps=4)
    overtaken(run, partial(on_call, WRITE, mentioning="step-3"), tmp_path, out)
    assert [line["step"] for line in read_lines(out / "metrics.jsonl")] == [1, 2, 3, 4]
    assert runs.checkpoints(out) == ["step-3", "step-4"]


def _hand_over(out):
    """Another job has the lock from here on. This one's heartbeat takes half a second or more to notice."""
    if not (note := out.with_suffix(".pickle")).exists():
        (out / ".lock").unlink()
        (out / ".lock").write_text("another job's")
        note.write_bytes(pickle.dumps(snapshot(out)))


def assert_nothing_written(outcome, out):
    """It may have removed a draft of its own, or added to one before its heartbeat ended it."""
    before, after = pickle.loads(out.with_suffix(".pickle").read_bytes()), snapshot(out)
    drafts = {path for path in before if ".partial" in str(path)}
    assert {path for path in after if path.parent not in drafts} <= before.keys()
    assert {path: after.get(path) for path in before.keys() - drafts} == {
        path: before[path] for path in before.keys() - drafts
    }
    assert "lost its lock" in outcome.output and "Traceback" not in outcome.output, outcome.output


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ("train.loop.Trainer.run", {}),
        ("train.metrics_logger.MetricsLogger.record", {}),
        ("store.checkpoints.saver.Saver.save", {}),
        ("storage.local.LocalTransaction._publish", {}),
        ("train.loop.Trainer._export", {}),
        ("models.weights.export.exporter.Exporter.finish", {}),
        ("telemetry.profiler.write_lanes", {"profile__active": 1, "profile__wait": 0, "profile__warmup": 0}),
    ],
)
@pytest.mark.slow
def test_training_writes_nothing_wherever_it_loses_the_lock(job, out, target, keys):
    fault = on_call(f"stagerun.{target}", partial(_hand_over, out))
    assert_nothing_written(job.run(out, fault, count=1, train__steps=1, **keys), out)


def test_a_rank_that_does_not_lead_captures_nothing_more(job, out):
    fault = on_call("stagerun.store.activations.Version.write", partial(_hand_over, out), rank=1)
    outcome = job.run(out, fault, train__steps=1, capture__modules="transformer.ln_f")
    assert_nothing_written(outcome, out)


def test_inference_writes_no_parquet_and_does_not_finish(llama, data, out):
    fault = on_call("stagerun.infer.loop._finish", partial(_hand_over, out))
    assert_nothing_written(infer(1, llama, data, out, before=fault, infer__parquet=True), out)


def _require_the_lock(out):
    assert (out / ".lock").exists()


def test_a_stopped_job_keeps_its_lock_until_it_has_noted_the_stop(job, out):
    checked = on_call("stagerun.telemetry.attempt_log.write_attempts", partial(_require_the_lock, out))
    job.run(out, checked, at_step(1, send()), count=1).stopped()
    assert '"stopped"' in (out / "attempts.json").read_text() and not (out / ".lock").exists()
