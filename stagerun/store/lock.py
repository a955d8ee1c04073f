"""One job at a time in a run folder.

The lock is a lease that its holder keeps renewing. Unlike `flock`, that works across nodes on any shared file
system, and ends by itself when the holder's node vanishes.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import SoftFileLease, Timeout

from stagerun.errors import JobError
from stagerun.store.folder import LOCK

# Every job that contends for a folder must use the same duration, so this is part of the stored format.
_LEASE_SECONDS = 20
_RENEWAL_SECONDS = 0.5
# A holder that is dying may still renew once or twice.
_RENEWALS_THAT_PROVE_LIFE = 4
_SECONDS_TO_APPEAR = 15


@contextlib.contextmanager
def held(folder: str, on_loss: Callable[[JobError], None]) -> Iterator[None]:
    path = Path(folder) / LOCK
    lost = JobError(
        f"This job lost its lock on {folder}. Another job took the folder over, or it was removed."
    )
    lease = SoftFileLease(
        path,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_RENEWAL_SECONDS,
        on_compromise=lambda _: on_loss(lost),
    )
    _acquire(lease, path)
    try:
        yield
    finally:
        lease.release()


def holder(folder: str) -> bytes:
    return (Path(folder) / LOCK).read_bytes()


def require_shared(folder: str, expected: bytes) -> None:
    """`expected` is what the rank that holds the lock reads in it."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while time.monotonic() < deadline:
        # Listing a folder makes NFS forget that a name in it was missing.
        for each in (Path(folder).parent, folder):
            with contextlib.suppress(OSError):
                os.listdir(each)
        with contextlib.suppress(OSError):
            if holder(folder) == expected:
                return
        time.sleep(_RENEWAL_SECONDS)
    raise JobError(f"The nodes do not share {folder}. Put --out on a shared file system.")


def _acquire(lease: SoftFileLease, path: Path) -> None:
    renewals: set[int] = set()
    start, announced = time.monotonic(), False
    while len(renewals) <= _RENEWALS_THAT_PROVE_LIFE:
        with contextlib.suppress(Timeout):
            lease.acquire(timeout=_RENEWAL_SECONDS)
            return
        with contextlib.suppress(FileNotFoundError):
            renewals.add(path.stat().st_mtime_ns)
        if time.monotonic() - start > 5 and not announced:
            announced = True
            print(f"Waiting up to {_LEASE_SECONDS} s for an earlier job's lock to lapse.", flush=True)
    raise JobError(f"Another job is running in {path.parent}. Stop it first, or choose another --out.")
