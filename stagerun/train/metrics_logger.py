"""Times the steps of a run, and reports each."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from stagerun.runtime import hardware
from stagerun.runtime.setup import Setup
from stagerun.storage import lock
from stagerun.store.folder import RunFolder
from stagerun.store.record import RunRecord
from stagerun.telemetry.sender import scalars
from stagerun.telemetry.services import service_tracker
from stagerun.telemetry.trackers import TensorBoard, Trackers
from stagerun.user_code.lookup import SERVICES

_STEPS_AVERAGED = 20
_EVALUATING = "evaluation_seconds"
_NOT_SHOWN = {"tokens", "save_seconds", _EVALUATING}
_NOT_SHOWN |= {"generating_seconds", "scoring_seconds", "learning_seconds"}
_SHORT = {"lr": ".3g", "grad_norm": ".3g", "mfu": ".1%"}
_FORMATS = _SHORT | {"reply_tokens": ".1f", "eval_reply_tokens": ".1f"}


class Effort(NamedTuple):
    idle_seconds: float
    seconds_at_peak: float | None
    """How long the step's arithmetic would take all ranks at their peak rate, if that is known."""


class MetricsLogger:
    def __init__(self, setup: Setup, folder: RunFolder, record: RunRecord, total: int) -> None:
        self._setup, self._mesh, self._console = setup, setup.mesh, setup.console
        self._folder, self._record = folder, record
        self._total = total
        self._trackers = Trackers(setup.console)
        self.save_seconds = 0.0
        """For how long a save has held up the coming step."""
        self.effort: Effort | None = None
        """Of the step to report. It is None if an earlier job ran that step."""
        self.earlier: dict[str, float] = {}
        """What that earlier job measured of the step."""
        self._last_end = time.perf_counter()
        self._evaluation_began: float | None = None
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=_STEPS_AVERAGED)
        self._steps_reported = 0

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        # Else a rank that is ready early would count its wait as the first step's idle time.
        self._mesh.barrier()
        self._last_end = time.perf_counter()
        with contextlib.closing(self._trackers):
            yield

    def open_trackers(self, steps_logged: int) -> None:
        began = time.perf_counter()
        lock.confirm()
        if self._mesh.leads:
            self._add_trackers(steps_logged)
        self._mesh.barrier()
        # That was no part of the step.
        self._last_end += time.perf_counter() - began

    def _add_trackers(self, steps_logged: int) -> None:
        keys, own = self._setup.job.report, self._setup.tracker
        if keys.tensorboard:
            self._trackers.add(lambda: TensorBoard(self._folder.tensorboard, steps_logged))
        if (name := keys.tracker) in SERVICES:
            self._trackers.add(lambda: service_tracker(name, self._folder, self._record, self._console))
        elif own:
            self._trackers.add(lambda: own() if isinstance(own, type) else own)

    def begin_evaluation(self) -> None:
        self._evaluation_began = time.perf_counter()

    def measure(self) -> dict[str, float]:
        """For a checkpoint, in case a later job has to write this step's line. It is a collective."""
        peak = max(self._mesh.gather(hardware.peak_mb(self._mesh.device)))
        own = {"seconds": (self._evaluation_began or time.perf_counter()) - self._last_end, "peak_mb": peak}
        return self.earlier or own

    def record(self, step: int, metrics: dict[str, Any]) -> None:
        idle_seconds = self.effort.idle_seconds if self.effort else 0
        own = (hardware.peak_mb(self._mesh.device), self.save_seconds, idle_seconds)
        peaks, saves, idles = zip(*self._mesh.gather_numbers(own), strict=True)
        peak, save_seconds = max(peaks), max(saves)
        if save_seconds:
            metrics = metrics | {"save_seconds": save_seconds}
        now = time.perf_counter()
        seconds, self._last_end = now - self._last_end, now
        earlier, self.earlier = self.earlier, {}
        seconds, peak = seconds + earlier.get("seconds", 0), max(peak, earlier.get("peak_mb", 0))
        began, self._evaluation_began = self._evaluation_began, None
        if began:
            metrics = metrics | {_EVALUATING: now - began}
        if self.effort:
            training = seconds - metrics.get(_EVALUATING, 0)
            use = {"mfu": at_peak / training} if (at_peak := self.effort.seconds_at_peak) else {}
            metrics = metrics | use | {"idle_seconds": [round(it, 4) for it in idles]}
        if not math.isfinite(metrics.get("eval_loss", 0)):
            self._console.say(f"Warning: the evaluation loss of step {step} is not finite.")
            metrics = metrics | {"eval_loss": None}
        if self._mesh.leads:
            line = {"step": step, **metrics, "seconds": seconds, "peak_mb": round(peak, 1)}
            self._folder.append_metrics(line)
            self._trackers.log(line)
            self._setup.attempt_log.note_memory(peaks)
        self._show(step, metrics, seconds)

    def _show(self, step: int, metrics: dict[str, Any], seconds: float) -> None:
        shown = {name: value for name, value in scalars(metrics).items() if name not in _NOT_SHOWN}
        order = sorted(shown, key=lambda name: (name.startswith("eval_"), name in _SHORT))
        parts = [f"{name} {shown[name]:{_FORMATS.get(name, '.4f')}}" for name in order]
        text = "  ".join([f"step {step}/{self._total}", *parts])
        if not step:
            return self._console.say(text)
        self._steps_reported += 1
        if self._steps_reported == 2:
            # The first step compiles and warms up, so it says little about those to come.
            self._recent.clear()
        self._recent.append((metrics["tokens"], seconds, metrics.get(_EVALUATING, 0)))
        recent_tokens, recent_seconds, evaluating = map(sum, zip(*self._recent, strict=True))
        self._console.progress(
            f"{text}  {recent_tokens / (recent_seconds - evaluating):,.0f} {self._setup.backend.unit}/s",
            seconds_left=(self._total - step) * recent_seconds / len(self._recent),
            keep=_EVALUATING in metrics or step == self._total,
        )
