"""Writes objects so that a job which has lost its lease replaces nothing of its successor's."""

import contextlib
import io
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import IO

from stagerun.storage import lock
from stagerun.storage.bucket.client import PART_BYTES, Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.retries import Changed

_MOST_WAITING_BYTES = 2**28


def upload(path: BucketPath, file: IO[bytes]) -> Stat:
    """However long this process is paused after it confirms its lease, or its request is delayed, it is safe.

    A small object is put only if it still is as it was before the confirmation. A large one's multipart
    upload has begun before the confirmation, and a job that takes the lease over aborts all of those.
    """
    size = file.seek(0, io.SEEK_END)
    if size > PART_BYTES:
        return path.bucket.put_in_parts(path.key, file, size, lock.confirm)
    file.seek(0)
    data = file.read()
    while True:
        current = path.bucket.stat(path.key)
        lock.confirm()
        with contextlib.suppress(Changed):
            return path.bucket.put_if(path.key, data, current)


class Backlog:
    """Changes that are made in order, on a thread, so that a slow bucket holds up no step."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="data-uploads")
        self._waiting: deque[tuple[Future[object], int]] = deque()
        self._bytes, self._guard = 0, Lock()

    def add(self, change: Callable[[], object], size: int = 0) -> None:
        """Raises what an earlier change has failed with. It waits only if too many bytes do."""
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
