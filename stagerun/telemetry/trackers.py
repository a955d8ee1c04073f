"""Passes each line of the metrics on: to TensorBoard, and to the user's tracker."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stagerun.protocols import Tracker
from stagerun.telemetry.console import Console


def scalars(figures: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if name != "step" and type(value) in (int, float)}


class TensorBoard:
    def __init__(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides the steps that an earlier job logged, and this one does again.
        self._writer = SummaryWriter(str(folder), purge_step=steps_done and steps_done + 1)

    def __call__(self, figures: Mapping[str, Any], /) -> None:
        for name, value in scalars(figures).items():
            self._writer.add_scalar(name, value, figures["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Trackers:
    """A tracker that fails is dropped. A week's run must not end for a dashboard."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._trackers: list[Any] = []

    def add(self, tracker: Tracker | type, *arguments: Any) -> None:
        """A class is called with the arguments."""
        with self._dropping(tracker):
            self._trackers.append(tracker(*arguments) if isinstance(tracker, type) else tracker)

    def log(self, figures: Mapping[str, Any]) -> None:
        for tracker in list(self._trackers):
            with self._dropping(tracker):
                tracker(dict(figures))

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
