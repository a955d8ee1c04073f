"""Deals rows out to the replicas' engines, and brings their results together on every rank."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from stagerun.generation.engine import Engine
from stagerun.generation.request import Completion, Request

T = TypeVar("T")

# While sampling, the ranks exchange their results after so many laps of the ring.
_LAPS_BETWEEN_EXCHANGES = 8
# How far rows may run ahead of one that is slow to finish, in multiples of the rows in flight.
_LEAD = 64
# In scoring, a replica takes so many rows at a time, since neighbours are the likeliest to share a prefix.
_SCORED_NEIGHBOURS = 16


class Progress(NamedTuple, Generic[T]):
    results: dict[int, T]
    """Those that are new, by row."""
    rows_done: int
    """Every row before this one now has its result."""
    tokens: int
    """Those that were sampled or scored meanwhile."""


class Runs(Protocol):
    """What takes an engine's requests and steps: the engine itself, or a loop of turns around it."""

    @property
    def wants_requests(self) -> bool: ...

    @property
    def backlog(self) -> int: ...

    def add_request(self, request_id: Any, request: Request) -> None: ...

    def step(self) -> dict[Any, list[Completion]]: ...


class _Dealer:
    """Gives this replica its rows: a fixed share or, if it `balances`, the next ones whenever it has room."""

    def __init__(self, engine: Engine, runs: Runs, rows: range, balances: bool) -> None:
        self._runs = runs
        self._engine, self._rows, self._balances, mesh = engine, rows, balances, engine.mesh
        self._share = -(-len(rows) // mesh.replicas)
        self._together = max(1, min(_SCORED_NEIGHBOURS, self._share // 8)) if engine.scores else 1
        self._turns = mesh.shared_counter() if balances else itertools.count(mesh.replica, mesh.replicas)
        self._taken, self._reached = rows[:0], rows.start
        self.unfinished = 0

    def take(self, horizon: int) -> Iterator[int]:
        """Rows before `horizon`, for as long as the engine has room for them."""
        while self._runs.wants_requests:
            if not self._taken and self._reached < self._rows.stop and self._may_take_more():
                start = next(self._turns) * self._together
                self._taken = self._rows[start : start + self._together]
                self._reached = self._rows.start + start + self._together
            if not self._taken or self._taken[0] >= horizon:
                return
            self.unfinished += 1
            row, self._taken = self._taken[0], self._taken[1:]
            yield row

    def _may_take_more(self) -> bool:
        """Towards the end it keeps fewer rows waiting, since another replica may come free first."""
        allowed = (self._rows.stop - self._reached) // (4 * self._engine.mesh.replicas)
        return not self._balances or (self.unfinished < self._share and self._runs.backlog < allowed)


def run_on_replicas(
    engine: Engine,
    rows: range,
    request_of: Callable[[int], Request | T],
    result_of: Callable[[int, list[Completion]], T],
    before_lap: Callable[[], None],
    balances: bool = False,
    through: Runs | None = None,
) -> Iterator[Progress[T]]:
    """A collective, on a running engine. `request_of` may give a row's result in place of a request.

    If it `balances`, a faster replica takes more rows. Which rows share a batch then depends on timing.
    """
    runs = through or engine
    mesh, dealer = engine.mesh, _Dealer(engine, runs, rows, balances)
    laps = _LAPS_BETWEEN_EXCHANGES if engine.limits.blocks and not engine.scores else 1

    def run_laps(horizon: int) -> dict[Any, T]:
        results = dict[Any, T]()
        for step in range(laps * engine.depth):
            if not step % engine.depth:
                before_lap()
            for row in dealer.take(horizon):
                if isinstance(found := request_of(row), Request):
                    runs.add_request(row, found)
                else:
                    results[row] = found
            results |= {row: result_of(row, completions) for row, completions in runs.step().items()}
        dealer.unfinished -= len(results)
        return results

    done, ahead, exchange = rows.start, set[int](), None
    while done < rows.stop:
        horizon = min(rows.stop, done + _LEAD * engine.limits.slots * mesh.replicas)
        tokens_before, results = engine.stats.output_tokens, run_laps(horizon)
        while balances and exchange and mesh.from_first_stage(dealer.unfinished > 0 and not exchange.done()):
            results |= run_laps(horizon)
        # An exchange is read at the next one, so that no rank waits for another to get there.
        earlier, exchange = exchange, mesh.gather_later((results, engine.stats.output_tokens - tokens_before))
        if earlier:
            shares = earlier.result()
            new = {row: result for share, _ in shares for row, result in share.items()}
            ahead |= new.keys()
            while done in ahead:
                ahead.remove(done)
                done += 1
            yield Progress(new, done, sum(tokens for _, tokens in shares))
    if exchange:
        exchange.result()
