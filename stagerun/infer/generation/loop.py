"""Generation. The first stage plans a decode batch, every stage runs it, and the last draws the tokens.

There are as many groups of rows as stages, so each stage always has one to work on.
"""

from collections.abc import Iterator

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.infer.batch_inference import Advance
from stagerun.infer.generation.ring import Ring
from stagerun.infer.generation.runner import DecodeRunner
from stagerun.infer.generation.scheduler import DecodePlan, GenerationScheduler, Reply, StopRules
from stagerun.models import rotary
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.setup import Setup
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.results import Result

# Replicas meet this often. Between meetings, one that has a slow batch holds no other up.
_LAPS_BETWEEN_MEETINGS = 16
# How far rows may run ahead of one that is slow to end, in multiples of the rows in flight.
_LEAD = 64


def generation(
    setup: Setup, rank_model: RankModel, feed: Feed, rows: range, watchdog: Watchdog, room_for_cache: float
) -> Iterator[Advance]:
    mesh, backend = setup.mesh, setup.backend
    assert (
        isinstance(rank_model, TransformersRankModel)
        and isinstance(backend, TransformersBackend)
        and isinstance(feed.rows, Corpus)
    )
    decoder = DecodeRunner(setup, rank_model, backend.longest_row(feed), backend.caches, room_for_cache)
    ring = Ring(mesh, setup.job.parallel.compress == "int8")
    laps = _LAPS_BETWEEN_MEETINGS if backend.caches else 1
    queue = _Queue(feed.rows, rows[mesh.replica :: mesh.replicas])
    most_tokens, recorded = (
        setup.job.data.micro_tokens if backend.caches else None,
        setup.activation_writer.wanted_rows,
    )
    keys, source = setup.job.infer, backend.source
    rules = StopRules(
        source.tokenizer, source.end_tokens, keys.stop or [], keys.max_new_tokens, source.max_positions
    )
    switches = rotary.switching_lengths(rank_model.model)
    groups = [
        GenerationScheduler(decoder.slots, rules, most_tokens, recorded.__contains__, switches)
        for _ in range(mesh.pipeline_size)
    ]
    done, ahead, under_way = rows.start, set[int](), 0
    while done < rows.stop:
        queue.horizon = done + _LEAD * decoder.slots * mesh.size
        found: dict[int, Result] = {}
        tokens = 0
        for batch in range(laps * mesh.pipeline_size):
            watchdog.allow_step("A turn of generation")
            group = groups[number := batch % mesh.pipeline_size]
            if rank_model.is_first:
                if under_way == mesh.pipeline_size:
                    drawn = ring.receive_integers().tolist()
                    found |= group.advance(drawn)
                    tokens, under_way = tokens + len(drawn), under_way - 1
                plan, under_way = group.plan(queue), under_way + 1
            else:
                plan = DecodePlan.from_array(ring.receive_integers())
            _run_batch(plan, number, decoder, rank_model, ring)
        if rank_model.is_first:
            news = mesh.gather((found | queue.take_refused(), tokens), mesh.replica_group)
            found = {row: result for results, _ in news for row, result in results.items()}
            tokens = sum(count for _, count in news)
            ahead |= found.keys()
            while done in ahead:
                ahead.remove(done)
                done += 1
        done = _passed_on(done, rank_model, ring)
        yield Advance(found, done, tokens)
    for _ in range(under_way):
        ring.receive_integers()
    ring.close()


def _run_batch(
    plan: DecodePlan, group: int, decoder: DecodeRunner, rank_model: TransformersRankModel, ring: Ring
) -> None:
    [stage], count = rank_model.stages, len(plan.tokens)
    received = (
        [ring.receive_hidden(count, like) for like in rank_model.boundary(stage - 1)]
        if count and stage
        else []
    )
    output = decoder.run(plan, group, received)
    if rank_model.is_last:
        return ring.send_integers(decoder.draw(plan, output))
    ring.send_integers(plan.to_array())
    if count:
        for tensor, like in zip(output, rank_model.boundary(stage), strict=True):
            ring.send_hidden(tensor, like)


def _passed_on(done: int, rank_model: TransformersRankModel, ring: Ring) -> int:
    """Only the first stage knows which rows are done, so it passes that number down the ring."""
    if not rank_model.is_first:
        done = int(ring.receive_integers()[0])
    if not rank_model.is_last:
        ring.send_integers(np.array([done]))
    return done


class _Queue(Iterator[Reply]):
    """This replica's rows. It runs dry at the horizon, and goes on when that moves."""

    def __init__(self, corpus: Corpus, rows: range) -> None:
        self._corpus, self._rows = corpus, rows
        self._refused: dict[int, Result] = {}
        self.horizon = 0

    def __next__(self) -> Reply:
        while self._rows and self._rows[0] < self.horizon:
            row, self._rows = self._rows[0], self._rows[1:]
            for prompt in self._corpus.fit.pieces(self._corpus[row]):
                return Reply(row, prompt.tokens.tolist(), len(prompt))
            self._refused[row] = {"error": self._corpus.fit.why_left_out(self._corpus[row])}
        raise StopIteration

    def take_refused(self) -> dict[int, Result]:
        refused, self._refused = self._refused, {}
        return refused
