"""Passes each line of the metrics on: to TensorBoard, and to the user's tracker."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stagerun.protocols import Tracker
from stagerun.storage import downloads
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.lookup import storage_of
from stagerun.telemetry.console import Console
from stagerun.telemetry.sender import scalars

_SECONDS_IN_A_FILE = 600


class TensorBoard:
    def __init__(self, folder: Path, steps_done: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides the steps that an earlier job logged and this one repeats. None purges nothing.
        self._writer = SummaryWriter(str(folder), purge_step=steps_done and steps_done + 1)

    def __call__(self, metrics: Mapping[str, Any], /) -> None:
        for name, value in scalars(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class TensorBoardInBucket:
    """An object cannot grow, so the events go up as a new file after each save, and every few minutes."""

    def __init__(self, folder: BucketPath, steps_done: int) -> None:
        self._folder, self._local = folder, downloads.scratch() / "tensorboard"
        self._events: TensorBoard | None = TensorBoard(self._local, steps_done)
        self._opened = time.monotonic()

    def __call__(self, metrics: Mapping[str, Any], /) -> None:
        if not self._events:
            self._events, self._opened = TensorBoard(self._local, None), time.monotonic()
        self._events(metrics)
        if "save_seconds" in metrics or time.monotonic() - self._opened > _SECONDS_IN_A_FILE:
            self.close()

    def close(self) -> None:
        if not self._events:
            return
        self._events.close()
        self._events, storage = None, storage_of(self._folder)
        for file in list(self._local.iterdir()):
            # TensorBoard reads the files in the order of their names, and several may share a second.
            target = self._folder / f"events.out.tfevents.{time.time_ns()}"
            storage.later(functools.partial(storage.write, target, file.read_bytes()))
            file.unlink()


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
