"""Ends a rank before the job is done. All ranks exit together, and only the first one's message is shown."""

import contextlib
import datetime
import errno
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from stagerun.common.errors import OUT_OF_MEMORY_ADVICE, JobError
from stagerun.common.masking import masked
from stagerun.common.signals import RUN_ME_AGAIN, STOP_MARKER
from stagerun.parallel.mesh import World

_PATIENCE = datetime.timedelta(seconds=10)


class Stopped(Exception):
    """Raised on every rank once they have agreed to stop, and saved."""


class Shutdown:
    def __init__(self, world: World) -> None:
        self._world = world
        self._store = world.own_connection()
        self._leaving = threading.RLock()
        self.before_stop: Callable[[], None] = lambda: None
        self.before_failure: Callable[[str], None] = lambda _: None
        """It gets the message of the rank that failed first."""

    def stop(self, message: str) -> NoReturn:
        def steps() -> None:
            if marker := os.environ.get(STOP_MARKER):
                Path(marker).touch()
            self._say_once(message)
            self.before_stop()
            self._meet("stopping")

        self._leave(RUN_ME_AGAIN, steps)

    def fail(self, error: BaseException) -> NoReturn:
        def steps() -> None:
            self._say_once(_describe(error, self._world.rank))
            self._store.set("failed", "")
            self.note_failure(error)

        self._leave(1, steps)

    def note_failure(self, error: BaseException) -> None:
        """Calls `before_failure` on a thread, since a disk that hangs must not keep this rank alive."""
        with contextlib.suppress(RuntimeError):
            cause = self._first_message(_describe(error, self._world.rank))
            noting = threading.Thread(target=self.before_failure, args=(cause,), daemon=True)
            noting.start()
            noting.join(2)

    def wait_if_leaving(self) -> None:
        """If another thread is ending this rank, that one still needs the folder's lock."""
        with self._leaving:
            pass

    def hang(self, error: JobError) -> NoReturn:
        with self._leaving:
            print(_stacks(self._world.rank), end="", file=sys.stderr, flush=True)
            with contextlib.suppress(RuntimeError):
                self._meet("dumping")
            self.fail(error)

    def _leave(self, status: int, steps: Callable[[], None]) -> NoReturn:
        """The first thread to come here decides the status. Any other waits for the exit."""
        self._leaving.acquire()
        try:
            steps()
        finally:
            # Errors from the store end here too: it lives in the first node's launcher, and if that is gone,
            # the cause is in that node's log. A normal exit would wait for peers that never answer.
            os._exit(status)

    def _first_message(self, message: str) -> str:
        words = masked(message).encode(errors="replace").decode()
        return self._store.compare_set("words", "", words).decode()

    def _say_once(self, message: str) -> None:
        """Kubernetes may delete any one pod's log, so there the first message goes into each node's log."""
        log = os.environ.get("GROUP_RANK") if "STAGERUN_SEPARATE_LOGS" in os.environ else "all"
        first = self._first_message(message)
        if self._store.add(f"speakers/{log}", 1) == 1:
            sys.stdout.flush()
            print(first, file=sys.stderr, flush=True)
            self._store.set(f"spoken/{log}", "")
        self._store.wait([f"spoken/{log}"], _PATIENCE)

    def _meet(self, name: str) -> None:
        """Waits a little for all ranks, since the first to exit breaks the connections of the others."""
        if self._store.add(f"{name}/count", 1) == self._world.size:
            self._store.set(name, "")
        self._store.wait([name], _PATIENCE)


def _stacks(rank: int) -> str:
    frames = sys._current_frames()
    return "".join(
        f"Rank {rank}, {thread.name}, is at:\n" + "".join(traceback.format_stack(frames[thread.ident]))
        for thread in threading.enumerate()
        if thread.ident in frames and thread.name.startswith(("MainThread", "checkpoint", "data"))
    )


def _describe(error: BaseException, rank: int) -> str:
    # torch's schedules wrap whatever a stage raises.
    while not isinstance(error, JobError) and error.__cause__ is not None:
        error = error.__cause__
    text = str(error)
    if isinstance(error, JobError):
        return f"Error: {text}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        detail = text.partition("\n")[0]
        return f"{detail}\nError: rank {rank} ran out of memory. {OUT_OF_MEMORY_ADVICE}".lstrip()
    if any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT)):
        return (
            f"Error: the disk is full ({text}). Checkpoints are intact. Free some space, and run this again."
        )
    if isinstance(error, RuntimeError) and any(sign in text for sign in ("by peer", "Broken pipe")):
        return f"Error: rank {rank} lost its connection to another rank, which was killed or lost its node."
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
