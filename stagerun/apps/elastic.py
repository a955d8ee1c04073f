"""torchrun's agent for a range of nodes: it carries on when one is lost, and saves before one joins.

torchrun can restart its workers, but cannot tell a lost node from an error that would only come again.
So each node has a heartbeat: a number in the rendezvous store, which counts up while its workers run.
"""

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.launcher import api as launching

from stagerun.common.signals import STOP_MARKER

# A node whose workers have ended stores one of these in place of its count.
_ENDED, _LEAVING, _RESTARTING = -1, -2, -3
_BEAT_SECONDS = 0.5
# The workers' own watchdog ends a save that hangs.
_SECONDS_TO_SAVE = 24 * 3600


class NodeLeft(SignalException):
    """After any other exception, torchrun would close the rendezvous for the nodes that remain."""


def use_elastic_agent(is_signalled: Callable[[], bool]) -> None:
    # When nodes join or leave, the new ranks must not find what the old ones left in the store.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    vars(launching)["LocalElasticAgent"] = functools.partial(_Agent, is_signalled)


class _Heartbeats:
    """Those of the nodes of one round of the rendezvous."""

    def __init__(self, store: Any, own: int, size: int, silence: float) -> None:
        self._store, self._own, self.size, self.silence = store, own, size, silence
        self._looked = 0.0
        self._others = {node: (0, time.monotonic()) for node in range(size) if node != own}
        """Each other node's number, and when that last changed."""
        self._count = 0

    def beat(self) -> None:
        if time.monotonic() > self._looked + _BEAT_SECONDS:
            self._count += 1
            self.mark(self._count)
            self.look()

    def mark(self, number: int) -> None:
        self._store.set(f"stagerun/node/{self._own}", str(number))

    def look(self) -> None:
        for node, (before, _) in self._others.items():
            # Unlike `get`, this does not wait for a key that is missing.
            if (number := self._store.add(f"stagerun/node/{node}", 0)) != before:
                self._others[node] = number, time.monotonic()
        self._looked = time.monotonic()

    def marked(self, mark: int) -> int:
        return sum(number == mark for number, _ in self._others.values())

    @property
    def counting(self) -> int:
        return sum(number >= 0 for number, _ in self._others.values())

    @property
    def silent(self) -> int:
        return sum(
            number >= 0 and self._looked > since + self.silence for number, since in self._others.values()
        )

    def wait_for_the_rest(self) -> None:
        """Waits until each other node has ended or is silent. The deadline is for one whose workers hang."""
        deadline = time.monotonic() + 3 * self.silence
        self.look()
        while self.counting > self.silent and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 5)
            self.look()


class _Agent(LocalElasticAgent):
    _heartbeats: _Heartbeats

    def __init__(self, is_signalled: Callable[[], bool], **options: Any) -> None:
        super().__init__(**options)
        self._is_signalled = is_signalled

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        group, settings = worker_group, self._settings
        assert group.group_rank is not None and group.group_world_size
        # The rendezvous counts a node as dead after the same time.
        silence = settings.keep_alive_interval.total_seconds() * settings.keep_alive_max_attempt
        self._heartbeats = _Heartbeats(group.store, group.group_rank, group.group_world_size, silence)
        Path(os.environ[STOP_MARKER]).unlink(missing_ok=True)
        return super()._start_workers(group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result, beats = super()._monitor_workers(worker_group), self._heartbeats
        if result.state == WorkerState.HEALTHY:
            beats.beat()
            if not beats.silent:
                return result
            # The workers wait for a node that will not answer, so they cannot save.
            for worker in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            while (result := super()._monitor_workers(worker_group)).state == WorkerState.HEALTHY:
                time.sleep(_BEAT_SECONDS)
        # The store goes with the node that hosts it, and then the job is over.
        with contextlib.suppress(DistError):
            if self._is_signalled() and result.is_failed() and not self._hosts_the_rendezvous:
                beats.mark(_LEAVING)
                raise NodeLeft("This node has left the job.", signal.SIGTERM)
            beats.mark(_ENDED)
            if result.is_failed() and not self._is_signalled() and self._can_carry_on():
                self._remaining_restarts += 1
        return result

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        self._heartbeats.mark(_RESTARTING)
        if worker_group.state == WorkerState.HEALTHY:
            _say("A node is waiting to join. The ranks save, and start again with it.")
            self._shutdown(signal.SIGTERM, _SECONDS_TO_SAVE)
        super()._restart_workers(worker_group)

    def _can_carry_on(self) -> bool:
        beats, least = self._heartbeats, self._settings.min_nodes
        beats.wait_for_the_rest()
        if not (gone := beats.silent + beats.marked(_LEAVING)):
            return bool(beats.marked(_RESTARTING))
        if beats.size - gone < least:
            _say(f"Lost {gone} of {beats.size} nodes, and the job needs {least}.")
            return False
        _say(f"Lost {gone} of {beats.size} nodes. The others carry on from the last checkpoint.")
        return True

    @property
    def _settings(self) -> Any:
        handler: Any = self._worker_group.spec.rdzv_handler
        return handler.settings

    @property
    def _hosts_the_rendezvous(self) -> bool:
        return any(it.status == psutil.CONN_LISTEN for it in psutil.Process().net_connections("tcp"))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
