"""Inference through the generation engine: sampling, and scoring of rows that share prefixes."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.data.read.batch_file import RowRequest
from stagerun.generation.engine import Engine
from stagerun.generation.replicas import Progress, run_on_replicas
from stagerun.generation.request import NO_TARGET, Completion, EnvironmentFailure, Request
from stagerun.generation.scheduler import Stats
from stagerun.generation.sizing import CacheSize
from stagerun.models.seeds import seed_for
from stagerun.runtime.generation import Generator, Turns, unshared_length
from stagerun.runtime.setup import Setup
from stagerun.spec.job import Infer
from stagerun.spec.sampling import FILTERS_OFF
from stagerun.spec.schema import grammar_of
from stagerun.store.results.lines import Result
from stagerun.tasks.base import BuiltinTask

_SCORED_ROWS_IN_FLIGHT = 1024
_ROWS_SAMPLED = 256


def generation(
    setup: Setup, generator: Generator, feed: Feed, rows: range, turns: Turns | None
) -> Iterator[Progress[Result]]:
    corpus = feed.rows
    assert isinstance(corpus, Corpus)
    job, engine, console, task = setup.job, generator.engine, setup.console, setup.task
    assert isinstance(task, BuiltinTask)
    generates, captured = job.generates("infer"), setup.activation_writer.wanted_rows
    keys, running = job.infer, dict[int, tuple[Request, RowRequest]]()
    has_logprobs = keys.token_logprobs or keys.top_logprobs > 0
    sampling = generator.sampling._replace(
        samples=keys.samples, logprobs=has_logprobs, top_logprobs=keys.top_logprobs
    )

    vocabulary = len(task.source.tokenizer)

    def start(row: int) -> Request | Result:
        if isinstance(request := request_of(row), Request):
            running[row] = request, corpus.request(row)
        return request

    def result_of(row: int, completions: list[Completion]) -> Result:
        for it in (it for it in completions if isinstance(it.error, EnvironmentFailure)):
            raise JobError(f"{feed.name_rows([row])}: {it.error}")
        return task.result_of(completions, *running.pop(row))

    def request_of(row: int) -> Request | Result:
        if not (pieces := corpus.fit.pieces(corpus[row])):
            return {"error": corpus.why_left_out(row)}
        tokens, labelled = pieces[0].tokens, pieces[0].labelled
        if generates:
            request = Request(
                tokens.tolist(), sampling, row, captured=row in captured, images=pieces[0].images
            )
            if not feed.is_batch_file:
                return request
            try:
                request = _as_asked(request, corpus.request(row), keys, corpus.fit.context, vocabulary)
                engine.check(request.sampling)
            except JobError as error:
                return {"error": str(error)}
            return request
        end = np.flatnonzero(labelled)[-1]
        targets = np.where(labelled, tokens.astype(np.int64), NO_TARGET)[1 : end + 1]
        return Request(tokens[:end].tolist(), targets=targets)

    max_length = generator.within_context(
        corpus.longest_with_completion(keys.max_new_tokens * generates) + (turns.added_tokens if turns else 0)
    )
    slots = generator.slots_for(len(rows), sampling.samples) if generates else _SCORED_ROWS_IN_FLIGHT
    first = (it for it in map(request_of, rows[:_ROWS_SAMPLED]) if isinstance(it, Request))
    balances = job.balances_replicas and setup.mesh.has_free_replicas and setup.mesh.replicas > 1
    with (
        engine.running(max_length, slots, unshared_length(list(first)) if generates else 0) as size,
        turns.around(engine) if turns else contextlib.nullcontext() as through,
    ):
        if generates and size:
            console.say(_described(engine, size, "infer.cache_gb" if job.infer.cache_gb else "the memory"))
        for notice in generator.notices:
            console.say(notice)
        yield from run_on_replicas(engine, rows, start, result_of, generator.before_lap, balances, through)
    stats = Stats(*map(sum, zip(*setup.mesh.gather(astuple(engine.stats)), strict=True)))
    if stats.shared_tokens:
        console.say(
            f"Shared prefixes spared {stats.shared_tokens:,} of {stats.prompt_tokens:,} tokens of input."
        )
    if stats.guessed_tokens:
        console.say(
            f"Speculative decoding guessed {stats.guessed_tokens:,} of {stats.output_tokens:,} new tokens "
            "rightly, and so spared their passes."
        )


def _as_asked(request: Request, asked: RowRequest, keys: Infer, context: int, vocabulary: int) -> Request:
    """With the settings of a batch file's line. Its completions do not depend on its place in the file."""
    usual, own = request.sampling, dict(asked.sampling)
    if len(request.prompt) >= context:
        raise JobError(f"The prompt has {len(request.prompt):,} tokens, and the model's context {context:,}.")
    wants_variety = own.get("samples", 1) > 1 or any(
        own.get(name, off) != off for name, off in FILTERS_OFF.items()
    )
    if wants_variety and not usual.temperature and keys.temperature is None:
        # As in OpenAI's API. Greedy decoding would pass over what the line asks for.
        own.setdefault("temperature", 1.0)
    if "max_new_tokens" in own:
        own["max_new_tokens"] = min(own["max_new_tokens"], context - len(request.prompt))
        own["max_length"] = 0
    if asked.schema:
        own["grammar"] = grammar_of(asked.schema, "The request's schema")
        own.setdefault("stop_strings", ())
    elif "stop_strings" in own:
        # The line's take the place of infer.stop, and the model's own remain.
        own["stop_strings"] = (*own["stop_strings"], *usual.stop_strings[len(keys.stop or ()) :])
    if "sequence_bias" in own:
        if (highest := max(token for [token], _ in own["sequence_bias"])) >= vocabulary:
            raise JobError(f"logit_bias has the token {highest}, and this model has {vocabulary:,} tokens.")
        own["sequence_bias"] = [*usual.sequence_bias, *own["sequence_bias"]]
    stream = 0 if "seed" in own else None if asked.id is None else seed_for("request", asked.id) >> 1
    return request._replace(sampling=usual._replace(**own), stream=stream)


def _described(engine: Engine, size: CacheSize, bound: str) -> str:
    """A collective."""
    text = f"Generating up to {size.slots} completions at a time on each replica, with up to "
    text += f"{size.bytes / 2**30:.3g} GB of cache on a rank"
    if size.is_bound:
        text += f", all that {bound} allows"
    if all(engine.mesh.gather(engine.has_graphs)):
        text += ". Batches run as CUDA graphs"
    return f"{text}."
