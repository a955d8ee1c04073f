"""Times the steps of a run, and reports each."""

import time
from collections import deque

from stagerun.loop import hardware
from stagerun.loop.console import Console
from stagerun.pipeline.mesh import Mesh
from stagerun.store.folder import RunFolder

_STEPS_AVERAGED = 20


class Meter:
    def __init__(self, mesh: Mesh, folder: RunFolder, console: Console, total: int) -> None:
        self._mesh = mesh
        self._folder = folder
        self._console = console
        self._total = total
        self._last_end = time.perf_counter()
        self._recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)

    def record(self, step: int, tokens: int, figures: dict[str, float]) -> None:
        peak = max(self._mesh.gather(hardware.peak_mb(self._mesh.device)))
        now = time.perf_counter()
        seconds, self._last_end = now - self._last_end, now
        if self._mesh.leads:
            line = {"step": step, **figures, "tokens": tokens, "seconds": seconds, "peak_mb": round(peak, 1)}
            self._folder.append_metrics(line)
        self._recent.append((tokens, seconds))
        recent_tokens, recent_seconds = map(sum, zip(*self._recent, strict=True))
        losses = "  ".join(f"{name} {figures[name]:.4f}" for name in ("loss", "eval_loss") if name in figures)
        self._console.progress(
            f"step {step}/{self._total}  {losses}  {recent_tokens / recent_seconds:,.0f} tokens/s",
            seconds_left=(self._total - step) * recent_seconds / len(self._recent),
            keep="eval_loss" in figures or step == self._total,
        )
