"""A submitted job, array or sweep: its state, logs and results."""

import contextlib
import functools
import itertools
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from torchx import specs
from torchx.runner import Runner, get_runner
from torchx.specs import AppState

from stagerun.api import progress
from stagerun.api.failure import JobFailed, logged_in, raised_in
from stagerun.api.ticket import Element, Ticket
from stagerun.common.errors import JobError
from stagerun.schedulers import auto
from stagerun.schedulers.files import refresh
from stagerun.storage.places import Place, local_path, place
from stagerun.store.best import exported_metrics
from stagerun.store.folder import RunFolder, last_lines, read_lines
from stagerun.store.results.summary import read_summary
from stagerun.user_code.payload import Payload

NOTHING_TO_DO = "finished://torchx/"
_POLL_SECONDS = 0.3
# A cluster's controller serves everyone, so a long wait asks it ever more seldom.
_LONGEST_CLUSTER_POLL_SECONDS = 15


@functools.cache
def runner() -> Runner:
    """One for the process, since TorchX's local_cwd keeps its jobs in it."""
    return get_runner()


def attach(id: str) -> "Handle":
    """The handle of an id that `Handle.id` gave, or that `torchx run` printed."""
    if not re.fullmatch(r"\w+://\w*/.+", id := id.strip()):
        raise JobError(f"{id!r} is no job's id. One looks like sbatch://torchx/1234.")
    if ticket := Ticket.load(id):
        return Handle(id, ticket)
    known = id.partition(":")[0] in runner().scheduler_backends()
    if not (app := known and runner().describe(id)):
        raise JobError(f"There is no job {id}. `torchx list` shows a scheduler's jobs.")
    return Handle(id, Ticket.of(app))


