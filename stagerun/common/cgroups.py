"""The limits that Slurm, Docker or Kubernetes put on a job through its cgroup, or one above that."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_OWN, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    limits = [math.inf]
    for folder, is_v2 in _folders("memory"):
        # A group without a limit has no such file, or has the word max in it.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).read_text()))
    return min(limits)


def usable_cores() -> int:
    """A container sees all of its host's cores. With more threads than its quota, it is throttled."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder, is_v2 in _folders("cpu"):
        files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0:
                counts.append(max(1, quota // period))
    return min(counts)


def _folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """Of this process's group and those above it, each with whether it is of version 2."""
    for line in _OWN.read_text().splitlines() if _OWN.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inside = Path(path.lstrip("/"))
            for group in (inside, *inside.parents):
                yield _ROOT / (controller if controllers else "") / group, not controllers
