"""How many steps a run has."""

import math

from stagerun.data.pack.batches import Position
from stagerun.errors import JobError
from stagerun.runtime.backends.base import AnyFeed
from stagerun.spec.job import BATCH_KEYS, Job, changes, flatten
from stagerun.store.checkpoint import State


def total_steps(job: Job, feed: AnyFeed, saved: State | None, position: Position | None) -> int:
    keys, step = job.train, saved.step if saved else 0
    if keys.steps:
        total = keys.steps
    elif saved and not {"train.steps", "train.epochs", *BATCH_KEYS} & set(changes(saved.keys, flatten(job))):
        total = saved.total
    else:
        total = step + _steps_left(feed, keys.microbatches, keys.epochs, position)
    if total < step:
        raise JobError(
            f"The run is at step {step}, past the end that this job asks for. Raise train.steps or "
            "train.epochs, or take the model of a checkpoint with `stagerun export`."
        )
    return total


def _steps_left(feed: AnyFeed, size: int, epochs: float, position: Position | None) -> int:
    """Below 0 if the run is past the end. A fraction of an epoch is that share of its steps, rounded up."""
    begun = math.ceil(epochs)
    if position and position.epoch >= begun:
        return -1
    left = feed.count_batches(size, position, begun)
    if epochs == begun:
        return left
    last = feed.count_batches(size, Position(begun - 1, {}), begun)
    return left - last + max(1, math.ceil(round(last * (epochs % 1), 6)))
