"""Chooses the keys of training that a job leaves unset: its rate, the size of a step, and its length.

They follow the task, the data and the other keys, and never the layout. The run records them.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.pack.items import ItemFeed
from stagerun.data.prefixes import WORTH_SHARING, shared_in_batches
from stagerun.spec.job import Job

AnyFeed = TypeVar("AnyFeed", bound=Feed | ItemFeed)

_USUAL_STEPS = 100
# The batch that TRL's and Axolotl's rates are meant for.
_LEAST_ROWS = 8
# A smaller pack leaves a device idle. Above it, more packs keep a pipeline's stages busy.
_SMALL_PACK, _PACK_MULTIPLE = 512, 64
# Stages take turns on a step of one pack. So a small step is cut into a few packs, down to this size.
_FEW_PACKS, _TINY_PACK = 4, 128
_LEAST_STEPS, _MOST_EPOCHS = 40, 3
_EVALUATIONS, _MOST_STEPS_BETWEEN_EVALUATIONS = 10, 500


def chosen_keys(job: Job, feed: Feed | ItemFeed, has_value: Collection[str]) -> dict[str, Any]:
    """`has_value` are the keys that the command or the run so far has set."""
    train, task, chosen, boost = job.train, job.task("train"), dict[str, Any](), 1
    # A stream's length is unknown, and the steps of the other feeds count rows already.
    if isinstance(feed, Feed) and not (job.data.streaming or task.on_policy):
        chosen |= _step_size(job, feed, has_value)
    if chosen and not train.steps:
        assert isinstance(feed, Feed)
        steps, epochs = _steps_in_an_epoch(with_keys(job, chosen), feed), train.epochs
        if "train.epochs" not in has_value:
            chosen["train.epochs"] = epochs = _between(1, math.ceil(_LEAST_STEPS / steps), _MOST_EPOCHS)
        # The weights then move about as far as in a run of the usual length at the usual rate.
        boost = _between(1, round(_USUAL_STEPS / (steps * epochs)), task.rates.most_boost)
    if train.lr is None:
        chosen = {"train.lr": float(f"{task.learning_rate() * boost:g}")} | chosen
    if train.best and not train.eval_every:
        train = with_keys(job, chosen).train
        sized = feed_with(feed, chosen)
        total = train.steps or train.epochs * sized.count_batches(train.microbatches, None, 1)
        chosen["train.eval_every"] = _between(1, int(total / _EVALUATIONS), _MOST_STEPS_BETWEEN_EVALUATIONS)
    return chosen


def describe_chosen(chosen: Mapping[str, Any]) -> str:
    return f"Chosen for this task and data: {' '.join(f'{key}={it:g}' for key, it in chosen.items())}"


def with_keys(job: Job, keys: Mapping[str, Any]) -> Job:
    for key, value in keys.items():
        section, name = key.split(".")
        job = job.model_copy(update={section: getattr(job, section).model_copy(update={name: value})})
    return job


def feed_with(feed: AnyFeed, keys: Mapping[str, Any]) -> AnyFeed:
    if not isinstance(feed, Feed):
        return feed
    return replace(
        feed, job=with_keys(feed.job, keys), held_out=feed.held_out and feed_with(feed.held_out, keys)
    )


def _step_size(job: Job, feed: Feed, has_value: Collection[str]) -> dict[str, int]:
    """The keys' usual values are the most that they become."""
    tally, packs, budget = feed.rows.tally, job.train.microbatches, job.data.micro_tokens
    step = tally.tokens * max(1 / _USUAL_STEPS, _LEAST_ROWS / tally.rows)
    chosen = {}
    # The user's own packing may count on the budget.
    is_free = "data.micro_tokens" not in has_value and feed.packing == Packing()
    least = min(budget, max(_least_budgets(feed, budget))) if is_free else budget
    if "train.microbatches" not in has_value:
        small = max(least, _SMALL_PACK) if is_free else budget
        few = min(_FEW_PACKS, round(step / max(least, _TINY_PACK))) if is_free else 1
        chosen["train.microbatches"] = _between(1, max(few, round(step / small)), packs)
        if is_free and (shared := shared_in_batches(feed, packs * budget)) >= WORTH_SHARING:
            # A pack computes a common prefix once, and so needs more rows to keep a device busy.
            row = tally.tokens / tally.rows
            each = max(1, min(max(least, _SMALL_PACK / (1 - shared)), budget) // row)
            fewer = math.ceil(step / row / each)
            if fewer < chosen["train.microbatches"]:
                chosen["train.microbatches"], step = fewer, fewer * math.ceil(step / row / fewer) * row
        packs = chosen["train.microbatches"]
    if is_free:
        tokens = math.ceil(max(least, step / packs) / _PACK_MULTIPLE) * _PACK_MULTIPLE
        chosen["data.micro_tokens"] = min(tokens, budget)
    return chosen


def _least_budgets(feed: Feed, budget: int) -> Iterator[int]:
    """A smaller pack must cut or drop no further row, and divide no group."""
    yield 1
    for own in (it for whole in (feed, feed.held_out) if whole for it in whole.sets().values()):
        rows = own.rows
        assert isinstance(rows, Corpus)
        if rows.fit.limit <= budget:
            # Here the budget is also the limit on a row.
            yield int(rows.lengths_over(0).max(initial=1))
        if rows.stored.groups is not None:
            _, groups = np.unique(rows.stored.groups, return_inverse=True)
            yield int(np.bincount(groups, rows.stored.index["length"]).max())


def _steps_in_an_epoch(job: Job, feed: Feed) -> int:
    """Roughly, with no pass over the rows."""
    budget = job.data.micro_tokens
    long = feed.rows.lengths_over(budget)
    packs = len(long) + max(0, feed.rows.tally.tokens - int(long.sum())) / budget
    return math.ceil(packs / job.train.microbatches)


def _between(least: int, value: int, most: int) -> int:
    return max(least, min(value, most))
