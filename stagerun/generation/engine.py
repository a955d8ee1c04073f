"""One rank's part in generation, and in scoring that shares prefixes.

The first stage plans a batch, every stage runs it, and the last answers. The ring holds a batch for each
rank, so each always has one to work on.
"""

import functools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from stagerun.generation.detokenizer import Detokenizer
from stagerun.generation.plan import NO_TARGET, DecodePlan, from_answer, to_answer
from stagerun.generation.replies import RowQueue, StopRules, score_of
from stagerun.generation.ring import Ring
from stagerun.generation.runner import DecodeRunner
from stagerun.generation.sampling import Draws, Sampler
from stagerun.generation.scheduler import GenerationScheduler, Limits, Request
from stagerun.generation.schema import SchemaGuide
from stagerun.generation.sizing import CacheSize, size_cache
from stagerun.generation.token_rules import TokenRules
from stagerun.models import rotary
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kv_cache import KVCache, blocks_for
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.setup import Setup
from stagerun.spec.sampling import described, sampling_of
from stagerun.store.results import Result
from stagerun.tasks.score import Score

_SCORED_ROWS = 1024
# Sampling's copies of the logits, for each of their values.
_SAMPLING_BYTES = 40
# Of the memory that is left. The rest is for a batch of many prompts, and for CUDA graphs.
_CACHE_SHARE = 0.8


