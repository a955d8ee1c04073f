"""A frozen model's pass, whose log-probabilities become fields of the packs.

No second model is ever in memory. Either all batches are scored ahead of training, or the starting weights
take the place of the trained ones for a moment before each batch.
"""

import contextlib
import functools
import gc
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.data.images.image import within
from stagerun.data.mix import Mix
from stagerun.data.pack.batches import Position
from stagerun.data.samples import SEPARATOR, Pack
from stagerun.models.cut.rank_model import Work
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import local
from stagerun.runtime import hardware
from stagerun.runtime.backends.base import LoadedModel
from stagerun.runtime.resume import History
from stagerun.runtime.shutdown import Stopped
from stagerun.storage.digests import short_hash
from stagerun.store.reference import Logprobs, append_logprobs, open_logprobs
from stagerun.tasks.base import REFERENCE, Reference
from stagerun.train.hooks import TrainHooks
from stagerun.train.run import Run

_CARRY_ON = "The reference's log-probabilities so far are saved. Run the same command to carry on."


class FrozenPass(Protocol):
    """Its methods are collectives."""

    @property
    def needs_starting_weights(self) -> bool:
        """If so, a resumed job loads the model as the run began, and only then its checkpoint."""

    def attach(self, model: LoadedModel) -> None:
        """Gets the model that will train, before any checkpoint is read into it."""

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        """The packs, with the field REFERENCE."""


def open_reference(
    run: Run, hooks: TrainHooks, history: History, start: Position | None, steps_left: int
) -> FrozenPass | None:
    """If the reference is another model, this loads it, scores with it, and frees it."""
    if not (reference := run.job.task("train").reference()):
        return None
    if not reference.ahead:
        return StartingWeights(run)
    return ScoredAhead(
        reference, run, history, functools.partial(_coming_packs, run, hooks, start, steps_left)
    )


def token_logprobs(packs: Sequence[Pack], model: LoadedModel, mesh: Mesh) -> list[np.ndarray]:
    """A number for each token of each pack, which is 0 without a label. Every rank gets them all."""
    losses: dict[int, Tensor] = {}

    def finish(outputs: Any, number: int) -> Tensor:
        losses[number] = outputs
        return torch.zeros(())

    model.pipeline.infer([Work(it, documents=len(it.lengths)) if len(it) else None for it in packs], finish)
    found = [np.zeros(len(pack), np.float32) for pack in packs]
    for own in mesh.gather({number: it.float().cpu().numpy() for number, it in losses.items()}):
        for number, values in own.items():
            found[number][packs[number].labelled] = -values
    return found


def document_sums(pack: Pack, values: np.ndarray) -> np.ndarray:
    """In fp64."""
    return np.bincount(np.repeat(range(len(pack.lengths)), pack.lengths), values)


class StartingWeights:
    """Only the weights that train need a copy, which stays in host memory."""

    needs_starting_weights = True

    def __init__(self, run: Run) -> None:
        self._mesh, self._contents = run.mesh, run.feed.contents

    def attach(self, model: LoadedModel) -> None:
        self._model = model
        self._others = {name: live.to("cpu", copy=True) for name, live in self._live()}

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        self._swap()
        # As training sees them, so that a shared prompt is computed once here too.
        contents = [self._contents(it) if len(it) else it for it in packs]
        logprobs = token_logprobs(contents, self._model, self._mesh)
        self._swap()
        return [
            replace(
                pack,
                fields={**pack.fields, REFERENCE: document_sums(pack, own)},
                token_fields={**pack.token_fields, REFERENCE: own},
            )
            if len(pack)
            else pack
            for pack, own in zip(packs, logprobs, strict=True)
        ]

    def _swap(self) -> None:
        for name, live in self._live():
            before = live.clone()
            live.copy_(self._others[name])
            self._others[name].copy_(before)

    def _live(self) -> Iterator[tuple[str, Tensor]]:
        trained = self._model.rank_model.trained
        return ((name, local(it.parameter.detach())) for name, it in trained.items())


