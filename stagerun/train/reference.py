"""A frozen model's pass, whose outputs become part of the packs.

Either all batches are scored ahead of training, by a model that then leaves. Or each is scored just before
its step: by another model beside the trained one, or by the starting weights in the trained ones' place.
"""

import contextlib
import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from stagerun.data.mix import Mix
from stagerun.data.pack.batches import Position
from stagerun.data.samples import Pack
from stagerun.models.cut.rank_model import Work
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import local
from stagerun.runtime import hardware
from stagerun.runtime.backends.base import LoadedModel
from stagerun.runtime.resume import History
from stagerun.runtime.shutdown import Stopped
from stagerun.tasks.base import REFERENCE, Reference
from stagerun.train.hooks import TrainHooks
from stagerun.train.run import Run


class FrozenPass(Protocol):
    """Its methods are collectives."""

    @property
    def needs_starting_weights(self) -> bool:
        """If so, a resumed job loads the model as the run began, and only then its checkpoint."""

    def attach(self, model: LoadedModel) -> None:
        """Gets the model that will train, before any checkpoint is read into it."""

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        """The packs, with what the loss needs of the frozen model."""


class Records(Protocol):
    """Where a pass ahead of training keeps its outputs, by `Pack.digests`. Its methods are collectives."""

    def __contains__(self, digest: bytes) -> bool: ...

    def announce(self, missing: Mapping[bytes, int]) -> None:
        """Before the pass. `missing` has the count of labels of each record that it will make."""

    def score(
        self, packs: Sequence[Pack], wanted: Sequence[Sequence[bytes | None]], model: LoadedModel
    ) -> None:
        """`wanted` has the digest of each pack's records, or None for one that is not to be stored."""

    def annotated(self, packs: Sequence[Pack], model: LoadedModel) -> list[Pack]:
        """`model` is the one that trains."""


def open_reference(
    run: Run, hooks: TrainHooks, history: History, start: Position | None, steps_left: int
) -> FrozenPass | None:
    """If the reference is another model, this loads it. One that runs ahead is freed again."""
    if not (reference := run.job.task("train").reference()):
        return None
    if not reference.records:
        return OtherModel(run) if reference.model else StartingWeights(run)
    coming = functools.partial(_coming_packs, run, hooks, start, steps_left)
    return ScoredAhead(reference, run, reference.records(run, history), coming)


def outputs_of(packs: Sequence[Pack], model: LoadedModel) -> dict[int, np.ndarray]:
    """A collective. By number, the head's outputs for those packs that end on this rank."""
    found: dict[int, Tensor] = {}

    def finish(outputs: Any, number: int) -> Tensor:
        found[number] = outputs
        return torch.zeros(())

    model.pipeline.infer([Work(it, documents=len(it.lengths)) if len(it) else None for it in packs], finish)
    return {number: it.float().cpu().numpy() for number, it in found.items()}


def token_logprobs(packs: Sequence[Pack], model: LoadedModel, mesh: Mesh) -> list[np.ndarray]:
    """A number for each token of each pack, which is 0 without a label. Every rank gets them all."""
    found = [np.zeros(len(pack), np.float32) for pack in packs]
    for own in mesh.gather(outputs_of(packs, model)):
        for number, values in own.items():
            found[number][packs[number].labelled] = -values
    return found


def document_sums(pack: Pack, values: np.ndarray) -> np.ndarray:
    """In fp64."""
    return np.bincount(np.repeat(range(len(pack.lengths)), pack.lengths), values)


def _with_logprobs(packs: Sequence[Pack], model: LoadedModel, run: Run) -> list[Pack]:
    # As training sees them, so that a shared prompt is computed once here too.
    contents = [run.feed.contents(it) if len(it) else it for it in packs]
    return [
        replace(
            pack,
            fields={**pack.fields, REFERENCE: document_sums(pack, own)},
            token_fields={**pack.token_fields, REFERENCE: own},
        )
        if len(pack)
        else pack
        for pack, own in zip(packs, token_logprobs(contents, model, run.mesh), strict=True)
    ]


