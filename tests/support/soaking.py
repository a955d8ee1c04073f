"""Kills a training job at random moments, again and again, and compares each end with an unbroken run's."""

import collections
import os
import random
import re
import signal
import sys
import threading
import time
import traceback
from functools import partial

import faults
import runs

# Where the clock starts, and the most seconds until the signal.
_MOMENTS = {
    "training": ("stagerun.train.loop.Trainer.run", 0.6),
    "save": ("stagerun.store.checkpoints.saver.Saver._write", 0.08),
    "export": ("stagerun.train.loop.Trainer._export", 0.08),
}
_PLACES = {"_export": "the export", "_write": "a save", "_advance": "training", "after_step": "training"}
_PLACES |= {"_report": "training", "__init__": "start-up"}


def _strike(number, seconds):
    time.sleep(max(0, seconds))
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    inside = {it.f_code.co_name for it in frames if "/stagerun/" in it.f_code.co_filename}
    where = next((place for name, place in _PLACES.items() if name in inside), "start-up or the end")
    os.write(1, f"<{number.name} in {where}>\n".encode())
    os.kill(os.getpid(), number)


def _arm(number, seconds):
    threading.Thread(target=_strike, args=(number, seconds), daemon=True).start()


def _arm_for(moment):
    _arm(signal.SIGKILL, moment - time.time())


def _fault(draw, slowness):
    moment = draw.choices(["start-up", *_MOMENTS], [1, 4, 4, 2])[0]
    if moment == "start-up":
        # Both, since no launcher is there to end a rank that waits for the other to join.
        return partial(_arm_for, time.time() + draw.uniform(0, 1))
    target, longest = _MOMENTS[moment]
    number = draw.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]) if moment == "training" else signal.SIGKILL
    action = partial(_arm, number, slowness * draw.uniform(0, longest))
    return faults.on_call(target, action, rank=draw.choice([None, 0, 1]))


def soak(job, kills, seed, new_out, fetch=lambda out: out, slowness=1, say=lambda _: None):
    """Runs to the end as often as the kills take. Returns where they hit, and the number of runs."""
    draw, hits, finished = random.Random(seed), collections.Counter(), 0
    while _kills(hits) < kills:
        out, is_over = new_out(), False
        while not is_over:
            planted = [_fault(draw, slowness)] if _kills(hits) < kills else []
            outcome = job.run(out, *planted)
            hit = re.search(r"<(SIG\w+ in [^>]+)>", outcome.output)
            is_over = set(outcome.statuses) == {0}
            assert is_over or hit, outcome.output
            assert "is damaged" not in outcome.output, outcome.output
            if hit and not is_over:
                hits[hit[1]] += 1
                say(f"{_kills(hits):4} {hit[1]}")
        _assert_same(fetch(out), job)
        finished += 1
    return hits, finished


def _kills(hits):
    return sum(count for hit, count in hits.items() if hit.startswith("SIGKILL"))


def _assert_same(out, job):
    assert runs.figures(out) == runs.figures(job.unbroken), out
    assert _exported(out) == _exported(job.unbroken), out


def _exported(run):
    """In a bucket, the shards of an export that replaces another have their job's tag in their names."""
    untagged = partial(re.compile(rb"-[0-9a-f]{8}(?=\.safetensors)").sub, b"")
    return {untagged(it.name.encode()): untagged(it.read_bytes()) for it in (run / "model").iterdir()}