class ScoredAhead:
    """Scores the packs that the run has yet to meet, and keeps each document's sum in the run folder.

    They are training's own packs, so in the first step the two models agree exactly.
    """

    def __init__(
        self, reference: Reference, run: Run, history: History, coming: Callable[[], Iterable[Pack]]
    ) -> None:
        self._reference, self._run, self._coming = reference, run, coming
        model, is_unchanged = (
            _model_digest(run, history),
            bool(history.earlier and not history.precision_change),
        )
        self._known = run.mesh.from_leader(
            lambda: open_logprobs(run.folder.reference, model, reference.documents, is_unchanged)
        )
        run.watchdog.allow_long(f"Finding the {reference.unit} for the reference")
        self._missing = len({it for pack in coming() for it in self._digests(pack)} - self._known.keys())
        if self._missing and reference.model:
            run.watchdog.allow_long("Loading the reference model")
            self.score_missing(run.backend.load_reference(run.feed))
            gc.collect()
            torch.cuda.empty_cache()
            hardware.return_freed_memory()

    @property
    def needs_starting_weights(self) -> bool:
        return bool(self._missing)

    def attach(self, model: LoadedModel) -> None:
        if self._missing:
            self.score_missing(model)

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        sums = (np.array([self._known[digest] for digest in self._digests(it)]).ravel() for it in packs)
        return [
            replace(pack, fields={**pack.fields, REFERENCE: own}) if len(pack) else pack
            for pack, own in zip(packs, sums, strict=True)
        ]

    def score_missing(self, model: LoadedModel) -> None:
        run, unit, total, began = self._run, self._reference.unit, self._missing, time.monotonic()
        run.console.say(f"Computing the reference's log-probabilities of {total:,} {unit}.")
        packs = (it for it in self._coming() if not self._known.keys() >= set(self._digests(it)))
        with self._stoppable():
            while chosen := list(itertools.islice(packs, model.pipeline.packs_per_round)):
                run.watchdog.allow_step("A round of the reference model")
                new = self._score(chosen, model)
                if run.mesh.leads:
                    append_logprobs(run.folder.reference, new)
                self._known |= new
                self._missing -= len(new)
                left = (time.monotonic() - began) * self._missing / (total - self._missing)
                run.console.progress(f"reference {total - self._missing:,}/{total:,} {unit}", left)
                if any(run.mesh.gather(run.watchdog.out_of_time)):
                    raise Stopped(f"Stopped by time.budget_minutes. {_CARRY_ON}")
        run.console.say(f"The reference took {time.monotonic() - began:,.1f} s.")

    @contextlib.contextmanager
    def _stoppable(self) -> Iterator[None]:
        watchdog = self._run.watchdog
        usual_words, watchdog.parting_words = watchdog.parting_words, f"Stopped. {_CARRY_ON}"
        yield
        watchdog.parting_words = usual_words
        watchdog.allow_long("start-up")

    def _score(self, packs: list[Pack], model: LoadedModel) -> Logprobs:
        """Of a record that comes twice, the first counts, whichever replica had it."""
        new: Logprobs = {}
        for pack, own in zip(packs, token_logprobs(packs, model, self._run.mesh), strict=True):
            sums = document_sums(pack, own).reshape(-1, self._reference.documents).tolist()
            for digest, record in zip(self._digests(pack), sums, strict=True):
                if digest not in self._known:
                    new.setdefault(digest, tuple(record))
        # A stored NaN would outlast the fix of its cause.
        if self._run.job.train.nonfinite == "stop" and not math.isfinite(sum(map(sum, new.values()))):
            raise JobError(
                f"The reference model's log-probabilities are not finite, in a round of {len(packs)} packs. "
                "Try model.precision=fp32. To pass over such steps, set train.nonfinite=skip."
            )
        return new

    def _digests(self, pack: Pack) -> Iterator[bytes]:
        """Of each record's tokens, labels and images, which are all that its log-probabilities depend on."""
        ends, count = np.cumsum([0, *pack.lengths]), self._reference.documents
        for first in range(0, len(pack.lengths), count):
            span, between = (
                slice(ends[first], ends[first + count]),
                ends[first + 1 : first + count] - ends[first],
            )
            tokens = np.insert(pack.tokens[span].astype("<i4"), between, SEPARATOR)
            labelled = np.insert(pack.labelled[span], between, False)
            images = "".join(it.digest for it in within(pack.images, span.start, span.stop)).encode()
            yield hashlib.blake2b(tokens.tobytes() + labelled.tobytes() + images, digest_size=16).digest()


def _coming_packs(run: Run, hooks: TrainHooks, start: Position | None, steps: int) -> Iterator[Pack]:
    """Those that the reference must score, from here to the end of the run."""
    size, rows, epochs = run.job.train.microbatches, run.feed.rows, 1
    if isinstance(rows, Mix) and rows.sizes and rows.quotas:
        epochs = max(math.ceil(count / quota) for count, quota in zip(rows.sizes, rows.quotas, strict=True))
    if start:
        # From the middle of a pass over the rows, each comes within the next whole pass.
        epochs = start.epoch + 2 * epochs + 1
    # Later epochs repeat the rows, but in other company.
    batches = run.feed.batches(size, start, None if hooks.needs_whole_steps else epochs)
    held_out = (it.batches(size) for it in run.held_out.sets().values()) if run.held_out else ()
    for batch in itertools.chain(itertools.islice(batches, steps), *held_out):
        yield from (run.feed.contents(it) for it in hooks.reference_packs(batch.packs) if len(it))


def _model_digest(run: Run, history: History) -> str:
    """A job that fails before its first step has no claim on the folder, so the file says whose it is."""
    record, keys = history.record, run.backend.job.model
    weights = [record.digests.get(name) for name in ("model", "weights", "reference_weights")]
    plain = [record.resolved.quantized, keys.unfreeze] if keys.quantize != "none" else None
    tokens = [keys.new_tokens, keys.new_special_tokens]
    return short_hash([weights, record.resolved.precision, keys.quantize, plain, tokens, keys.init])