class OtherModel:
    """It stays in memory beside the model that trains."""

    needs_starting_weights = False

    def __init__(self, run: Run) -> None:
        run.watchdog.allow_long("Loading the frozen model")
        self._run, self._model = run, run.backend.load_reference(run.feed)
        self._model.pipeline.keeps_every_schedule = False

    def attach(self, model: LoadedModel) -> None:
        self._model.rank_model.head.temperature = model.rank_model.head.temperature

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        return _with_logprobs(packs, self._model, self._run)


class StartingWeights:
    """Only the weights that train need a copy, which stays in host memory."""

    needs_starting_weights = True

    def __init__(self, run: Run) -> None:
        self._run = run

    def attach(self, model: LoadedModel) -> None:
        self._model = model
        self._others = {name: live.to("cpu", copy=True) for name, live in self._live()}

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        self._swap()
        found = _with_logprobs(packs, self._model, self._run)
        self._swap()
        return found

    def _swap(self) -> None:
        for name, live in self._live():
            before = live.clone()
            live.copy_(self._others[name])
            self._others[name].copy_(before)

    def _live(self) -> Iterator[tuple[str, Tensor]]:
        trained = self._model.rank_model.trained
        return ((name, local(it.parameter.detach())) for name, it in trained.items())


class ScoredAhead:
    """Scores the packs that the run has yet to meet, and keeps the outputs in the run folder.

    They are training's own packs, so in the first step a model agrees exactly with its starting weights.
    """

    def __init__(
        self, reference: Reference, run: Run, records: Records, coming: Callable[[], Iterable[Pack]]
    ) -> None:
        self._reference, self._run, self._records, self._coming = reference, run, records, coming
        self._carry_on = (
            f"The {reference.name}'s log-probabilities so far are saved. Run the same command to carry on."
        )
        run.watchdog.allow_long(f"Finding the {reference.unit} for the {reference.name}")
        self._missing: dict[bytes, int] = {}
        for pack in coming():
            labels = pack.labels_of_documents.reshape(-1, reference.documents).sum(1).tolist()
            own = zip(pack.digests(reference.documents), labels, strict=True)
            self._missing |= {digest: count for digest, count in own if digest not in records}
        if self._missing:
            records.announce(self._missing)
        if self._missing and reference.model:
            run.watchdog.allow_long(f"Loading the {reference.name}")
            self._score_missing(run.backend.load_reference(run.feed))
            gc.collect()
            torch.cuda.empty_cache()
            hardware.return_freed_memory()

    @property
    def needs_starting_weights(self) -> bool:
        return bool(self._missing)

    def attach(self, model: LoadedModel) -> None:
        self._model = model
        if self._missing:
            self._score_missing(model)

    def annotated(self, packs: Sequence[Pack]) -> list[Pack]:
        return self._records.annotated(packs, self._model)

    def _score_missing(self, model: LoadedModel) -> None:
        run, total, began = self._run, len(self._missing), time.monotonic()
        name, unit, wanted = self._reference.name, self._reference.unit, self._wanted()
        with self._stoppable():
            while chosen := list(itertools.islice(wanted, model.pipeline.packs_per_round)):
                run.watchdog.allow_step(f"A round of the {name}")
                self._records.score([pack for pack, _ in chosen], [digests for _, digests in chosen], model)
                done = total - len(self._missing)
                left = (time.monotonic() - began) * (total - done) / done
                run.console.progress(f"{name} {done:,}/{total:,} {unit}", left)
                if any(run.mesh.gather(run.watchdog.out_of_time)):
                    raise Stopped(f"Stopped by time.budget_minutes. {self._carry_on}")
        run.console.say(f"The {name} took {time.monotonic() - began:,.1f} s.")

    def _wanted(self) -> Iterator[tuple[Pack, list[bytes | None]]]:
        """Of a record that comes twice, the first counts, whichever replica has it."""
        for pack in itertools.takewhile(lambda _: self._missing, self._coming()):
            digests = pack.digests(self._reference.documents)
            own = [None if self._missing.pop(it, None) is None else it for it in digests]
            if any(own):
                yield pack, own

    @contextlib.contextmanager
    def _stoppable(self) -> Iterator[None]:
        watchdog = self._run.watchdog
        usual_words, watchdog.parting_words = watchdog.parting_words, f"Stopped. {self._carry_on}"
        yield
        watchdog.parting_words = usual_words
        watchdog.allow_long("start-up")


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
