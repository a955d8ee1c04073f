"""The lock of a run folder in a bucket: an object that its holder keeps replacing by conditional puts.

No clocks are compared. A contender takes over once it has watched the object stay the same for the lease's
time. A released lease stays, marked as released, so that the next holder's epoch can be higher.
"""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from stagerun.common.errors import JobError, require_version
from stagerun.storage import lock
from stagerun.storage.bucket.client import Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.downloads import is_alive, machine
from stagerun.storage.retries import Changed

VERSION = 1
# Every job that contends for a folder must use the same duration, so this is part of the stored format.
_LEASE_SECONDS = 20
# Google allows one write a second to an object.
_RENEWAL_SECONDS = 2.0
_RENEWALS_THAT_PROVE_LIFE = 2
_RELEASE_SECONDS = 3


@contextlib.contextmanager
def held(folder: BucketPath, on_loss: Callable[[JobError], None]) -> Iterator[bytes]:
    lease, done = _Lease(folder), threading.Event()
    lease.acquire()

    def keep() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            # In an outage no other job can take the lease either, so this one goes on.
            with contextlib.suppress(JobError):
                if not lease.write(patience=0):
                    return on_loss(lock.lost(folder))

    keeper = threading.Thread(target=keep, name="lease", daemon=True)
    keeper.start()
    try:
        yield lease.marker
    finally:
        done.set()
        keeper.join(_RELEASE_SECONDS)
        with contextlib.suppress(JobError):
            lease.write(_RELEASE_SECONDS, released=True)


def is_ours(folder: BucketPath, marker: bytes) -> bool:
    return _read(folder)[0].get("token") == json.loads(marker)["token"]


def confirm(folder: BucketPath, marker: bytes) -> None:
    if not is_ours(folder, marker):
        raise lock.lost(folder)


def is_held(folder: BucketPath) -> bool:
    found, stat = _read(folder)
    return bool(stat and not found.get("released") and time.time() - stat.st_mtime < _LEASE_SECONDS)


def epoch_of(marker: bytes) -> int:
    """Each job that holds a folder has a higher one than all before it."""
    return json.loads(marker)["epoch"]


class _Lease:
    def __init__(self, folder: BucketPath) -> None:
        self._folder, self._token = folder, uuid.uuid4().hex
        self._epoch = self._renewals = 0
        self._current: Stat | None = None
        self._writing = threading.Lock()

    @property
    def marker(self) -> bytes:
        return json.dumps({"token": self._token, "epoch": self._epoch}).encode()

    def acquire(self) -> None:
        seen: set[str] = set()
        watched, pause, announced = 0.0, _RENEWAL_SECONDS / 4, False
        while len(seen) <= _RENEWALS_THAT_PROVE_LIFE:
            found, self._current = _read(self._folder)
            if self._current and self._current.etag not in seen:
                seen.add(self._current.etag)
                watched = 0
            has_died = found.get("machine") == machine() and not is_alive(found["pid"])
            if not self._current or found.get("released") or has_died or watched >= _LEASE_SECONDS:
                # The time keeps the order even if the lease was deleted, or left out of a copy.
                self._epoch = max(found.get("epoch", 0) + 1, time.time_ns() // 1000)
                if self.write():
                    return
            # Only the pauses count, so that an outage is not taken for the holder's silence.
            time.sleep(pause)
            watched += pause
            if watched > 5 and not announced:
                announced = True
                print(f"Waiting up to {_LEASE_SECONDS} s for an earlier job's lock to lapse.", flush=True)
        raise JobError(f"Another job is running in {self._folder}. Stop it first, or choose another --out.")

    def write(self, patience: float | None = None, released: bool = False) -> bool:
        """False if another job has the lease."""
        path = self._folder / lock.LEASE
        with self._writing:
            while True:
                self._renewals += 1
                content = json.loads(self.marker) | {"version": VERSION, "machine": machine()}
                content |= {"pid": os.getpid(), "renewal": self._renewals, "released": released}
                with contextlib.suppress(Changed):
                    data = json.dumps(content).encode()
                    self._current = path.bucket.put_if(path.key, data, self._current, patience)
                    return True
                # One of our own puts may have arrived, with its response lost.
                found, stat = _read(self._folder, patience)
                if found.get("token") != self._token:
                    return False
                self._current = stat


def _read(folder: BucketPath, patience: float | None = None) -> tuple[dict[str, Any], Stat | None]:
    path = folder / lock.LEASE
    try:
        data, stat = path.bucket.read(path.key, patience)
    except FileNotFoundError:
        return {}, None
    try:
        found = dict(json.loads(data))
    except (ValueError, TypeError):
        found = {}
    require_version(found.get("version", VERSION), VERSION, path)
    return found, stat
