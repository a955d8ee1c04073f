"""One rank's part of the engine, which generates completions, or scores tokens, with continuous batching.

The first stage plans a batch, every stage runs it, and the last stage sends the sampled tokens back to the
first. This ring holds a batch for each rank, so that each always has one to work on.

On a GPU a batch is planned before the tokens that it continues have come back, and they are filled in later.
So the host plans, and checks for stops, while the GPU computes. A sequence that stops wastes one token.
"""

import contextlib
import itertools
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagerun.generation import drafts, graphs
from stagerun.generation.grammar import Grammars
from stagerun.generation.plan import NO_MATCH, Answer, BatchPlan, fill_in
from stagerun.generation.request import Completion, Request
from stagerun.generation.ring import Ring
from stagerun.generation.runner import Capturing, StageRunner
from stagerun.generation.sampling import Sampled, Sampler
from stagerun.generation.scheduler import Limits, Scheduler
from stagerun.generation.sizing import CacheSize, choose_rings, room_for_cache, size_cache, slots_that_fit
from stagerun.generation.stopping import StopChecker
from stagerun.models import rotary
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.head import TokenScores
from stagerun.models.kv_cache import RING_CHUNK, KVCache, blocks_for
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline.schedules import Schedule
from stagerun.spec.sampling import ROWS_IN_FLIGHT, Sampling

# On a CPU, a pass of about this many tokens spends as long on arithmetic as on reading the weights.
_CPU_DRAFT_TOKENS = 24


class EngineConfig(NamedTuple):
    tokenizer: Any
    end_tokens: frozenset[int]
    batch_tokens: int | None
    """The most prompt tokens in a batch. None if the model cannot use a cache, and runs whole sequences."""
    free_bytes: float
    """What this rank has left beside the model."""
    cache_gb: float | None = None
    compresses: bool = False
    """Whether hidden states travel as int8."""
    uses_graphs: bool = False
    """CUDA graphs need weights that stay in place, and hold memory of their own."""
    capturing: Capturing | None = None
    follows_cache: bool = False
    """If set, it has more slots than ROWS_IN_FLIGHT only where the cache holds them all at full length."""
    spare_bytes: float = 0
    """What this rank has left while it trains. A cache that fits in there is kept, along with its graphs."""
    speculates: bool = True


def plans_ahead_on(device: torch.device) -> bool:
    return device.type != "cpu"


