"""Inference that takes one forward pass for each row."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Batch, Feed, prepared_ahead
from stagerun.data.samples import EMPTY, in_groups, join, split
from stagerun.generation.replicas import Progress
from stagerun.models.capture import Place, Watch
from stagerun.models.cut.rank_model import Work
from stagerun.parallel.pipeline.runner import Finish, Pipeline
from stagerun.runtime.backends.base import AnyFeed
from stagerun.runtime.setup import Setup
from stagerun.runtime.task_runner import Microbatches, Results
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.results.lines import Result
from stagerun.tasks.base import NOT_FINITE, BuiltinTask, RowError

_Piece = tuple[Place, Result]


class _Balancer:
    """For replicas of one rank each: a pack goes to whichever comes free first."""

    def __init__(self, pipeline: Pipeline, turns: Iterator[int]) -> None:
        self._pipeline, self._turns = pipeline, turns
        self._before, self._taken = 0, next(turns)
        """Packs are numbered through all the batches, so the one that it has taken may be in a later one."""

    def infer(self, works: Sequence[Work | None], finish: Finish) -> None:
        while (number := self._taken - self._before) < len(works):
            if work := works[number]:
                self._pipeline.infer_alone(work, number, finish)
            self._taken = next(self._turns)
        self._before += len(works)


def forward_passes(
    setup: Setup, pipeline: Pipeline, feed: AnyFeed, rows: range, watchdog: Watchdog
) -> Iterator[Progress[Result]]:
    """Rows are packed only with their neighbours, so that each round completes a stretch of the results.

    A round's results are read after the next round, so the first stage never waits for the last to finish.
    """

    mesh, task, balancer = setup.mesh, setup.job.task("infer"), None
    is_own = setup.code.task or setup.code.model
    if (
        setup.job.balances_replicas
        and mesh.has_free_replicas
        and mesh.pipeline_size == 1 < mesh.replicas
        and not is_own
    ):
        balancer = _Balancer(pipeline, mesh.shared_counter())

    def run(batch: Batch, stretch: range, captures: bool = True) -> Future[list[list[_Piece]]]:
        watchdog.allow_step(f"Rows {stretch.start:,} to {stretch.stop - 1:,}")
        watches: list[Watch | None] = [None] * len(batch.packs)
        if captures:
            watches = setup.activation_writer.watches("infer", stretch.start, batch.packs)
        microbatches = Microbatches(batch, feed.contents, setup.backend.inputs, watches)
        results = Results(setup.task, microbatches)
        (balancer or pipeline).infer(microbatches.works(), results)
        setup.activation_writer.flush()
        own = results.own()
        if isinstance(setup.task, BuiltinTask):
            setup.task.after_round()
        return setup.mesh.gather_later(own)

    def finish(
        stretch: range, batches: list[Batch], coming: list[Future[list[list[_Piece]]]]
    ) -> Progress[Result]:
        pieces = []
        for batch, future in zip(batches, coming, strict=True):
            ran = list(itertools.chain(*future.result()))
            # Some kernels let a NaN reach other documents of its pack, so each gets a second try, alone.
            for retry in _failed_documents_apart(batch, ran):
                again = dict(itertools.chain(*run(retry, stretch, captures=False).result()))
                ran = [(place, again.get(place, result)) for place, result in ran]
            pieces += ran
        found = _by_row(pieces, feed.holds_list, task.plurals)
        if isinstance(feed, Feed) and isinstance(corpus := feed.rows, Corpus) and feed.is_batch_file:
            found = {row: task.for_request(it, corpus.request(row)) for row, it in found.items()}
        found |= {row: {"error": feed.why_left_out(row)} for row in stretch if row not in found}
        return Progress(found, stretch.stop, sum(batch.token_count for batch in batches))

    # The profiler and the time budget act on a round as it ends.
    reads_at_once = setup.job.profile.active or setup.job.time.budget_minutes or setup.mesh.size == 1
    unread: deque[Callable[[], Progress[Result]]] = deque()
    with prepared_ahead(feed.stretches(pipeline.packs_per_round, rows)) as stretches:
        for stretch, batches in stretches:
            pipeline.timeline.begin()
            unread.append(functools.partial(finish, stretch, batches, [run(it, stretch) for it in batches]))
            pipeline.timeline.end()
            if reads_at_once or len(unread) > 1:
                yield unread.popleft()()
    if unread:
        yield unread.pop()()


def _is_not_finite(result: Result) -> bool:
    return result.get("error") is RowError.NOT_FINITE


def _failed_documents_apart(batch: Batch, pieces: list[_Piece]) -> Iterator[Batch]:
    """Batches of the same size, with a pack for each document or group that shared one, and failed."""
    failed = {place for place, result in pieces if _is_not_finite(result)}
    if not failed:
        return
    alone = []
    for pack in batch.packs:
        if len(groups := in_groups(split(pack))) > 1:
            alone += [join(group) for group in groups if any((it.row, it.start) in failed for it in group)]
    size = len(batch.packs)
    for first in range(0, len(alone), size):
        packs = alone[first : first + size]
        yield Batch(packs + [EMPTY] * (size - len(packs)), batch.position)


def _by_row(
    pieces: list[_Piece], holds_list: Callable[[int], bool], plurals: Mapping[str, str]
) -> dict[int, Result]:
    """The pieces of a split row add up: numbers as sums, lists or texts end to end, and flags by `and`."""
    found: dict[int, Result] = {}
    for (row, _), result in sorted(pieces, key=lambda piece: piece[0]):
        before = found.get(row, {})
        if _is_not_finite(before) or _is_not_finite(result):
            found[row] = NOT_FINITE
            continue
        if holds_list(row):
            result = {plurals.get(name, name): [it] for name, it in result.items()}
        found[row] = before | {
            name: _added(before[name], it) if name in before else it for name, it in result.items()
        }
    return found


def _added(one: Any, other: Any) -> Any:
    return one and other if isinstance(one, bool) else one + other