class Engine:
    """Only the first stage's scheduler has rows, and only the last stage's sampler.

    `positions` is the length of the longest row, with its reply.
    """

    def __init__(
        self,
        setup: Setup,
        model: TransformersRankModel,
        positions: int,
        placement: Placement,
        draws: Draws | None = None,
    ) -> None:
        self._draws = draws
        assert isinstance(setup.backend, TransformersBackend)
        self._setup, self._model, self._backend = setup, model, setup.backend
        job, mesh = setup.job, setup.mesh
        self._runners = [DecodeRunner(model, stage, setup.activation_writer) for stage in model.stages]
        self._ring = Ring(mesh, placement.layout, job.parallel.compress == "int8")
        self._in_training, generates = setup.kind == "train", job.draws_replies(setup.kind)
        self.depth = mesh.pipeline_size * (1 if generates else 2)
        """The batches in the ring. Those of scoring wait for no answer, so they can queue up."""
        if self._backend.caches:
            self.limits = self._make_cache(generates, positions, placement)
        else:
            self.limits = Limits(mesh.pipeline_size, mesh.pipeline_size, 0, 0)
        self.sampler = self._make_sampler() if generates else None
        self._scheduler = GenerationScheduler(
            self.limits,
            self._judge(),
            (range(0) if self._in_training else setup.activation_writer.wanted_rows).__contains__,
            names_entrants=bool(self.sampler and self.sampler.looks_back),
        )
        self._under_way = 0
        self._is_v = placement.layout.schedule.v_shaped
        self._unreturned = 0
        """In a V: the batches that this rank's first stage has run, and its second has not."""

    def lap(self, queue: RowQueue) -> int:
        """Runs `depth` batches. The first stage returns the tokens that were drawn or scored meanwhile."""
        if self._is_v:
            return sum(self._turn_in_a_v(queue) for _ in range(self.depth))
        # A rank with two stages runs all the batches through one, and then through the other.
        return sum(self._turn(runner, queue) for runner in self._runners for _ in range(self.depth))

    def close(self) -> None:
        for _ in range(self._unreturned):
            self._pass_on(self._runners[1])
        for _ in range(self._under_way):
            self._ring.receive_integers(0)
        self._ring.close()
        counts = self._setup.mesh.gather((self._scheduler.borrowed_tokens, self._scheduler.prompt_tokens))
        borrowed, total = map(sum, zip(*counts, strict=True))
        if borrowed and not self._in_training:
            self._setup.console.say(f"Shared prefixes spared {borrowed:,} of {total:,} tokens of input.")

    def _turn(self, runner: DecodeRunner, queue: RowQueue) -> int:
        if runner.stage:
            self._pass_on(runner)
            return 0
        tokens: list[int] = []
        if self._under_way == self.depth:
            tokens, logprobs = from_answer(self._ring.receive_integers(0))
            for request in self._scheduler.advance(tokens, logprobs):
                queue.add(request)
            self._under_way -= 1
        self._under_way += 1
        self._run(runner, self._scheduler.plan(queue))
        return len(tokens)

    def _turn_in_a_v(self, queue: RowQueue) -> int:
        """The two stages alternate. The second lags by as many batches as the later ranks can work on."""
        down, up = self._runners
        tokens = self._turn(down, queue)
        if self._unreturned < self._setup.mesh.pipeline_size - 1 - down.stage:
            self._unreturned += 1
        else:
            self._pass_on(up)
        return tokens

    def _pass_on(self, runner: DecodeRunner) -> None:
        self._run(runner, DecodePlan.from_array(self._ring.receive_integers(runner.stage)))

    def _run(self, runner: DecodeRunner, plan: DecodePlan) -> None:
        model, ring, stage = self._model, self._ring, runner.stage
        count = len(plan.tokens)
        likes = model.boundary(stage - 1) if count and stage else ()
        outputs = runner.run(plan, [ring.receive_hidden(stage, count, like) for like in likes])
        if runner.is_last:
            ring.send_integers(stage, self._answer(plan, outputs))
        else:
            ring.send_integers(stage, plan.to_array())
            for tensor, like in zip(outputs, model.boundary(stage) if count else (), strict=True):
                ring.send_hidden(stage, tensor, like)

    def _answer(self, plan: DecodePlan, outputs: list[Tensor]) -> np.ndarray:
        if not outputs:
            return np.empty(0, np.int64)
        if self.sampler:
            return to_answer(*self.sampler.draw(plan, outputs[0]))
        return to_answer(plan.targets[plan.targets != NO_TARGET], -outputs[0].cpu().numpy())

    def _make_cache(self, generates: bool, positions: int, placement: Placement) -> Limits:
        job, mesh, stage = self._setup.job, self._setup.mesh, self._model
        prompt_tokens, room = self._backend.batch_tokens(), placement.room_for_cache * _CACHE_SHARE
        if generates:
            slots = job.infer.rows_in_flight
            if self._draws:
                slots = min(slots, -(-len(self._draws.rows) // mesh.replicas) * self._draws.samples)
            blocks = slots * blocks_for(positions)
            if stage.is_last:
                logits = slots * stage.model.config.get_text_config().vocab_size / mesh.pipeline_size
                room = max(room - _SAMPLING_BYTES * logits, room / 2)
        else:
            slots = _SCORED_ROWS
            blocks = (self.depth + 2) * blocks_for(prompt_tokens + positions) + 2 * slots
        trials = [runner.trial_cache() for runner in self._runners]
        size = size_cache(mesh, trials, slots, blocks, positions, room, job.infer.cache_gb)
        is_static = not (stage.sharded or placement.layout.offloads("weights") or job.capture.on)
        for runner, trial in zip(self._runners, trials, strict=True):
            cache = KVCache(size.slots, positions, size.blocks, stage.device)
            # Graphs would keep their memory from training.
            runner.use_cache(cache, trial, prompt_tokens + size.slots, is_static and not self._in_training)
        # Keys that depend on the length of their whole row can be neither shared nor made again.
        rescales = rotary.rescales(stage.model, positions)
        shares = all(mesh.gather(all(it.is_all_in_blocks for it in trials))) and not rescales
        if generates and not self._in_training:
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
        if all(self._setup.mesh.gather(self._runners[0].has_graphs)):
            text += ". Batches run as CUDA graphs"
        self._setup.console.say(f"{text}.")

    def _make_sampler(self) -> Sampler:
        job, source = self._setup.job, self._backend.source
        sampling = sampling_of(job, self._setup.kind, source.generation_config)
        if not self._in_training:
            for line in described(sampling, job.infer, source.generation_config):
                self._setup.console.say(line)
        seed = job.train.seed if job.infer.seed is None else job.infer.seed
        guide = (
            SchemaGuide(job.infer.schema, source.tokenizer, source.end_tokens) if job.infer.schema else None
        )
        rules = TokenRules(sampling, source.end_tokens, job.infer.max_new_tokens)
        if self._draws:
            return Sampler(sampling, rules, self._draws.seed, self.limits.slots, False, guide, self._draws)
        return Sampler(sampling, rules, seed, self.limits.slots, job.infer.token_logprobs, guide)

    def _judge(self) -> Callable[[Request], Result | None]:
        job, source = self._setup.job, self._backend.source
        if not self.sampler:
            return functools.partial(score_of, Score(job))
        keys, sampling = job.infer, self.sampler.sampling
        return StopRules(
            Detokenizer(source.tokenizer, [*(keys.stop or ()), *sampling.stop_strings], keys.special_tokens),
            source.end_tokens,
            sampling,
            keys.max_new_tokens,
            source.max_positions,
            bool(keys.schema),
            keys.token_logprobs or bool(self._draws),
        ).result
