"""The signals that ask a job to stop. Nothing here imports torch, so they are safe from the first moment."""

import ctypes
import os
import signal
import threading
import time
from multiprocessing.process import BaseProcess

import psutil

from stagerun.common.environment import PYTHON_PREFIX

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
RUN_ME_AGAIN = 75
"""The exit status of a job that has saved and stopped, and should be requeued."""
LAUNCHER_PID = "STAGERUN_LAUNCHER"
STOP_MARKER = "STAGERUN_STOP_MARKER"
"""Names a file that a worker creates to tell its launcher of an agreed stop."""
LOCAL_JOB = "STAGERUN_LOCAL_JOB"
"""Marks every process of a `local_durable` job, even one that has started a session of its own."""

# One key press can arrive twice: directly, and passed on by a parent.
_ECHO_SECONDS = 1
_SET_PARENT_DEATH_SIGNAL = 1


class StopSignals:
    """Create it before any other thread.

    The signals are blocked, and a thread waits for them. A Python handler would not run while the main thread
    is inside a collective. Children inherit the block, so a signal to a worker that is still starting waits.
    """

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.received: str | None = None
        self.arrived = threading.Event()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._listener = threading.Thread(target=self._listen, name="signals", daemon=True)
        self._listener.start()

    def allow_process_pools(self) -> None:
        """For the user's code. A pool's workers inherit the block, so a stop does not break the pool."""
        # A pool ends its workers with SIGTERM, and would wait for them for ever.
        BaseProcess.terminate = BaseProcess.kill  # type: ignore[method-assign]
        own, listener = os.getpid(), self._listener.ident

        def pass_on(number: int, _: object) -> None:
            if listener and os.getpid() == own:
                signal.pthread_kill(listener, number)

        # In Python 3.11, the first pool that spawns lifts the block on these two in its own thread.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, pass_on)

    def _listen(self) -> None:
        first_interrupt = None
        while True:
            number = signal.Signals(signal.sigwait(STOP_SIGNALS))
            self.received = self.received or number.name
            self.arrived.set()
            if number == signal.SIGINT:
                first_interrupt = first_interrupt or time.monotonic()
                if time.monotonic() - first_interrupt > _ECHO_SECONDS:
                    os._exit(128 + number)


def signal_at_death_of(parent: int, number: int) -> bool:
    """Has Linux send this process a signal when its parent dies. False if it has died already."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, number)
    return os.getppid() == parent


def die_with_launcher() -> None:
    """torchrun starts each worker in a session of its own, where nothing would end an orphan."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    # Our launcher passes its process id, because it may already have died and left us another parent.
    launcher = int(os.environ.get(LAUNCHER_PID, os.getppid()))
    parent = os.getppid() if PYTHON_PREFIX in os.environ else launcher

    def watch() -> None:
        while os.getppid() == parent and (parent == launcher or psutil.pid_exists(launcher)):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, name="launcher", daemon=True).start()
