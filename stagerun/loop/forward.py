"""Inference that takes one forward pass for each row."""

from collections.abc import Iterator
from typing import NamedTuple

from stagerun.data.batches import prepared_ahead
from stagerun.loop.setup import Setup
from stagerun.loop.subject import AnyFeed
from stagerun.loop.tasks import Microbatches, Results
from stagerun.loop.watchdog import Watchdog
from stagerun.pipeline.runner import Pipeline
from stagerun.store.results import Result


class Advance(NamedTuple):
    results: dict[int, Result]
    """Those that are new. Only the leading rank needs them."""
    rows_done: int
    """Every row before this one now has its result."""
    tokens: int


def forward_passes(
    setup: Setup, pipeline: Pipeline, feed: AnyFeed, rows: range, watchdog: Watchdog
) -> Iterator[Advance]:
    """Rows are packed only with their neighbours, so that each round completes a stretch of the results."""
    size = pipeline.packs_per_round
    with prepared_ahead(feed.stretches(size, rows)) as stretches:
        for stretch, batches in stretches:
            pieces = []
            pipeline.timeline.begin()
            for batch in batches:
                watchdog.allow_step(f"Rows {stretch.start:,} to {stretch.stop - 1:,}")
                watches = setup.recorder.watches("infer", stretch.start, batch.packs)
                microbatches = Microbatches(batch, feed.contents, setup.subject.inputs, watches)
                results = Results(setup.task, microbatches)
                pipeline.infer(microbatches.works(), results)
                setup.recorder.flush()
                pieces += results.collect(setup.mesh)
            pipeline.timeline.end()
            found: dict[int, Result] = {}
            for (row, _), result in sorted(pieces, key=lambda piece: piece[0]):
                # The pieces of a split row add up: numbers as sums, and lists or texts end to end.
                before = found.get(row, {})
                found[row] = {
                    name: before[name] + it if name in before else it for name, it in result.items()
                }
            found |= {row: {"error": feed.why_left_out(row)} for row in stretch if row not in found}
            yield Advance(found, stretch.stop, sum(batch.token_count for batch in batches))
