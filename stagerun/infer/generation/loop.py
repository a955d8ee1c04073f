"""Generation, and scoring that shares prefixes.

The first stage plans a batch, every stage runs it, and the last answers. The ring holds a batch for each
stage, so each always has one to work on.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.infer.batch_inference import Advance
from stagerun.infer.generation.plan import NO_TARGET, DecodePlan, from_answer, to_answer
from stagerun.infer.generation.replies import RowQueue, StopRules, score_of
from stagerun.infer.generation.ring import Ring
from stagerun.infer.generation.runner import DecodeRunner
from stagerun.infer.generation.sampling import Sampler, Sampling
from stagerun.infer.generation.scheduler import GenerationScheduler, Limits, Request
from stagerun.infer.generation.schema import SchemaGuide
from stagerun.infer.generation.sizing import CacheSize, size_cache
from stagerun.models import rotary
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kv_cache import KVCache, blocks_for
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.setup import Setup
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.results import Result
from stagerun.tasks.score import Score

# The ranks exchange their results this often.
_LAPS_BETWEEN_MEETINGS = 8
# How far rows may run ahead of one that is slow to end, in multiples of the rows in flight.
_LEAD = 64
# A replica takes so many rows at a time, since neighbours are the likeliest to share a prefix.
_SCORED_NEIGHBOURS = 16
_SCORED_ROWS = 1024
# Sampling's copies of the logits, for each of their values.
_SAMPLING_BYTES = 40
# Of the memory that is left. The rest is for a batch of many prompts, and for CUDA graphs.
_CACHE_SHARE = 0.8


def generation(
    setup: Setup, rank_model: RankModel, feed: Feed, rows: range, watchdog: Watchdog, placement: Placement
) -> Iterator[Advance]:
    assert isinstance(rank_model, TransformersRankModel) and isinstance(feed.rows, Corpus)
    mesh, engine = setup.mesh, _Engine(setup, rank_model, feed, placement)
    together = 1 if engine.sampler else _SCORED_NEIGHBOURS
    own_rows = (row for row in rows if row // together % mesh.replicas == mesh.replica)
    queue = RowQueue(feed.rows, own_rows, setup.job.infer.samples if engine.sampler else 0)
    laps = _LAPS_BETWEEN_MEETINGS if engine.limits.blocks and engine.sampler else 1
    done, ahead, last_meeting = rows.start, set[int](), None
    while done < rows.stop:
        queue.horizon = done + _LEAD * engine.limits.slots * mesh.replicas
        tokens = 0
        for _ in range(laps * engine.depth):
            watchdog.allow_step("A turn of generation")
            tokens += engine.turn(queue)
        # A meeting's news is read at the next one, so that no rank waits for another to get there.
        meeting, last_meeting = last_meeting, mesh.gather_later((queue.take_results(), tokens))
        if meeting:
            news = meeting.result()
            found = {row: result for results, _ in news for row, result in results.items()}
            ahead |= found.keys()
            while done in ahead:
                ahead.remove(done)
                done += 1
            yield Advance(found, done, sum(count for _, count in news))
    if last_meeting:
        last_meeting.result()
    engine.close()


class _Engine:
    """One rank's part. Only the first stage's scheduler has rows, and only the last stage's sampler."""

    def __init__(self, setup: Setup, stage: TransformersRankModel, feed: Feed, placement: Placement) -> None:
        assert isinstance(setup.backend, TransformersBackend)
        self._setup, self._stage, self._backend = setup, stage, setup.backend
        job, mesh = setup.job, setup.mesh
        self._runner = DecodeRunner(stage, setup.activation_writer)
        self._ring = Ring(mesh, job.parallel.compress == "int8")
        generates = job.generates("infer")
        self.depth = mesh.pipeline_size * (1 if generates else 2)
        """The batches in the ring. Those of scoring wait for no answer, so they can queue up."""
        if self._backend.caches:
            self.limits = self._make_cache(generates, self._backend.longest_row(feed), placement)
        else:
            self.limits = Limits(mesh.pipeline_size, mesh.pipeline_size, 0, 0)
        self.sampler = self._make_sampler() if generates else None
        self._scheduler = GenerationScheduler(
            self.limits,
            self._judge(),
            setup.activation_writer.wanted_rows.__contains__,
            names_entrants=bool(self.sampler and self.sampler.looks_back),
        )
        self._under_way = 0

    def turn(self, queue: RowQueue) -> int:
        """Runs one batch. The first stage returns the tokens that were drawn or scored meanwhile."""
        stage, ring = self._stage, self._ring
        tokens: list[int] = []
        if stage.is_first:
            if self._under_way == self.depth:
                tokens, logprobs = from_answer(ring.receive_integers())
                for request in self._scheduler.advance(tokens, logprobs):
                    queue.add(request)
                self._under_way -= 1
            plan = self._scheduler.plan(queue)
            self._under_way += 1
        else:
            plan = DecodePlan.from_array(ring.receive_integers())
        [index], count = stage.stages, len(plan.tokens)
        likes = stage.boundary(index - 1) if count and index else ()
        outputs = self._runner.run(plan, [ring.receive_hidden(count, like) for like in likes])
        if stage.is_last:
            ring.send_integers(self._answer(plan, outputs))
        else:
            ring.send_integers(plan.to_array())
            for tensor, like in zip(outputs, stage.boundary(index) if count else (), strict=True):
                ring.send_hidden(tensor, like)
        return len(tokens)

    def close(self) -> None:
        for _ in range(self._under_way):
            self._ring.receive_integers()
        self._ring.close()
        counts = self._setup.mesh.gather((self._scheduler.borrowed_tokens, self._scheduler.prompt_tokens))
        borrowed, total = map(sum, zip(*counts, strict=True))
        if borrowed:
            self._setup.console.say(f"Shared prefixes spared {borrowed:,} of {total:,} tokens of input.")

    def _answer(self, plan: DecodePlan, outputs: list[Tensor]) -> np.ndarray:
        if not outputs:
            return np.empty(0, np.int64)
        if self.sampler:
            return to_answer(*self.sampler.draw(plan, outputs[0]))
        return to_answer(plan.targets[plan.targets != NO_TARGET], -outputs[0].cpu().numpy())

    def _make_cache(self, generates: bool, positions: int, placement: Placement) -> Limits:
        job, mesh, stage = self._setup.job, self._setup.mesh, self._stage
        prompt_tokens, room = self._backend.batch_tokens(), placement.room_for_cache * _CACHE_SHARE
        if generates:
            slots = job.infer.rows_in_flight
            blocks = slots * blocks_for(positions)
            if stage.is_last:
                logits = slots * stage.model.config.get_text_config().vocab_size / mesh.pipeline_size
                room = max(room - _SAMPLING_BYTES * logits, room / 2)
        else:
            slots = _SCORED_ROWS
            blocks = (self.depth + 2) * blocks_for(prompt_tokens + positions) + 2 * slots
        trial = self._runner.trial_cache()
        size = size_cache(mesh, trial, slots, blocks, positions, room, job.infer.cache_gb)
        is_static = not (stage.sharded or placement.layout.offloads("weights") or job.capture.on)
        cache = KVCache(size.slots, positions, size.blocks, stage.device)
        self._runner.use_cache(cache, trial, prompt_tokens + size.slots, is_static)
        # Keys that depend on the length of their whole row can be neither shared nor made again.
        rescales = rotary.rescales(stage.model, positions)
        shares = all(mesh.gather(trial.is_all_in_blocks)) and not rescales
        if generates:
            self._announce(size)
        switches = rotary.switching_lengths(stage.model)
        reserved = positions if rescales else 0
        return Limits(size.slots, mesh.pipeline_size, size.blocks, prompt_tokens, shares, reserved, switches)

    def _announce(self, size: CacheSize) -> None:
        text = f"Generating up to {size.slots} replies at a time on each replica, with up to "
        text += f"{size.bytes / 2**30:.3g} GB of cache on a rank"
        if size.is_bound:
            bound = "infer.cache_gb" if self._setup.job.infer.cache_gb else "the memory"
            text += f", all that {bound} allows"
        if all(self._setup.mesh.gather(self._runner.has_graphs)):
            text += ". Batches run as CUDA graphs"
        self._setup.console.say(f"{text}.")

    def _make_sampler(self) -> Sampler:
        job, source = self._setup.job, self._backend.source
        sampling = Sampling.of(job.infer, source.generation_config)
        if job.infer.generation_config:
            self._setup.console.say(f"With generation_config.json, the sampling is: {sampling.describe()}.")
        seed = job.train.seed if job.infer.seed is None else job.infer.seed
        guide = (
            SchemaGuide(job.infer.schema, source.tokenizer, source.end_tokens) if job.infer.schema else None
        )
        return Sampler(sampling, seed, self.limits.slots, job.infer.token_logprobs, guide)

    def _judge(self) -> Callable[[Request], Result | None]:
        job, source = self._setup.job, self._backend.source
        if not self.sampler:
            return functools.partial(score_of, Score(job))
        keys = job.infer
        return StopRules(
            source.tokenizer,
            source.end_tokens,
            keys.stop or [],
            keys.max_new_tokens,
            source.max_positions,
            keys.special_tokens,
            keys.token_logprobs,
        ).result
