"""Inference through the generation engine: sampling, and scoring of rows that share prefixes."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.generation.engine import Engine
from stagerun.generation.replicas import Progress, run_on_replicas
from stagerun.generation.request import NO_TARGET, Request
from stagerun.generation.scheduler import Stats
from stagerun.generation.sizing import CacheSize
from stagerun.runtime.generation import Generator, unshared_length
from stagerun.runtime.setup import Setup
from stagerun.store.results.lines import Result

_SCORED_ROWS_IN_FLIGHT = 1024
_ROWS_SAMPLED = 256


def generation(setup: Setup, generator: Generator, feed: Feed, rows: range) -> Iterator[Progress[Result]]:
    corpus = feed.rows
    assert isinstance(corpus, Corpus)
    job, engine, console, task = setup.job, generator.engine, setup.console, setup.job.task("infer")
    generates, captured = job.generates("infer"), setup.activation_writer.wanted_rows
    sampling = generator.sampling._replace(samples=job.infer.samples, logprobs=job.infer.token_logprobs)

    def request_of(row: int) -> Request | Result:
        if not (pieces := corpus.fit.pieces(corpus[row])):
            return {"error": corpus.fit.why_left_out(corpus[row])}
        tokens, labelled = pieces[0].tokens, pieces[0].labelled
        if generates:
            return Request(tokens.tolist(), sampling, row, captured=row in captured)
        end = np.flatnonzero(labelled)[-1]
        targets = np.where(labelled, tokens.astype(np.int64), NO_TARGET)[1 : end + 1]
        return Request(tokens[:end].tolist(), targets=targets)

    max_length = generator.within_context(corpus.longest + (job.infer.max_new_tokens if generates else 0))
    slots = generator.slots_for(len(rows), sampling.samples) if generates else _SCORED_ROWS_IN_FLIGHT
    first = (it for it in map(request_of, rows[:_ROWS_SAMPLED]) if isinstance(it, Request))
    balances = job.balances_replicas and setup.mesh.replicas > 1
    with engine.running(max_length, slots, unshared_length(list(first)) if generates else 0) as size:
        if generates and size:
            console.say(_described(engine, size, "infer.cache_gb" if job.infer.cache_gb else "the memory"))
        for notice in generator.notices:
            console.say(notice)
        yield from run_on_replicas(engine, rows, request_of, task.result_of, generator.before_lap, balances)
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


def _described(engine: Engine, size: CacheSize, bound: str) -> str:
    """A collective."""
    text = f"Generating up to {size.slots} completions at a time on each replica, with up to "
    text += f"{size.bytes / 2**30:.3g} GB of cache on a rank"
    if size.is_bound:
        text += f", all that {bound} allows"
    if all(engine.mesh.gather(engine.has_graphs)):
        text += ". Batches run as CUDA graphs"
    return f"{text}."
