"""A thread that ends this rank when the job hangs, fails elsewhere, or is stopped with nothing to save."""

import contextlib
import faulthandler
import threading
import time

from stagerun.common.errors import JobError
from stagerun.common.signals import StopSignals
from stagerun.parallel.mesh import World
from stagerun.runtime.shutdown import Shutdown
from stagerun.spec.job import Time

_POLL_SECONDS = 0.25
_BACKSTOP_SECONDS = 60
_NOTHING_TO_SAVE = "Stopped, with nothing new to save. Run the same command to carry on."


class Watchdog:
    def __init__(self, world: World, shutdown: Shutdown, signals: StopSignals, limits: Time) -> None:
        self._store = world.own_connection()
        self._shutdown = shutdown
        self._signals = signals
        self._limits = limits
        self._saves_on_stop = False
        self.parting_words = _NOTHING_TO_SAVE
        self._retired = threading.Event()
        self.allow_long("start-up")
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    @property
    def signal(self) -> str | None:
        return self._signals.received

    @property
    def out_of_time(self) -> bool:
        budget = self._limits.budget_minutes
        return budget is not None and time.monotonic() - self._signals.started >= 60 * budget

    def allow_step(self, what: str) -> None:
        self._allow(what, "time.step_minutes", self._limits.step_minutes)

    def allow_long(self, what: str) -> None:
        self._allow(what, "time.startup_minutes", self._limits.startup_minutes)

    def leave_stops_to_the_loop(self) -> None:
        """Until some rank calls this, a signal ends the job at once. The store decides which came first."""
        if self._store.compare_set("on signal", "", "save") == b"exit":
            self._shutdown.stop(self.parting_words)
        self._saves_on_stop = True

    def retire(self) -> None:
        self._retired.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _allow(self, what: str, key: str, minutes: float) -> None:
        complaint = (
            f"{what} took over {minutes:g} minutes. Stacks are above. If it was only slow, raise {key}."
        )
        self._deadline = (time.monotonic() + 60 * minutes, complaint)
        # A hang that holds the GIL would block our own thread too.
        faulthandler.dump_traceback_later(60 * minutes + _BACKSTOP_SECONDS, exit=True, file=2)

    def _watch(self) -> None:
        connected = True
        while not self._retired.wait(_POLL_SECONDS):
            deadline, complaint = self._deadline
            if time.monotonic() > deadline:
                with contextlib.suppress(RuntimeError):
                    self._store.set("hung", complaint)
                self._shutdown.hang(JobError(complaint))
            try:
                if connected:
                    self._follow_the_others()
            except RuntimeError:
                connected = False

    def _follow_the_others(self) -> None:
        store = self._store
        if store.check(["hung"]):
            self._shutdown.hang(JobError(store.get("hung").decode()))
        if store.check(["failed"]):
            self._shutdown.fail(JobError("another rank failed."))
        if not self._saves_on_stop:
            if self.signal:
                store.compare_set("on signal", "", "exit")
            if store.check(["on signal"]) and store.get("on signal") == b"exit":
                self._shutdown.stop(self.parting_words)
