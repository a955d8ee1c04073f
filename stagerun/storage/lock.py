"""One job at a time in a run folder.

The lock is a lease that its holder keeps renewing. Unlike `flock`, that works across nodes on any shared file
system, and ends by itself when the holder's node vanishes. So a job that is paused can lose it, and wake up
in another job's folder. Every rank therefore calls `confirm` just before it changes anything there.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stagerun.common.errors import JobError

LOCK, LEASE = ".lock", ".lease"
"""The lock's name in a run folder: on a disk, and in a bucket."""
# Every job that contends for a folder must use the same duration, so this is part of the stored format.
_LEASE_SECONDS = 20
_RENEWAL_SECONDS = 0.5
# A holder that is dying may still renew once or twice.
_RENEWALS_THAT_PROVE_LIFE = 4
_SECONDS_TO_APPEAR = 15


class _Claim(NamedTuple):
    marker: bytes
    """What tells this job's lock from any other's."""
    confirm: Callable[[], None]


_claim: _Claim | None = None


@contextlib.contextmanager
def held(folder: Path, on_loss: Callable[[JobError], None]) -> Iterator[bytes]:
    """For the leading rank. It gives the lock's marker, with which all ranks then call `join`."""
    # The launch side imports this module, and submission must stay quick.
    from filelock import SoftFileLease

    path = folder / LOCK
    lease = SoftFileLease(
        path,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_RENEWAL_SECONDS,
        on_compromise=lambda _: on_loss(lost(path.parent)),
    )
    _acquire(lease, path)
    try:
        marker = path.read_bytes()
        if str(lease.token).encode() not in marker:
            raise lost(path.parent)
        yield marker
    finally:
        lease.release()


@contextlib.contextmanager
def join(folder: Path, marker: bytes) -> Iterator[None]:
    """Makes this process a rank of the job that holds the lock."""
    _require_shared(folder, marker)
    with claimed(marker, functools.partial(_confirm_file, folder / LOCK, marker)):
        yield


@contextlib.contextmanager
def claimed(marker: bytes, confirm: Callable[[], None]) -> Iterator[None]:
    """`join` for any kind of lock. `confirm` raises once that is lost."""
    global _claim
    _claim = _Claim(marker, confirm)
    yield
    # After an error the claim stays, since this rank's other threads may go on writing until it exits.
    _claim = None


def confirm() -> None:
    """Raises if this process is a rank of a job that no longer holds its lock."""
    if claim := _claim:
        claim.confirm()


def marker() -> bytes:
    assert _claim
    return _claim.marker


def _confirm_file(path: Path, marker: bytes) -> None:
    start = time.monotonic()
    with contextlib.suppress(OSError):
        # A slow answer proves nothing, since this process may have been paused after it was read.
        if path.read_bytes() == marker and time.monotonic() - start < _RENEWAL_SECONDS:
            return
    # A job that contends for the lock may move it aside for a moment.
    time.sleep(_RENEWAL_SECONDS)
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == marker:
            return
    raise lost(path.parent)


def is_held(folder: Path) -> bool:
    """Whether some job has renewed the lock lately."""
    try:
        return time.time() - (folder / LOCK).stat().st_mtime < _LEASE_SECONDS
    except OSError:
        return False


def job_tag() -> str | None:
    """Eight hex digits that all ranks of this job have, and no other job. None outside a job."""
    return hashlib.sha256(_claim.marker).hexdigest()[:8] if _claim else None


def lost(folder: object) -> JobError:
    return JobError(
        f"This job lost its lock on {folder}. Another job took the folder over, or it was removed."
    )


def _require_shared(folder: Path, marker: bytes) -> None:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while time.monotonic() < deadline:
        # Listing a folder makes NFS forget that a name in it was missing.
        for each in (folder.parent, folder):
            with contextlib.suppress(OSError):
                os.listdir(each)
        with contextlib.suppress(OSError):
            if (folder / LOCK).read_bytes() == marker:
                return
        time.sleep(_RENEWAL_SECONDS)
    raise JobError(f"The nodes do not share {folder}. Put --out on a shared file system.")


def _acquire(lease: Any, path: Path) -> None:
    renewals: set[int] = set()
    start, announced = time.monotonic(), False
    while len(renewals) <= _RENEWALS_THAT_PROVE_LIFE:
        with contextlib.suppress(TimeoutError):
            lease.acquire(timeout=_RENEWAL_SECONDS)
            return
        with contextlib.suppress(FileNotFoundError):
            renewals.add(path.stat().st_mtime_ns)
        if time.monotonic() - start > 5 and not announced:
            announced = True
            print(f"Waiting up to {_LEASE_SECONDS} s for an earlier job's lock to lapse.", flush=True)
    raise JobError(f"Another job is running in {path.parent}. Stop it first, or choose another --out.")
