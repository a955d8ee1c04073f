"""Runs rows through the engine, and brings the replicas' results together."""

import functools
from collections.abc import Callable, Iterator

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.generation.engine import Engine
from stagerun.generation.replies import Requests, RowQueue, requests_of
from stagerun.generation.sampling import Draws
from stagerun.generation.scheduler import Request
from stagerun.infer.batch_inference import Advance
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.setup import Setup
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.results import Result

# The ranks exchange their results this often.
_LAPS_BETWEEN_MEETINGS = 8
# How far rows may run ahead of one that is slow to end, in multiples of the rows in flight.
_LEAD = 64
# A replica takes so many rows at a time, since neighbours are the likeliest to share a prefix.
_SCORED_NEIGHBOURS = 16


def generation(
    setup: Setup, rank_model: RankModel, feed: Feed, rows: range, watchdog: Watchdog, placement: Placement
) -> Iterator[Advance]:
    assert isinstance(rank_model, TransformersRankModel) and isinstance(feed.rows, Corpus)
    assert isinstance(setup.backend, TransformersBackend)
    engine = Engine(setup, rank_model, setup.backend.longest_row(feed), placement)
    samples = setup.job.infer.samples if engine.sampler else 0
    yield from _advances(engine, functools.partial(requests_of, feed.rows, samples), rows, setup, watchdog)


def replies_to(
    prompts: list[list[int]],
    setup: Setup,
    model: TransformersRankModel,
    watchdog: Watchdog,
    placement: Placement,
) -> Iterator[Advance]:
    """For a job that trains: one reply to each prompt. The cache is gone afterwards."""
    positions = _positions(prompts, setup)
    with model.generating(positions):
        engine, rows = Engine(setup, model, positions, placement), range(len(prompts))
        yield from _advances(engine, lambda row: [Request(row, list(prompts[row]))], rows, setup, watchdog)


def draw_samples(
    prompts: list[list[int]],
    draws: Draws,
    setup: Setup,
    model: TransformersRankModel,
    watchdog: Watchdog,
    placement: Placement,
    stop_if_signalled: Callable[[], None],
) -> tuple[list[Result], float]:
    """For reinforcement learning: each prompt's result, and the mean entropy of the tokens."""

    def requests(row: int) -> list[Request]:
        return [Request(row, list(prompts[row]), sample) for sample in range(draws.samples)]

    positions, rows, results, tokens = _positions(prompts, setup), range(len(prompts)), dict[int, Result](), 0
    with model.generating(positions):
        engine = Engine(setup, model, positions, placement, draws)
        for advance in _advances(engine, requests, rows, setup, watchdog):
            stop_if_signalled()
            results |= advance.results
            tokens += advance.tokens
    assert engine.sampler
    return [results[row] for row in rows], sum(setup.mesh.gather(float(engine.sampler.entropy))) / tokens


def _positions(prompts: list[list[int]], setup: Setup) -> int:
    assert isinstance(setup.backend, TransformersBackend)
    positions = max(map(len, prompts)) + setup.job.infer.max_new_tokens
    return min(positions, setup.backend.source.max_positions or positions)


def _advances(
    engine: Engine, requests: Requests, rows: range, setup: Setup, watchdog: Watchdog
) -> Iterator[Advance]:
    mesh, together = setup.mesh, 1 if engine.sampler else _SCORED_NEIGHBOURS
    queue = RowQueue(requests, (row for row in rows if row // together % mesh.replicas == mesh.replica))
    laps = _LAPS_BETWEEN_MEETINGS if engine.limits.blocks and engine.sampler else 1
    done, ahead, last_meeting = rows.start, set[int](), None
    while done < rows.stop:
        queue.horizon = done + _LEAD * engine.limits.slots * mesh.replicas
        tokens = 0
        for _ in range(laps):
            watchdog.allow_step("A turn of generation")
            tokens += engine.lap(queue)
        # A meeting's news is read at the next one, so that no rank waits for another to get there.
        meeting, last_meeting = last_meeting, mesh.gather_later((queue.take_results(), tokens))
        if meeting:
            news = meeting.result()
            found = {row: result for results, _ in news for row, result in results.items()}
            ahead |= found.keys()
            while done in ahead:
                ahead.remove(done)
                done += 1
            yield Advance(found, done, sum(count for _, count in news))
    if last_meeting:
        last_meeting.result()
    engine.close()
