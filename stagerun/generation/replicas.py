"""Deals rows out to the replicas' engines, and brings their results together on every rank."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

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


def run_on_replicas(
    engine: Engine,
    rows: range,
    request_of: Callable[[int], Request | T],
    result_of: Callable[[list[Completion]], T],
    before_lap: Callable[[], None],
) -> Iterator[Progress[T]]:
    """A collective, on a running engine. `request_of` may give a row's result in place of a request."""
    mesh, together = engine.mesh, _SCORED_NEIGHBOURS if engine.scores else 1
    laps = _LAPS_BETWEEN_EXCHANGES if engine.limits.blocks and not engine.scores else 1
    own = (row for row in rows if row // together % mesh.replicas == mesh.replica)
    next_row, done, ahead, last_exchange = next(own, rows.stop), rows.start, set[int](), None
    while done < rows.stop:
        horizon = min(rows.stop, done + _LEAD * engine.limits.slots * mesh.replicas)
        results, tokens_before = dict[Any, T](), engine.stats.output_tokens
        for step in range(laps * engine.depth):
            if not step % engine.depth:
                before_lap()
            while next_row < horizon and engine.wants_requests:
                if isinstance(found := request_of(next_row), Request):
                    engine.add_request(next_row, found)
                else:
                    results[next_row] = found
                next_row = next(own, rows.stop)
            results |= {row: result_of(completions) for row, completions in engine.step().items()}
        # An exchange is read at the next one, so that no rank waits for another to get there.
        exchange = last_exchange
        last_exchange = mesh.gather_later((results, engine.stats.output_tokens - tokens_before))
        if exchange:
            shares = exchange.result()
            new = {row: result for share, _ in shares for row, result in share.items()}
            ahead |= new.keys()
            while done in ahead:
                ahead.remove(done)
                done += 1
            yield Progress(new, done, sum(tokens for _, tokens in shares))
    if last_exchange:
        last_exchange.result()
