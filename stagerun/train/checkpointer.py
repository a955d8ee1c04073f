"""Decides, together with the other ranks, when to save and when to stop."""

import time
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from stagerun.parallel.mesh import Mesh
from stagerun.runtime.shutdown import Stopped
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.job import Checkpoints
from stagerun.store.checkpoints.format import State
from stagerun.store.checkpoints.saver import Saver
from stagerun.store.folder import RunFolder

Snapshot = Callable[[], tuple[dict[str, Tensor], State]]


class Checkpointer:
    def __init__(
        self,
        keys: Checkpoints,
        folder: RunFolder,
        mesh: Mesh,
        watchdog: Watchdog,
        snapshot: Snapshot,
        step: int,
    ) -> None:
        self._keys = keys
        self._mesh = mesh
        self._watchdog = watchdog
        self._snapshot = snapshot
        self._saver = Saver(folder, mesh, keys.keep)
        self._saved_step, self._saved_at = step, time.monotonic()
        self.best_step = 0
        """This step is always saved, and is kept whatever checkpoint.keep is."""
        self.former_bests: list[int] = []

    def after_step(self, step: int) -> float:
        """Returns the seconds for which a save held this rank up."""
        keys, watchdog = self._keys, self._watchdog
        reason = watchdog.signal or ("time.budget_minutes" if watchdog.out_of_time else None)
        overdue = 0 < 60 * keys.minutes <= time.monotonic() - self._saved_at
        stops, overdues, busy = zip(
            *self._mesh.gather_numbers((bool(reason), overdue, self._saver.busy)), strict=True
        )
        if any(stops):
            self._stop(step, next(filter(None, self._mesh.gather(reason))))
        is_due = step == self.best_step or (keys.every and step % keys.every == 0)
        if is_due or (any(overdues) and not any(busy)):
            start = time.perf_counter()
            self._save(step, keys.background)
            return time.perf_counter() - start
        return 0.0

    def stop_if_signalled(self, step: int) -> None:
        for name in filter(None, self._mesh.gather(self._watchdog.signal)):
            self._stop(step, name)

    def secure(self, step: int) -> None:
        """Returns once this step's checkpoint is committed."""
        self._save(step, background=False)
        self._saver.wait()

    def _stop(self, step: int, reason: str) -> NoReturn:
        self.secure(step)
        raise Stopped(f"Stopped by {reason}, and saved step {step}. Run the same command to carry on.")

    def _save(self, step: int, background: bool) -> None:
        self._watchdog.allow_long(f"Saving step {step}")
        if step != self._saved_step:
            self._saver.save(*self._snapshot(), background, [self.best_step, *self.former_bests])
            self._saved_step, self._saved_at = step, time.monotonic()
