"""Gives DPO the log-probabilities of its reference model, which is never in memory beside the trained one."""

import gc
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.data.mix import Mix
from stagerun.data.pack.batches import Batch, Feed, Position
from stagerun.models.adapters.switching import adapter_off
from stagerun.models.cut.rank_model import RankModel, Work
from stagerun.parallel.pipeline.runner import Pipeline
from stagerun.runtime import hardware
from stagerun.runtime.resume import History
from stagerun.runtime.setup import Setup
from stagerun.runtime.shutdown import Stopped
from stagerun.runtime.watchdog import Watchdog
from stagerun.storage.digests import short_hash
from stagerun.store.reference import Logprobs, append_logprobs, open_logprobs
from stagerun.tasks.preference.base import summed_logprobs
from stagerun.tasks.preference.dpo import Dpo
from stagerun.tasks.preference.packing import Pairs

_CARRY_ON = "The reference's log-probabilities so far are saved. Run the same command to carry on."


class ReferencePass:
    """Computes them ahead, for the pairs that the run has yet to meet, and keeps them in its folder."""

    def __init__(self, setup: Setup, history: History, watchdog: Watchdog) -> None:
        assert isinstance(setup.task, Dpo)
        self._setup, self._mesh, self._watchdog = setup, setup.mesh, watchdog
        self._file, record, keys = history.folder.reference, history.record, setup.backend.job.model
        # A job that fails before its first step has no claim on the folder, so the file says whose it is.
        weights = [record.digests.get(name) for name in ("model", "weights", "reference_weights")]
        plain = [record.resolved.quantized, keys.unfreeze] if keys.quantize != "none" else None
        tokens = [keys.new_tokens, keys.new_special_tokens]
        model = short_hash([weights, record.resolved.precision, keys.quantize, plain, tokens, keys.init])
        is_unchanged = bool(history.earlier) and not history.precision_change
        self._known = setup.task.reference = self._mesh.from_leader(
            lambda: open_logprobs(self._file, model, is_unchanged)
        )
        self.missing = 0

    def find_missing(self, feed: Feed, held_out: Feed | None, start: Position | None, steps: int) -> None:
        self._feed, self._held_out, self._start, self._steps = feed, held_out, start, steps
        self._watchdog.allow_long("Finding the pairs for the reference")
        self.missing = len({digest for pack in self._packs() for digest in pack.digests} - self._known.keys())

    def run_loaded_apart(self) -> None:
        """Loads the reference, and frees it again."""
        self._watchdog.allow_long("Loading the reference model")
        scoring = self._setup.for_reference()
        self.run(scoring.load(scoring.backend.place(self._feed), self._feed)[1])
        del scoring
        gc.collect()
        torch.cuda.empty_cache()
        hardware.return_freed_memory()

    def run(self, pipeline: Pipeline) -> None:
        """`pipeline` holds the reference's weights."""
        console, watchdog, total, began = self._setup.console, self._watchdog, self.missing, time.monotonic()
        console.say(f"Computing the reference's log-probabilities of {total:,} pairs.")
        usual_words, watchdog.parting_words = watchdog.parting_words, f"Stopped. {_CARRY_ON}"
        packs = self._packs()
        while chosen := list(itertools.islice(packs, pipeline.packs_per_round)):
            watchdog.allow_step("A round of the reference model")
            scored = _score(chosen, pipeline, self._setup)
            new = {digest: both for digest, both in scored.items() if digest not in self._known}
            self._require_finite(new, chosen)
            if self._mesh.leads:
                append_logprobs(self._file, new)
            self._known |= new
            self.missing -= len(new)
            left = (time.monotonic() - began) * self.missing / (total - self.missing)
            console.progress(f"reference {total - self.missing:,}/{total:,} pairs", left)
            if any(self._mesh.gather(watchdog.out_of_time)):
                raise Stopped(f"Stopped by time.budget_minutes. {_CARRY_ON}")
        console.say(f"The reference took {time.monotonic() - began:,.1f} s.")
        watchdog.parting_words = usual_words
        watchdog.allow_long("start-up")

    def _packs(self) -> Iterator[Pairs]:
        """Those with a pair that is missing. They are training's own, so the first step's margins are 0."""
        feed, start, size = self._feed, self._start, self._setup.job.train.microbatches
        epochs = _epochs_to_see_all(feed)
        if start:
            # From the midst of a pass, each row comes within the next whole one.
            epochs = start.epoch + 2 * epochs + 1
        batches = itertools.islice(feed.batches(size, start, epochs), self._steps)
        held_out = (it.batches(size) for it in self._held_out.sets().values()) if self._held_out else ()
        for pack in _pairs_in(itertools.chain(batches, *held_out)):
            if not all(digest in self._known for digest in pack.digests):
                yield pack

    def _require_finite(self, logprobs: Logprobs, packs: list[Pairs]) -> None:
        """A stored NaN would outlast whatever mends its cause."""
        if self._setup.job.train.nonfinite == "stop" and not math.isfinite(sum(map(sum, logprobs.values()))):
            raise JobError(
                f"The reference model's log-probabilities are not finite, in a round of {len(packs)} packs. "
                "Try model.precision=fp32. To pass over such steps, set train.nonfinite=skip."
            )


def score_with_adapter_off(setup: Setup, model: RankModel, pipeline: Pipeline, batch: Batch) -> None:
    """A stream's pairs are not known ahead, so this comes before each batch."""
    assert isinstance(setup.task, Dpo)
    with adapter_off(model):
        setup.task.reference = _score(list(_pairs_in([batch])), pipeline, setup)


def _pairs_in(batches: Iterable[Batch]) -> Iterator[Pairs]:
    return (Pairs.of(pack) for batch in batches for pack in batch.packs if len(pack))


def _epochs_to_see_all(feed: Feed) -> int:
    rows = feed.rows
    if isinstance(rows, Mix) and rows.sizes and rows.quotas:
        return max(math.ceil(size / quota) for size, quota in zip(rows.sizes, rows.quotas, strict=True))
    return 1


def _score(packs: list[Pairs], pipeline: Pipeline, setup: Setup) -> Logprobs:
    """A collective. Of a pair that comes twice, the first counts, whichever replica had it."""
    sums: dict[int, Tensor] = {}

    def finish(outputs: Any, number: int) -> Tensor:
        sums[number] = summed_logprobs(outputs, packs[number])
        return torch.zeros(())

    pipeline.infer([Work(pack, documents=len(pack.lengths)) for pack in packs], finish)
    everyones = setup.mesh.gather({number: own.tolist() for number, own in sums.items()})
    found: Logprobs = {}
    for number, pairs in sorted(entry for own in everyones for entry in own.items()):
        for digest, (chosen, rejected) in zip(packs[number].digests, pairs, strict=True):
            found.setdefault(digest, (chosen, rejected))
    return found