class Engine:
    """Every rank of a pipeline makes the same calls, and the first rank gets the completions.

        with engine.running(max_length=2048, slots=64):
            engine.add_request("a", Request(prompt, Sampling(temperature=0.7)))
            finished = engine.step()

    Outside `running` it holds at most `spare_bytes`, so the model can train, and it remembers no prefix.
    """

    def __init__(
        self, model: TransformersRankModel, mesh: Mesh, schedule: Schedule, config: EngineConfig
    ) -> None:
        self.mesh, self._model, self._config = mesh, model, config
        self._ring = Ring(mesh, schedule, config.compresses)
        self._is_v = schedule.v_shaped
        self._grammars = Grammars(config.tokenizer, config.end_tokens)
        self._stop_checker = StopChecker(config.tokenizer, config.end_tokens)
        self._runners = [StageRunner(model, stage, config.capturing) for stage in model.stages]
        self._kept_for: Hashable = None
        """If the runners keep their caches: all that their graphs depend on."""

    def check(self, sampling: Sampling) -> None:
        """Raises now the JobError that a request with these settings would."""
        if sampling.grammar:
            self._grammars.matcher(sampling.grammar)

    @contextlib.contextmanager
    def running(self, max_length: int, slots: int, usual_length: int = 0) -> Iterator[CacheSize | None]:
        """A collective. It makes a cache for up to `slots` sequences of up to `max_length` tokens.

        It scores if the model gives losses, and else samples. At the end, unfinished requests are dropped.
        Given a `usual_length`, it may give up prefix caching for a cache that is much smaller at that length.
        """
        model, ranks = self._model.eval(), self.mesh.pipeline_size
        self.scores = model.gives_losses
        self.depth = ranks * (2 if self.scores else 1)
        """The batches in the ring. Scoring waits for no sampled token, so its batches can queue up."""
        size, self.limits = None, Limits(max_length, ranks, ranks)
        if self._config.batch_tokens:
            size, self.limits = self._make_cache(max_length, slots, self._config.batch_tokens, usual_length)
        self._scheduler = Scheduler(self.limits, self._stop_checker.completion)
        self._plans_ahead = bool(size) and not self.scores and plans_ahead_on(model.device)
        self._sampled: Sampled | None = None
        """With a single stage that plans ahead: the batch that the device is on."""
        self.stats = self._scheduler.stats
        self._sampler = Sampler(self.limits.slots, self._config.end_tokens, self._grammars)
        self._in_flight = self._behind = 0
        """The batches that have no answer yet, and those that this rank's second stage has yet to run."""
        try:
            yield size
            self._drain()
        finally:
            del self._scheduler, self._sampler, self._sampled
            for runner in () if self.keeps_cache else self._runners:
                runner.release()

    @property
    def has_graphs(self) -> bool:
        return all(runner.has_graphs for runner in self._runners)

    @property
    def keeps_cache(self) -> bool:
        """Whether this rank's cache and graphs outlast `running`."""
        return self._kept_for is not None

    @property
    def wants_requests(self) -> bool:
        """False once enough are waiting to keep it busy. A caller with many rows adds them until then."""
        return self._model.is_first and self._scheduler.wants_requests

    @property
    def backlog(self) -> int:
        """How many sequences wait, beyond those that can start at once."""
        return self._scheduler.backlog

    def add_request(self, request_id: Hashable, request: Request) -> None:
        """It may come between any two steps. Only the first rank needs it."""
        if (request.targets is not None) != self.scores:
            raise ValueError("A request must have targets if the engine scores, and none if it samples.")
        if self._model.is_first:
            self._scheduler.add(request_id, request)
        if self._model.images and self._model.images.tower:
            self._model.images.tower.expect(request.images)

    def drop(self, request_id: Hashable) -> None:
        """Frees the cache of a request that has paused."""
        if self._model.is_first:
            self._scheduler.drop(request_id)

    def step(self) -> dict[Any, list[Completion]]:
        """Runs one batch. Returns the requests that have finished, with a completion for each sample."""
        finished, runner = {}, self._runners[0]
        if not self._model.is_first:
            self._pass_on(runner)
        elif self._plans_ahead and runner.is_last:
            finished = self._step_on_device(runner)
        else:
            finished = self._start_batch(runner)
        self._behind += len(self._runners) - 1
        if self._is_v:
            # The second stage lags by as many batches as the later ranks can work on.
            self._catch_up(self.mesh.pipeline_size - 1 - runner.stage)
        elif self._behind == self.depth:
            # In an interleaved schedule, all the batches go through one stage, and then through the other.
            self._catch_up(0)
        return finished

    def _start_batch(self, runner: StageRunner) -> dict[Hashable, list[Completion]]:
        scheduler = self._scheduler
        if self._in_flight < self.depth:
            self._in_flight += 1
            self._run(runner, scheduler.plan())
            return {}
        plan = scheduler.plan(ahead=True) if self._plans_ahead and not scheduler.needs_answer else None
        answer = Answer.unpacked(self._ring.receive(0))
        if not plan:
            finished = scheduler.advance(answer)
            self._run(runner, scheduler.plan())
            return finished
        fill_in(plan.tokens, answer.tokens)
        self._run(runner, plan)
        return scheduler.advance(answer)

    def _step_on_device(self, runner: StageRunner) -> dict[Hashable, list[Completion]]:
        """With a single stage the tokens pass from batch to batch on the device, which so never runs dry."""
        before, finished = self._sampled, {}
        if before and self._scheduler.needs_answer:
            finished = self._scheduler.advance(before.answer())
            before = None
        plan = self._scheduler.plan(ahead=bool(before))
        outputs = runner.run(plan, [], before.tokens if before else None)
        finished = self._scheduler.advance(before.answer()) if before else finished
        self._sampled = self._sample(plan, outputs[0] if outputs else torch.empty(0))
        return finished

    def _catch_up(self, lag: int) -> None:
        while self._behind > lag:
            self._behind -= 1
            self._pass_on(self._runners[1])

    def _drain(self) -> None:
        """Receives all that is in the ring, in the order in which it was sent."""
        while self._behind and not self._is_v:
            self.step()
        self._catch_up(0)
        for _ in range(self._in_flight):
            self._ring.receive(0)
        self._ring.wait_for_sends()

    def _pass_on(self, runner: StageRunner) -> None:
        self._run(runner, BatchPlan.unpacked(self._ring.receive(runner.stage)))

    def _run(self, runner: StageRunner, plan: BatchPlan) -> None:
        model, ring, stage = self._model, self._ring, runner.stage
        count = len(plan.tokens)
        likes = model.boundary(stage - 1) if count and stage else ()
        outputs = runner.run(plan, [ring.receive_hidden(stage, count, like) for like in likes])
        if runner.is_last:
            ring.send(stage, (self._answer(plan, outputs[0]) if outputs else Answer.blank(0)).packed())
        else:
            ring.send(stage, plan.packed())
            for tensor, like in zip(outputs, model.boundary(stage) if count else (), strict=True):
                ring.send_hidden(stage, tensor, like)

    def _answer(self, plan: BatchPlan, output: Tensor) -> Answer:
        if not self.scores:
            return self._sample(plan, output).answer()
        scores = TokenScores.of(output.cpu().numpy())
        tokens = np.where(scores.is_greedy, plan.targets, NO_MATCH)
        return Answer(tokens, scores.logprobs, np.zeros(len(tokens)), scores.top)

    def _sample(self, plan: BatchPlan, logits: Tensor) -> Sampled:
        if len(plan.targets):
            answer = self._sampler.check_drafts(plan, logits)
            return Sampled(torch.empty(0), lambda: answer)
        return self._sampler.sample(plan.admissions, plan.sampled_slots.tolist(), logits)

    def _make_cache(
        self, max_length: int, slots: int, batch_tokens: int, usual_length: int
    ) -> tuple[CacheSize, Limits]:
        model, mesh, config = self._model, self.mesh, self._config
        trials = [runner.trial_cache() for runner in self._runners]
        whole_images = bool(model.images and model.images.route.both_ways != "none")
        # An image may be longer than a ring buffer allows a chunk to be.
        if not whole_images:
            choose_rings(
                mesh, trials, max_length, usual_length, room_for_cache(config.free_bytes, 0), config.cache_gb
            )
        if self.scores:
            # A scored sequence needs its blocks only while its batches are in the ring.
            blocks, logits = (self.depth + 2) * blocks_for(batch_tokens + max_length) + 2 * slots, 0.0
        else:
            vocabulary = model.model.config.get_text_config().vocab_size if model.is_last else 0
            each = vocabulary / mesh.pipeline_size
            if config.follows_cache:
                fit = min(
                    mesh.gather(slots_that_fit(trials, max_length, config.free_bytes, each, config.cache_gb))
                )
                slots = int(min(slots, max(fit, ROWS_IN_FLIGHT)))
            blocks, logits = slots * blocks_for(max_length), slots * vocabulary / mesh.pipeline_size
        room = room_for_cache(config.free_bytes, logits)
        size = size_cache(mesh, trials, slots, blocks, max_length, room, config.cache_gb, usual_length)
        self._give_caches(trials, size, max_length, batch_tokens)
        if not (self.has_graphs and size.bytes <= room_for_cache(config.spare_bytes, logits)):
            self._kept_for = None
        # Keys that depend on the length of their whole sequence can be neither shared nor recomputed.
        rescales = rotary.rescales(model.model, max_length)
        own = [
            (it.is_all_in_blocks, it.has_only_keys, not any(it.rings), it.device.type != "cpu")
            for it in trials
        ]
        everyones = itertools.chain.from_iterable(mesh.gather(own))
        shares, can_rewind, lacks_rings, on_gpus = map(all, zip(*everyones, strict=True))
        speculates = config.speculates and can_rewind and not (rescales or self.scores)
        return size, Limits(
            max_length,
            size.slots,
            mesh.pipeline_size,
            size.blocks,
            batch_tokens,
            shares=shares and not rescales,
            reserves=rescales,
            switching_lengths=rotary.switching_lengths(model.model),
            chunk_tokens=sys.maxsize if lacks_rings else RING_CHUNK,
            draft_tokens=(drafts.MOST_TOKENS if on_gpus else _CPU_DRAFT_TOKENS) if speculates else 0,
            whole_images=whole_images,
        )

    def _give_caches(
        self, trials: list[KVCache], size: CacheSize, max_length: int, batch_tokens: int
    ) -> None:
        """A kept cache may have more blocks. Any other difference could change how a batch rounds."""
        model, shape = self._model, None
        if uses_graphs := self._config.uses_graphs and graphs.runs_on(model.device):
            # The longest prompt changes from step to step, and the block table should not.
            max_length = 1 << (max_length - 1).bit_length()
            addresses = (it.data_ptr() for it in itertools.chain(model.parameters(), model.buffers()))
            shape = (size.slots, max_length, *(tuple(it.rings) for it in trials), *addresses)
        kept = self._runners[0].cache
        if not (kept and kept.blocks >= size.blocks and self._kept_for == shape):
            for runner in self._runners:
                runner.release()
        self._kept_for, kept = shape, None
        for runner, trial in zip(self._runners, trials, strict=True):
            cache = runner.cache or KVCache(size.slots, max_length, size.blocks, model.device, trial.rings)
            runner.use_cache(cache, trial, batch_tokens, uses_graphs)
