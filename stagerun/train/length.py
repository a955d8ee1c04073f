"""How many steps a run has."""

import math
from collections.abc import Iterator

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Position
from stagerun.runtime.backends.base import AnyFeed
from stagerun.spec.job import BATCH_KEYS, Job, changes, flatten
from stagerun.spec.keys.train import Train
from stagerun.store.checkpoints.format import State


def total_steps(
    job: Job, feed: AnyFeed, saved: State | None, position: Position | None, recount: bool
) -> int:
    keys, step = job.train, saved.step if saved else 0
    if keys.steps:
        total = keys.steps
    elif (
        saved
        and not recount
        and not {"train.steps", "train.epochs", *BATCH_KEYS} & set(changes(saved.keys, flatten(job)))
    ):
        total = saved.total
    else:
        total = step + _steps_left(feed, keys.microbatches, keys.epochs, position)
    if total < step:
        raise JobError(
            f"The run is at step {step}, past the end that this job asks for. Raise train.steps or "
            "train.epochs, or take the model of a checkpoint with `stagerun export`."
        )
    return total


def warnings_about(keys: Train, total: int) -> Iterator[str]:
    """Keys that a run of this length gives no time to act."""
    if keys.warmup_steps > total:
        yield (
            f"Warning: train.warmup_steps={keys.warmup_steps} is longer than the run's {total} steps, so the "
            f"rate reaches only {total / keys.warmup_steps:.0%} of train.lr."
        )
    epochs = math.inf if keys.steps else keys.epochs
    evaluations = epochs if keys.eval_every == "epoch" else total / (keys.eval_every or 1)
    if keys.patience and keys.patience + 1 >= evaluations:
        yield (
            f"Warning: train.patience={keys.patience} cannot end a run of {total} steps early, with "
            f"train.eval_every={keys.eval_every}."
        )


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
