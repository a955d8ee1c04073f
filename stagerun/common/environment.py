"""The environment variables that the launch side sets for the workers."""

import os
from pathlib import Path

ARRAY_INDEX = "STAGERUN_ARRAY_INDEX"
PYTHON_PREFIX = "STAGERUN_PYTHON_PREFIX"
LOG_WORKERS = "STAGERUN_LOG_WORKERS"
PAYLOAD = "STAGERUN_PARCEL"
WORKSPACE = "STAGERUN_WORKSPACE"
LAST_HOST = "STAGERUN_LAST_HOST"
NODE_RANKS = "STAGERUN_NODE_RANKS"
"""The ranks of each node, with commas between them, where they differ."""
NEEDS_GPU = "STAGERUN_NEEDS_GPU"
"""1 if the job asked its scheduler for GPUs."""

TUNABLES = "GLIBC_TUNABLES"
NO_MALLOC_CACHE = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.arena_max=1"
"""glibc's caches of small blocks pin the gaps between freed tensors, and each thread's arena keeps its own
freed memory. Both can be turned off only when a process starts."""

NAMES_REFUSED = 3
"""The exit status with which `apps/check_names.py` refuses a job."""


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stagerun"
