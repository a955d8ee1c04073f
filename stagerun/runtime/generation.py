"""Builds the generation engine for a job, and lets training generate with the model that it trains."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from stagerun.data.images.image import identities
from stagerun.data.prefixes import WORTH_SHARING, repeated
from stagerun.data.samples import Pack
from stagerun.generation.engine import Engine, EngineConfig
from stagerun.generation.replicas import Runs, run_on_replicas
from stagerun.generation.request import Completion, Request
from stagerun.models.capture import Watch
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.runtime.backends.base import LoadedModel, ModelBackend
from stagerun.runtime.backends.sizing import short_pack
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.generation_config import described, sampling_of
from stagerun.spec.sampling import ROWS_IN_FLIGHT, Sampling
from stagerun.spec.schema import grammar_of
from stagerun.telemetry.activation_writer import ActivationWriter

# More rows than this gain little on a GPU, and their logits take gigabytes.
_MOST_ROWS_IN_FLIGHT = 1024


class Turns(Protocol):
    """Makes an episode of each sample of a request."""

    added_tokens: int
    """How much longer than a request's prompt an episode's may be."""

    def around(self, engine: Engine) -> contextlib.AbstractContextManager[Runs]:
        """For an engine that is running."""


class Generator:
    """A job's engine and sampling settings. Making it is a collective, once the model is loaded."""

    def __init__(
        self,
        backend: ModelBackend,
        loaded: LoadedModel[TransformersRankModel],
        activation_writer: ActivationWriter,
        watchdog: Watchdog,
    ) -> None:
        job, mesh, kind, source = backend.job, backend.mesh, backend.kind, backend.source
        model, pipeline, placement = loaded.rank_model, loaded.pipeline, loaded.placement
        keys, layout, budget = job.infer, placement.layout, job.data.micro_tokens
        self._model, self._pipeline, self._max_positions = model, pipeline, source.max_positions
        self._rows_in_flight, self._console, self._has_generated = keys.rows_in_flight, backend.console, False
        self._follows_cache = not keys.rows_in_flight and all(mesh.gather(mesh.device.type != "cpu"))
        self.before_lap = functools.partial(watchdog.allow_step, "A round of generation")
        is_static = not (model.runs_in_step or layout.offloads("weights") or job.capture.on)
        config = EngineConfig(
            source.tokenizer,
            source.end_tokens | _ends_of_turns(backend),
            None if model.skeleton.route.why_no_cache else min(budget, short_pack(mesh) or budget),
            placement.room_for_cache,
            keys.cache_gb,
            compresses=job.parallel.compress == "int8",
            uses_graphs=is_static,
            capturing=functools.partial(_capturing, activation_writer),
            follows_cache=self._follows_cache,
            # Evaluations are too rare to keep anything between them.
            spare_bytes=placement.room_beside_training if job.task(kind).on_policy else 0,
            speculates=keys.speculate,
        )
        self.engine = Engine(model, mesh, layout.schedule, config)
        self.sampling, self.notices = Sampling(), []
        """The settings for one sample of each prompt, and what to tell the user about them."""
        if job.samples_completions(kind):
            own = sampling_of(job, kind, source.generation_config)
            self.notices = described(own, keys, source.generation_config)
            self.sampling = own._replace(
                stop_strings=(*(keys.stop or ()), *own.stop_strings),
                max_new_tokens=own.max_new_tokens or keys.max_new_tokens,
                seed=job.train.seed if keys.seed is None else keys.seed,
                grammar=grammar_of(keys.schema) if keys.schema else "",
                special_tokens=keys.special_tokens,
            )
            self.engine.check(self.sampling)

    def slots_for(self, rows: int, samples: int) -> int:
        """The most completions that a replica should generate at a time."""
        if not self._follows_cache:
            return self._rows_in_flight or ROWS_IN_FLIGHT
        return min(-(-rows // self.engine.mesh.replicas) * samples, _MOST_ROWS_IN_FLIGHT)

    def within_context(self, length: int) -> int:
        return min(length, self._max_positions or length)

    def generate(
        self, requests: Sequence[Request], on_step: Callable[[], None], turns: Turns | None = None
    ) -> list[list[Completion]]:
        """For training, between its steps. Every rank gives all the requests, and gets all the completions.

        All ranks call `on_step` together, every few batches.
        """
        engine, rows = self.engine, range(len(requests))
        lengths = (len(it.prompt) + it.sampling.max_tokens(len(it.prompt)) for it in requests)
        max_length = self.within_context(max(lengths) + (turns.added_tokens if turns else 0))
        samples = max(it.sampling.samples for it in requests)
        slots = min(-(-len(rows) // engine.mesh.replicas) * samples, self.slots_for(len(rows), samples))
        completions: dict[int, list[Completion]] = {}
        with (
            self._pipeline.lent(),
            self._model.generating(max_length),
            engine.running(max_length, slots, unshared_length(requests)),
            turns.around(engine) if turns else contextlib.nullcontext() as through,
        ):
            self._announce_graphs()
            for progress in run_on_replicas(
                engine, rows, requests.__getitem__, lambda _, it: it, self.before_lap, through=through
            ):
                on_step()
                completions |= progress.results
        return [completions[row] for row in rows]

    def _announce_graphs(self) -> None:
        engine, is_first, self._has_generated = self.engine, not self._has_generated, True
        if is_first and all(engine.mesh.gather(engine.has_graphs)):
            lasts = all(engine.mesh.gather(engine.keeps_cache))
            how = (
                "kept between steps" if lasts else "captured again each time, so that the cache can be freed"
            )
            self._console.say(f"Generation runs as CUDA graphs, which are {how}.")


def _ends_of_turns(backend: ModelBackend) -> frozenset[int]:
    """A model's config may lack the token after which its template awaits a tool's result."""
    if not backend.job.task(backend.kind).episodes():
        return frozenset()
    encoder = backend.prompt_encoder
    return frozenset(encoder.tokenizer.convert_tokens_to_ids(sorted(encoder.chats.turns.stops)))


def unshared_length(requests: Sequence[Request]) -> int:
    """A row's mean length if completions reach half their limit, or 0 if prefix caching would spare much."""
    spared, total = repeated(identities(it.prompt, it.images) for it in requests), 0
    for prompt, sampling, *_ in requests:
        spared += (sampling.samples - 1) * len(prompt)
        total += sampling.samples * (len(prompt) + sampling.max_tokens(len(prompt)) // 2)
    return 0 if spared >= WORTH_SHARING * total else total // sum(it.sampling.samples for it in requests)


@contextlib.contextmanager
def _capturing(writer: ActivationWriter, pack: Pack) -> Iterator[Watch | None]:
    yield writer.watches("infer", pack.rows[0], [pack])[0]
    writer.flush()
