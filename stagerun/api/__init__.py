"""Launch jobs, functions and sweeps from Python or a notebook. docs/notebooks.md describes it."""

from stagerun.api.failure import JobFailed
from stagerun.api.handle import Handle, attach
from stagerun.api.launcher import Launcher
from stagerun.common.errors import JobError

__all__ = ["Handle", "JobError", "JobFailed", "Launcher", "attach"]
