"""Makes changes in order, on a thread, so that a slow bucket holds up no step."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

_MOST_WAITING_BYTES = 2**28


class Backlog:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="data-uploads")
        self._waiting: deque[tuple[Future[object], int]] = deque()
        self._bytes, self._guard = 0, Lock()

    def add(self, change: Callable[[], object], size: int = 0) -> None:
        """Raises what an earlier change has failed with. It blocks only if too many bytes are waiting."""
        with self._guard:
            self._waiting.append((self._thread.submit(change), size))
            self._bytes += size
            while self._waiting and (self._waiting[0][0].done() or self._bytes > _MOST_WAITING_BYTES):
                self._waiting[0][0].result()
                self._bytes -= self._waiting.popleft()[1]

    def settle(self) -> None:
        with self._guard:
            waiting = list(self._waiting)
        for change, _ in waiting:
            change.result()
