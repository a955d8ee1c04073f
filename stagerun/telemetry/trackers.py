"""Passes each line of the metrics on: to TensorBoard, and to the user's tracker."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stagerun.protocols import Tracker
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place
from stagerun.telemetry.console import Console
from stagerun.telemetry.sender import scalars

# About a megabyte. A bucket gets the whole of the current file at each push.
_EVENTS_IN_A_FILE = 20_000
_SECONDS_BETWEEN_PUSHES = 600


class TensorBoard:
    """The events go into a working copy, which is stored after each save, and every few minutes."""

    def __init__(self, folder: Place, steps_done: int) -> None:
        self._storage = storage_of(folder)
        self._copy, self._pushed_at = self._storage.working_copy(folder, lambda _: False), time.monotonic()
        # The purge hides the steps that an earlier job logged and this one repeats.
        self._begin_file(purge_step=steps_done and steps_done + 1)

    def _begin_file(self, purge_step: int | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer, self._events = SummaryWriter(str(self._copy.path), purge_step=purge_step), 0

    def __call__(self, metrics: Mapping[str, Any], /) -> None:
        for name, value in scalars(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])
            self._events += 1
        self._writer.flush()
        if self._events >= _EVENTS_IN_A_FILE:
            self._writer.close()
            self._begin_file()
        if "save_seconds" in metrics or time.monotonic() - self._pushed_at > _SECONDS_BETWEEN_PUSHES:
            self._pushed_at = time.monotonic()
            self._storage.later(self._copy.push)

    def close(self) -> None:
        self._writer.close()
        self._storage.later(self._copy.push)


class Trackers:
    """A tracker that fails is dropped. A week's run must not end for a dashboard."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._trackers: list[Any] = []

    def add(self, make: Callable[[], Tracker]) -> None:
        with self._dropping(None):
            self._trackers.append(make())

    def log(self, metrics: Mapping[str, Any]) -> None:
        for tracker in list(self._trackers):
            with self._dropping(tracker):
                tracker(dict(metrics))

    def close(self) -> None:
        for tracker in [it for it in self._trackers if hasattr(it, "close")]:
            with self._dropping(tracker):
                tracker.close()

    @contextlib.contextmanager
    def _dropping(self, tracker: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._console.say(f"Warning: a tracker failed, and the run goes on without it: {error!r}")
            self._trackers = [it for it in self._trackers if it is not tracker]
