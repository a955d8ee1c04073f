"""A process of its own for the user's code, so that what hangs or crashes there takes no rank with it."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from stagerun.common.signals import STOP_SIGNALS, signal_at_death_of

_POLL_SECONDS = 0.5


class UserProcess:
    """It runs a module that calls `serve`, with this process's sys.path."""

    def __init__(self, module: str) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-u", "-m", module, str(theirs.fileno()), str(os.getpid())]
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
        )
        theirs.close()
        self.connection.send(sys.path)

    def ask(self, message: Any, seconds: float) -> Any:
        """Raises TimeoutError or ChildProcessError, and is closed then."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(EOFError, ConnectionError):
            self.connection.send(message)
            # A child of the process may keep the connection open after it has died.
            while self._process.poll() is None or self.connection.poll():
                if self.connection.poll(_POLL_SECONDS):
                    return self.connection.recv()
                if time.monotonic() > deadline:
                    self.close()
                    raise TimeoutError
        self.close()
        raise ChildProcessError(f"ended its process, with status {self._process.returncode}.")

    def close(self) -> None:
        """With whatever the user's code has started."""
        self.connection.close()
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def serve(work: Callable[[Connection], None]) -> None:
    descriptor, parent = map(int, sys.argv[1:])
    _end_group_with_this_process(descriptor)
    if not signal_at_death_of(parent, signal.SIGKILL):
        sys.exit(1)
    for number in STOP_SIGNALS:
        # What the user's code starts must still be possible to end.
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    pass_over_stop_signals()
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError):
        connection = Connection(descriptor)
        sys.path[:] = connection.recv()
        work(connection)


def pass_over_stop_signals() -> None:
    """A scheduler's signal is for the ranks, which still need this process to finish their step."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _end_group_with_this_process(descriptor: int) -> None:
    """Else the workers of a function's pool would outlive a rank that is killed."""
    worker = os.getpid()
    if not os.fork():
        os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, *STOP_SIGNALS})
        if signal_at_death_of(worker, signal.SIGHUP):
            signal.sigwait({signal.SIGHUP})
        os.killpg(worker, signal.SIGKILL)
