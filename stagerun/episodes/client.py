"""A rank's side of the processes that run the tools."""

import contextlib
import functools
import multiprocessing
import os
import resource
import signal
import time
from multiprocessing.reduction import send_handle
from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.episodes import EpisodeSpec
from stagerun.user_code.process import UserProcess

# For importing the user's code, and describing it.
_STARTING_SECONDS = 3600
# How long after its own alarm a process is killed.
_GRACE_SECONDS = 2


class Crash(Exception):
    """An episode's process has died, or has been killed since it did not answer."""


class ToolServer:
    def __init__(self, spec: EpisodeSpec) -> None:
        self.spec, self._process = spec, UserProcess("stagerun.episodes.worker")
        # Each episode in flight takes a file descriptor.
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            if error := self._process.ask(spec, _STARTING_SECONDS):
                raise error
            with contextlib.closing(ToolProcess(self)) as process:
                process.ask("describe", seconds=_STARTING_SECONDS)
                process.connection.poll(_STARTING_SECONDS)
                self.schemas, self.methods = process.answer()
        except (Crash, TimeoutError, ChildProcessError):
            raise JobError("The code of rl.tools or rl.environment hung or crashed as it started.") from None

    def fork(self) -> Any:
        """A connection to a new process."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            send_handle(self._process.connection, theirs.fileno(), 0)
        return ours


@functools.cache
def tool_server(spec: EpisodeSpec) -> ToolServer:
    """It lasts as long as this process."""
    return ToolServer(spec)


class ToolProcess:
    """One episode's. `ask` for a method of `UserTools`, and take the `answer` when it has come."""

    def __init__(self, server: ToolServer) -> None:
        self.connection, self._seconds = server.fork(), server.spec.seconds
        self._pid: int | None = None
        self._deadline: float | None = None

    def ask(self, method: str, *args: Any, calls: int = 1, seconds: float | None = None) -> None:
        if self._pid is None:
            self._pid = self.connection.recv()
        self._deadline = time.monotonic() + calls * (seconds or self._seconds) + _GRACE_SECONDS
        with contextlib.suppress(ConnectionError):
            self.connection.send((method, *args))

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def answer(self) -> Any:
        """Raises Crash, or the JobError of the user's code."""
        if not self.connection.poll():
            raise Crash(f"took over {self._seconds:g} s")
        self._deadline = None
        try:
            found = self.connection.recv()
        except (EOFError, ConnectionError):
            raise Crash("ended its process") from None
        if isinstance(found, JobError):
            raise found
        return found

    def close(self) -> None:
        """An idle process ends by itself."""
        if self._pid and self._deadline is not None and not self.connection.poll():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._deadline = None
        self.connection.close()