class Handle:
    def __init__(self, id: str, _ticket: Ticket) -> None:
        self.id = id
        self._ticket = _ticket

    @property
    def out(self) -> Place | None:
        """The run folder. For a sweep, the folder that holds them."""
        if not (first := self._ticket.parts[0].out):
            return None
        return place(first).parent if self._ticket.is_array else place(first)

    def status(self) -> str:
        """TorchX's name for the state: PENDING, RUNNING, SUCCEEDED, FAILED, CANCELLED or UNKNOWN."""
        return self._status().state.name

    def logs(self, follow: bool = False) -> Iterator[str]:
        """Every node's lines. With `follow`, as they come, until the job ends."""
        sources = self._sources()
        with self._interruptible():
            readers = [self._lines(role, node, follow, len(sources) > 1) for role, node in sources]
            # Threads are not free, so a large array's elements are followed in turn.
            yield from _merged(readers) if follow and 1 < len(readers) <= 64 else itertools.chain(*readers)

    def wait(self, timeout: float | None = None) -> Self:
        """Raises JobFailed unless the job succeeds. In a notebook it shows progress meanwhile."""
        status = self._wait(timeout)
        if status.state != AppState.SUCCEEDED:
            raise self._failure(status)
        return self

    def cancel(self) -> None:
        """Returns once the job has saved and stopped."""
        if not self.id.startswith(NOTHING_TO_DO):
            runner().cancel(self.id)

    def metrics(self, frame: bool = False) -> Any:
        """The lines of metrics.jsonl so far, as dicts or a data frame. A sweep's begin with their keys."""
        self._refresh_folders()
        folders = [(part.point, RunFolder(part.out)) for part in self._ticket.parts if part.out]
        return _table([point | line for point, it in folders for line in read_lines(it.metrics)], frame)

    def results(self, frame: bool = False, return_exceptions: bool = False) -> Any:
        """Waits, and gives inference's rows, the exported step's metrics, or the functions' return values.

        With `return_exceptions`, a JobFailed stands in the place of each element that did not succeed.
        """
        status = self._wait(None)
        found: list[Any] = []
        if status.state != AppState.SUCCEEDED and not return_exceptions:
            raise self._failure(status)
        for part, state in zip(self._ticket.parts, self._states(status), strict=True):
            succeeded = state == AppState.SUCCEEDED
            found += self._results_of(part) if succeeded else [self._failure_of(part, state, status)]
        if frame and self._ticket.kind != "call":
            found = [{"error": str(it)} if isinstance(it, JobFailed) else _spread(it) for it in found]
        return _table(found, frame)

    def summary(self, frame: bool = False) -> Any:
        """Waits, and gives summary.json of a job that has infer.rewards. For a sweep, one for each point."""
        self.wait()
        found = []
        for part in self._ticket.parts:
            if not (part.out and (summary := read_summary(RunFolder(part.out).summary))):
                raise JobError(f"{self.id} has no summary. Only inference with infer.rewards writes one.")
            found.append(part.point | summary.model_dump(exclude={"version", "digest"}))
        return _table(found, frame) if frame or self._ticket.is_array else found[0]

    def __repr__(self) -> str:
        return f"<Handle {self.id}>"

    def _repr_html_(self) -> str:
        status = self._status()
        states = [state.name for state in self._states(status)]
        return progress.html(self.id, status.state.name, self._ticket, states, self._last_line(status))

    @property
    def _is_local(self) -> bool:
        scheduler = self.id.partition(":")[0]
        return (auto.chosen() if scheduler == "auto" else scheduler).startswith("local")

    def _status(self) -> specs.AppStatus:
        if self.id.startswith(NOTHING_TO_DO):
            return specs.AppStatus(AppState.SUCCEEDED)
        if not (status := runner().status(self.id)):
            raise JobError(f"The scheduler no longer knows {self.id}. Its run folder is not affected.")
        if status.is_terminal():
            self._refresh_folders()
        return status

    def _refresh_folders(self) -> None:
        """Clears NFS's cache of them, which would hide files that the job wrote after we last looked."""
        for folder in filter(None, [self._ticket.parcel, *(part.out for part in self._ticket.parts)]):
            if path := local_path(folder):
                refresh(path)

    def _states(self, status: specs.AppStatus) -> list[AppState]:
        if not self._ticket.is_array:
            return [status.state]
        states = {int(role.role): role.replicas[0].state for role in status.roles}
        return [
            AppState.SUCCEEDED if part.element is None else states.get(part.element, status.state)
            for part in self._ticket.parts
        ]

    def _wait(self, timeout: float | None) -> specs.AppStatus:
        start, limit = time.monotonic(), float("inf") if timeout is None else timeout
        longest = _POLL_SECONDS if self._is_local else _LONGEST_CLUSTER_POLL_SECONDS
        with self._interruptible(), progress.live(self._repr_html_) as redraw:
            while not (status := self._status()).is_terminal():
                if (waited := time.monotonic() - start) > limit:
                    raise TimeoutError(f"{self.id} is still {status.state.name}, and goes on.")
                redraw()
                time.sleep(min(_POLL_SECONDS + waited / 10, longest, limit - waited))
        return status

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self._is_local:
                print("Stopping the job, which saves first.", file=sys.stderr, flush=True)
                self.cancel()
                print("Stopped. Submit it again to carry on.", file=sys.stderr)
            else:
                advice = f"attach({self.id!r}) finds it, and cancel() stops it."
                print(f"The job goes on. {advice}", file=sys.stderr)
            raise

    def _sources(self) -> list[tuple[str, int]]:
        app = None if self.id.startswith(NOTHING_TO_DO) else runner().describe(self.id)
        if not app:
            return []
        nodes = max(role.num_replicas for role in app.roles)
        elements = [str(part.element) for part in self._ticket.parts if part.element is not None]
        roles = elements if self._ticket.is_array else [role.name for role in app.roles]
        return list(itertools.product(roles, range(nodes)))

    def _lines(self, role: str, node: int, follow: bool = False, named: bool = False) -> Iterator[str]:
        for line in runner().log_lines(self.id, role, node, should_tail=follow):
            prefix = f"{role}/{node} " if named else ""
            yield prefix + line.rstrip("\n")

    def _last_line(self, status: specs.AppStatus) -> str:
        if self._ticket.is_array or status.state in (AppState.PENDING, AppState.SUBMITTED, AppState.UNKNOWN):
            return status.msg
        return "".join(line for source in self._sources()[:1] for line in deque(self._lines(*source), 1))

    def _results_of(self, part: Element) -> list[Any]:
        ticket = self._ticket
        if ticket.parcel:
            payload = Payload(place(ticket.parcel))
            # A map gives only the value of rank 0.
            ranks = range(1) if ticket.is_array else itertools.count()
            names = list(itertools.takewhile(payload.has, (f"value-{part.element}-{it}" for it in ranks)))
            if not names:
                raise JobError(f"{payload.folder} lacks the return value. The function may have called exit.")
            return list(map(payload.get, names))
        if not part.out:
            raise JobError(f"{self.id} is no pipeline job or function, so it has logs but no results.")
        folder = RunFolder(part.out)
        if ticket.kind == "infer":
            return [part.point | line for line in read_lines(folder.results)]
        exported = exported_metrics(folder, folder.read_record())
        return [part.point | line for line in ([exported] if exported else last_lines(folder.metrics, 1))]

    def _failure(self, status: specs.AppStatus) -> JobFailed:
        parts = zip(self._ticket.parts, self._states(status), strict=True)
        failed = [(part, state) for part, state in parts if state != AppState.SUCCEEDED]
        first = self._failure_of(*(failed or [(self._ticket.parts[0], status.state)])[0], status)
        if self._ticket.is_array:
            first.add_note(
                f"{len(failed)} of {len(self._ticket.parts)} did not succeed. "
                "results(return_exceptions=True) gives the others."
            )
        return first

    def _failure_of(self, part: Element, state: AppState, status: specs.AppStatus) -> JobFailed:
        ticket = self._ticket
        who = (str(part.point) if part.point else f"Element {part.element}") if ticket.is_array else self.id
        if state == AppState.CANCELLED:
            return JobFailed(f"{who} was stopped before it finished. Submit it again to carry on.")
        if ticket.parcel and (failure := raised_in(Payload(place(ticket.parcel)), part.element, who)):
            return failure
        sources = [it for it in self._sources() if not ticket.is_array or it[0] == str(part.element)]
        return logged_in([self._lines(*source) for source in sources], who, status.msg)


def _spread(row: dict[str, Any]) -> dict[str, Any]:
    """Gives each column of the input a column of its own, for a data frame."""
    if not isinstance(given := row.get("input"), dict):
        return row
    rest = {name: value for name, value in row.items() if name != "input"}
    return {f"input.{name}" if name in rest else name: value for name, value in given.items()} | rest


def _table(rows: list[Any], frame: bool) -> Any:
    if not frame:
        return rows
    import pandas

    return pandas.DataFrame(rows)


def _merged(readers: list[Iterator[str]]) -> Iterator[str]:
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def pump(reader: Iterator[str]) -> None:
        try:
            for line in reader:
                lines.put(line)
        finally:
            lines.put(None)

    for reader in readers:
        threading.Thread(target=pump, args=(reader,), daemon=True).start()
    for _ in readers:
        yield from iter(lines.get, None)
