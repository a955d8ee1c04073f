"""Sends the metrics to a tracking service from a thread, so that a slow or absent server holds up no step."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from stagerun.telemetry.console import Console

Line = Mapping[str, Any]
_LINES_KEPT, _LINES_AT_ONCE = 1000, 50
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


def scalars(metrics: Line) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name != "step" and type(value) in (int, float)}


class Service(Protocol):
    name: str

    def connect(self) -> int:
        """Returns the first step that the server lacks."""

    def send(self, lines: Sequence[Line]) -> None: ...

    def finish(self) -> None: ...

    def abandon(self) -> None:
        """Ends whatever would keep this process from exiting. Another call may still be under way."""


class Sender:
    """Only the latest lines wait in memory. Earlier ones that the server lacks come from `logged`."""

    def __init__(
        self,
        service: Service,
        logged: Callable[[], Iterable[Line]],
        console: Console,
        seconds_to_close: float,
    ) -> None:
        self._service, self._logged, self._console = service, logged, console
        self._seconds_to_close = seconds_to_close
        self._waiting: deque[Line] = deque(maxlen=_LINES_KEPT)
        self._news = threading.Condition()
        self._closing, self._abandoned = threading.Event(), False
        self._next_step = 0
        self._is_behind = self._is_failing = False
        self._thread = threading.Thread(target=self._keep_sending, name="tracker", daemon=True)
        self._thread.start()

    def __call__(self, metrics: Line, /) -> None:
        with self._news:
            self._is_behind |= len(self._waiting) == self._waiting.maxlen
            self._waiting.append(metrics)
            self._news.notify()

    def close(self) -> None:
        with self._news:
            self._closing.set()
            self._news.notify()
        self._thread.join(self._seconds_to_close)
        if self._thread.is_alive():
            self._abandoned = True
            self._service.abandon()
            self._console.say(
                f"Warning: {self._service.name} did not answer within {self._seconds_to_close:g} s, so it "
                "may lack some steps. metrics.jsonl has them all."
            )

    def _keep_sending(self) -> None:
        pause = _FIRST_PAUSE
        while not self._abandoned:
            try:
                self._next_step = max(self._next_step, self._service.connect())
                self._is_behind = True
                while self._send_what_waits():
                    pause = _FIRST_PAUSE
                return self._service.finish()
            except Exception as error:
                if not (self._is_failing or self._abandoned):
                    self._console.say(
                        f"Warning: {self._service.name} failed. The run goes on, and sends it the steps "
                        f"that it lacks once it answers: {error!r}"
                    )
                self._is_failing = True
            if self._closing.wait(pause):
                time.sleep(_FIRST_PAUSE)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _send_what_waits(self) -> bool:
        """False once nothing more will come."""
        with self._news:
            self._news.wait_for(lambda: self._waiting or self._is_behind or self._closing.is_set())
            is_last, is_behind, self._is_behind = self._closing.is_set(), self._is_behind, False
            waiting = list(self._waiting)
        if is_behind:
            self._send(self._logged())
        self._send(waiting)
        with self._news:
            while self._waiting and self._waiting[0]["step"] < self._next_step:
                self._waiting.popleft()
        self._is_failing = False
        return not is_last

    def _send(self, lines: Iterable[Line]) -> None:
        # A resume repeats the steps since its checkpoint, and the service has those already.
        unsent = (line for line in lines if line["step"] >= self._next_step)
        while some := list(itertools.islice(unsent, _LINES_AT_ONCE)):
            self._service.send(some)
            self._next_step = some[-1]["step"] + 1
