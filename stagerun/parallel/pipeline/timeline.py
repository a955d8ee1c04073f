"""How long a rank works during a step, and so how long it waits."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Timeline:
    """On a GPU its marks are events in the stream, so that taking one makes nothing wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start: Any = None
        self._working = False
        self._spans: list[tuple[str, Any, Any]] = []
        self._began = 0.0
        self.last_spans: list[tuple[str, float, float]] = []
        """The last step's work: its kind, start and end, by the wall clock that ranks share."""

    def begin(self) -> None:
        self._start, self._spans, self._began = self._mark(), [], time.time()

    @contextlib.contextmanager
    def working(self, kind: str) -> Iterator[None]:
        """Counts the time inside as work. Nested calls count only once."""
        counts = self._start is not None and not self._working
        start, self._working = self._mark() if counts else None, self._working or counts
        with torch.profiler.record_function(kind):
            yield
        if counts:
            self._spans.append((kind, start, self._mark()))
            self._working = False

    def end(self) -> float:
        """Returns the idle seconds since `begin`."""
        start, end, self._start = self._start, self._mark(), None
        if self._on_gpu:
            end.synchronize()
        self.last_spans = [
            (kind, self._began + self._between(start, first), self._began + self._between(start, last))
            for kind, first, last in self._spans
        ]
        return max(0.0, self._between(start, end) - sum(last - first for _, first, last in self.last_spans))

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._on_gpu else end - start
