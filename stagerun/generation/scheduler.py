"""Chooses the tokens of each batch. It knows sequences, slots and blocks, and no tensors."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from stagerun.data.images.image import identities
from stagerun.generation.blocks import BlockPool
from stagerun.generation.plan import NO_MATCH, UNUSED, Admission, Answer, BatchPlan
from stagerun.generation.request import NO_TARGET, Completion, Request
from stagerun.generation.sequence import Sequence
from stagerun.models.kv_cache import BLOCK, PromptChunk, blocks_for
from stagerun.spec.sampling import Sampling

# In a pipeline, new prompts enter over about this many batches. All at once, they would keep stages waiting.
_BATCHES_FOR_A_PROMPT = 6
# How much should be waiting, so that it knows which prefixes will be wanted again.
_SEQUENCES_AHEAD, _TOKENS_AHEAD = 256, 2**19


@dataclass(frozen=True)
class Limits:
    max_length: int
    slots: int
    stages: int
    blocks: int = 0
    """0 if there is no cache, so that each batch is one whole sequence."""
    batch_tokens: int = 0
    """The most prompt tokens in a batch."""
    shares: bool = False
    reserves: bool = False
    """If set, each sequence takes the blocks for `max_length` at once, and so is never preempted."""
    switching_lengths: frozenset[int] = frozenset()
    """A sequence that grows past one of these gets other rotary positions, and is computed again."""
    chunk_tokens: int = sys.maxsize
    """The most prompt tokens of one sequence in a batch."""
    draft_tokens: int = 0
    """A batch of fewer sequences may be filled up to this many tokens with drafts."""
    whole_images: bool = False
    """Whether no chunk may end inside an image, since its tokens see each other both ways."""


@dataclass
class Stats:
    prompt_tokens: int = 0
    shared_tokens: int = 0
    """The prompt tokens that came from the cache."""
    output_tokens: int = 0
    guessed_tokens: int = 0
    """The output tokens that a draft had right, and that so needed no pass of their own."""


@dataclass
class _Batch:
    decoding: list[Sequence] = field(default_factory=list)
    chunks: list[int] = field(default_factory=list)
    """The fields of each `PromptChunk`, one after another."""
    tokens: list[int] = field(default_factory=list)
    work: list[tuple[Sequence, PromptChunk]] = field(default_factory=list)
    """All that runs besides the sequences that are decoding."""
    assigned: list[tuple[int, int, int]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)


class Scheduler:
    """The oldest sequence comes first. When the blocks run out, the youngest is preempted."""

    def __init__(self, limits: Limits, completion_of: Callable[[Sequence], Completion | None]) -> None:
        """`completion_of` gives None for a sequence that has not finished."""
        self._limits, self._completion_of = limits, completion_of
        self.pool, self.stats = BlockPool(limits.blocks), Stats()
        self._free_slots = list(reversed(range(limits.slots)))
        self._sampling_in_slot: dict[int, Sampling] = {}
        self._waiting: deque[Sequence] = deque()
        self._waiting_tokens = 0
        self._running: list[Sequence] = []
        self._paused: dict[Hashable, Sequence] = {}
        """They have finished, and keep their slots and blocks for as long as no other sequence needs them."""
        self._resumed: list[Sequence] = []
        """They have taken over those of a paused one, and run from the next batch on."""
        self._to_capture: deque[Sequence] = deque()
        self._completions: dict[Hashable, dict[int, Completion]] = {}
        """For each unfinished request, those of its samples that have finished."""
        self._in_flight: deque[list[tuple[Sequence, int]]] = deque()
        """For each batch in the ring: its sequences, with how many of the answer's tokens each gets."""
        self._number = 0
        self._usual_prompt = float(limits.batch_tokens)
        """A running mean of the tokens that a new sequence has to prefill."""

    @property
    def wants_requests(self) -> bool:
        has_room = len(self._waiting) < len(self._free_slots) + _SEQUENCES_AHEAD
        return has_room and self._waiting_tokens < _TOKENS_AHEAD

    @property
    def backlog(self) -> int:
        """How many sequences wait, beyond those that the next batches can start."""
        is_sampling = not self._waiting or self._waiting[0].request.targets is None
        return len(self._waiting) - len(self._free_slots) * is_sampling

    @property
    def needs_answer(self) -> bool:
        """Whether the next plan should wait for the oldest answer, since drafts need all the tokens."""
        return any(count > 1 or (count and self._guesses(it)) for it, count in self._in_flight[0])

    def add(self, request_id: Hashable, request: Request) -> None:
        if request_id in self._completions:
            raise ValueError(f"Request {request_id!r} is already running.")
        if not 0 < len(request.prompt) <= self._limits.max_length:
            raise ValueError(f"A prompt must have from 1 to {self._limits.max_length} tokens.")
        if request.targets is not None and (request.targets == NO_TARGET).all():
            raise ValueError("A request to score must have a target.")
        self._completions[request_id] = {}
        before = self._paused.get(request_id)
        if before and before.cached < len(request.prompt):
            # A batch that was planned ahead may still answer the old sequence, so this is a new one.
            sequence = Sequence(request_id, request, 0, self._limits.max_length)
            sequence.slot, sequence.blocks, sequence.cached = before.slot, before.blocks, before.cached
            sequence.shares_prefix = self._paused.pop(request_id).shares_prefix
            return self._resumed.append(sequence)
        self.drop(request_id)
        prompt = identities(request.prompt, request.images).tolist() if request.images else request.prompt
        for index in range(request.sampling.samples):
            sequence = Sequence(request_id, request, index, self._limits.max_length)
            if self._limits.shares:
                sequence.path = self.pool.expect(prompt, request.salt)
            self._waiting.append(sequence)
            self._waiting_tokens += sequence.prompt_length

    def drop(self, request_id: Hashable) -> None:
        if sequence := self._paused.pop(request_id, None):
            self._free(sequence)

    def plan(self, ahead: bool = False) -> BatchPlan:
        """A plan `ahead` comes before the answer to the oldest, and assumes that no sequence stops there."""
        self._number += 1
        batch = _Batch()
        if captured := self._to_capture.popleft() if self._to_capture else None:
            batch.work.append((captured, PromptChunk(0, 0, len(captured.tokens), len(captured.tokens))))
        else:
            due = [sequence for sequence, count in self._in_flight[0] if count] if ahead else []
            self._resume(batch)
            self._decode(batch, dict(zip(due, range(-len(due), 0), strict=True)))
            self._prefill(batch)
        chunks, tokens, targets = batch.chunks, batch.tokens, list[int]()
        predictors, sampled_slots = list(range(len(tokens))), chunks[::4]
        answered = [(sequence, 1) for sequence in batch.decoding]
        for sequence, chunk in sorted(batch.work, key=lambda it: it[1].length > 1):
            span, before = slice(chunk.start, chunk.start + chunk.length), len(predictors)
            if (own := sequence.request.targets) is not None:
                scored = np.flatnonzero(own[span] != NO_TARGET)
                predictors += (len(tokens) + scored).tolist()
                targets += own[span][scored].tolist()
            elif guesses := sequence.guesses:
                predictors += range(len(tokens), len(tokens) + chunk.length)
                targets += [*[NO_TARGET] * (before - len(targets)), *guesses, NO_TARGET]
                sampled_slots += [chunk.slot] * chunk.length
            elif span.stop == chunk.total and not captured:
                predictors.append(len(tokens) + chunk.length - 1)
                sampled_slots.append(chunk.slot)
            chunks += chunk
            tokens += sequence.tokens[span] + sequence.guesses
            answered.append((sequence, len(predictors) - before))
        self._in_flight.append(answered)
        if targets:
            targets += [NO_TARGET] * (len(predictors) - len(targets))
        return BatchPlan(
            np.array(chunks, np.int64).reshape(-1, 4),
            np.array(tokens, np.int64),
            np.array(predictors, np.int64),
            np.array(targets, np.int64),
            np.array(sampled_slots, np.int64),
            np.array(batch.assigned, np.int64),
            np.array(batch.copies, np.int64),
            batch.admissions,
            captured.request.row if captured else None,
            captured.request.images if captured else (),
        )

    def advance(self, answer: Answer) -> dict[Hashable, list[Completion]]:
        """Takes the answer to the oldest plan in the ring, and returns the requests that have finished."""
        tokens, logprobs, entropies = (it.tolist() for it in answer[:3])
        finished, end = {}, 0
        for sequence, count in self._in_flight.popleft():
            own = slice(end, end := end + count)
            if count and sequence.completion:
                # It had stopped before this batch, which was planned ahead.
                continue
            if count and sequence.request.targets is None:
                if top := sequence.request.sampling.top_logprobs:
                    sequence.top += list(answer.top[own, :top][answer.tokens[own] != UNUSED])
                self._extend(sequence, zip(tokens[own], logprobs[own], entropies[own], strict=True))
            elif count:
                self.stats.output_tokens += count
                sequence.logprobs += logprobs[own]
                sequence.top += list(answer.top[own]) if answer.top.size else []
                sequence.is_greedy &= NO_MATCH not in tokens[own]
                sequence.completion = self._completion_of(sequence)
            # A sequence that has a completion and gets no token is back from being captured.
            if sequence.completion and (not count or self._retire(sequence, sequence.completion)):
                samples = self._completions[sequence.request_id]
                samples[sequence.index] = sequence.completion
                if len(samples) == sequence.request.sampling.samples:
                    del self._completions[sequence.request_id]
                    finished[sequence.request_id] = [samples[index] for index in sorted(samples)]
        return finished

    def _extend(self, sequence: Sequence, answers: Iterable[tuple[int, float, float]]) -> None:
        if not self._limits.blocks or len(sequence.tokens) in self._limits.switching_lengths:
            sequence.cached = 0
        for number, (token, logprob, entropy) in enumerate(answers):
            if token == UNUSED or sequence.completion:
                break
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.entropy += entropy
            sequence.completion = self._completion_of(sequence)
            self.stats.output_tokens += 1
            self.stats.guessed_tokens += number > 0
        if sequence.guesses:
            # The keys of the wrong guesses are overwritten before anything reads them.
            sequence.cached, sequence.guesses = len(sequence.tokens) - 1, []

    def _guesses(self, sequence: Sequence) -> list[int]:
        rows = -(-len(self._running) // self._limits.stages) or 1
        most = min(self._limits.draft_tokens // rows - 1, sequence.max_length - len(sequence.tokens) - 1)
        # The more rows a pass has, the less a right guess saves, while a wrong one costs the same.
        return sequence.drafter.draft(most, 8 * rows // self._limits.draft_tokens) if most > 0 else []

    def _retire(self, sequence: Sequence, completion: Completion) -> bool:
        """Frees its slot. Returns false if it has to run once more."""
        failed = completion.error is not None
        self._running.remove(sequence)
        # Rotary positions that depend on a sequence's length make its keys useless to a longer one.
        can_go_on = self._limits.blocks and not (self._limits.reserves or self._limits.switching_lengths)
        if sequence.request.pauses and can_go_on and not failed:
            self._paused[sequence.request_id] = sequence
        else:
            self._free(sequence)
        self.pool.leave(sequence.path, is_spoiled=failed)
        if failed and sequence.shares_prefix:
            # Another sequence's NaN can have reached the prefix, as 0 times NaN. So it runs again, unshared.
            self._requeue(
                Sequence(sequence.request_id, sequence.request, sequence.index, sequence.max_length)
            )
            return False
        if not failed and sequence.request.captured and not sequence.index:
            self._to_capture.append(sequence)
            return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self._waiting.appendleft(sequence)
        self._waiting_tokens += sequence.prompt_length

    def _resume(self, batch: _Batch) -> None:
        resumed, self._resumed = self._resumed, []
        for sequence in resumed:
            needed = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
            if self._has_room(needed):
                self._running.append(sequence)
                self._assign(sequence, [self.pool.take() for _ in range(needed)], batch)
                batch.admissions.append(self._admission(sequence))
            else:
                self._free(sequence)
                self._requeue(sequence)

    def _has_room(self, blocks: int, keeping: list[int] | None = None) -> bool:
        """Paused sequences give theirs up if need be, the latest first."""
        while self.pool.available(keeping or ()) < blocks and self._paused:
            self.drop(next(reversed(self._paused)))
        return self.pool.available(keeping or ()) >= blocks

    def _decode(self, batch: _Batch, due: dict[Sequence, int]) -> None:
        """Each batch in the ring gets an equal share of the sequences. `due` has placeholder tokens."""
        room, switching = -(-len(self._running) // self._limits.stages), self._limits.switching_lengths
        may_draft = 2 * room <= self._limits.draft_tokens
        for sequence in list(self._running):
            position, length = sequence.cached, len(sequence.tokens)
            if sequence.prompt_length <= position == length - 1:
                token = sequence.tokens[-1]
            elif sequence in due and length + 1 < sequence.max_length and length not in switching:
                token = due[sequence]
            else:
                continue
            if position == BLOCK * len(sequence.blocks) and not self._grow(sequence, batch):
                continue
            if not (may_draft and token >= 0 and self._add_guesses(sequence, batch)):
                sequence.cached = position + 1
                batch.decoding.append(sequence)
                batch.chunks += sequence.slot, position, 1, position + 1
                batch.tokens.append(token)
            if not (room := room - 1):
                return

    def _add_guesses(self, sequence: Sequence, batch: _Batch) -> bool:
        guesses, length = self._guesses(sequence), len(sequence.tokens)
        if length + len(guesses) > BLOCK * len(sequence.blocks) and self.pool.available():
            self._assign(sequence, [self.pool.take()], batch)
        sequence.guesses = guesses = guesses[: BLOCK * len(sequence.blocks) - length]
        if guesses:
            sequence.cached = total = length + len(guesses)
            batch.work.append((sequence, PromptChunk(sequence.slot, length - 1, 1 + len(guesses), total)))
        return bool(guesses)

    def _grow(self, sequence: Sequence, batch: _Batch) -> bool:
        """Gives it another block. Returns false if there is none to be had."""
        younger = self._running[self._running.index(sequence) + 1 :]
        victims = [it for it in younger if it.uncached > 0]
        while not self._has_room(1) and victims:
            self._running.remove(victim := victims.pop())
            self._free(victim)
            self._requeue(victim)
        if not self.pool.available():
            return False
        self._assign(sequence, [self.pool.take()], batch)
        return True

    def _prefill(self, batch: _Batch) -> None:
        limits = self._limits
        prefilling = [it for it in self._running if it.cached < len(it.tokens) and self._is_prefilling(it)]
        if not limits.blocks:
            # Without a cache, a batch is one whole sequence.
            if sequence := prefilling[0] if prefilling else self._admit_next(batch, set()):
                self._schedule(sequence, sequence.uncached, batch)
            return
        room, deferred = self._prefill_tokens(prefilling), set[Sequence]()
        while room > 0 and (
            sequence := prefilling.pop(0) if prefilling else self._admit_next(batch, deferred)
        ):
            length = min(room, sequence.uncached, limits.chunk_tokens)
            length = sequence.with_whole_images(length) if limits.whole_images else length
            self._schedule(sequence, length, batch)
            room -= length

    def _is_prefilling(self, sequence: Sequence) -> bool:
        return sequence.uncached > 1 or not sequence.cached or len(sequence.tokens) == sequence.prompt_length

    def _prefill_tokens(self, prefilling: list[Sequence]) -> int:
        limits, entering = self._limits, min(len(self._free_slots), len(self._waiting))
        if limits.stages == 1:
            return limits.batch_tokens
        # With few sequences decoding there is little to hold up, so more of the backlog goes in at once.
        share = max(
            1 / _BATCHES_FOR_A_PROMPT, (entering + len(prefilling)) / max(1, entering + len(self._running))
        )
        backlog = sum(it.uncached for it in prefilling) + entering * self._usual_prompt
        return min(limits.batch_tokens, max(BLOCK, round(backlog * share)))

    def _admit_next(self, batch: _Batch, deferred: set[Sequence]) -> Sequence | None:
        """Sequences that wait for a prefix which this batch computes are `deferred`, and keep a slot free."""
        limits = self._limits
        while len(deferred) < min(len(self._free_slots), len(self._waiting)):
            sequence = self._waiting[len(deferred)]
            match = self.pool.match(sequence.path, sequence.shareable, self._number)
            if not match:
                deferred.add(sequence)
                continue
            length = limits.max_length if limits.reserves else len(sequence.tokens)
            needed = blocks_for(length) - len(match.shared) if limits.blocks else 0
            # A spare block for every few sequences, or the new one would be preempted at once.
            spare = -(-len(self._running) // 4) if limits.blocks and not limits.reserves else 0
            if not self._has_room(needed + spare, match.shared):
                return None
            del self._waiting[len(deferred)]
            self._waiting_tokens -= sequence.prompt_length
            self._running.append(sequence)
            sequence.slot, sequence.cached = self._free_slots.pop(), match.tokens
            sequence.shares_prefix |= bool(match.tokens)
            self.pool.hold(match.shared)
            self._assign(sequence, [*match.shared, *(self.pool.take() for _ in range(needed))], batch)
            if match.source:
                batch.copies.append((match.source, sequence.blocks[len(match.shared)]))
            if sequence.request.targets is None:
                batch.admissions.append(self._admission(sequence))
            self._usual_prompt += (sequence.uncached - self._usual_prompt) / 8
            if len(sequence.tokens) == sequence.prompt_length:
                self.stats.prompt_tokens += sequence.prompt_length
                self.stats.shared_tokens += match.tokens
            return sequence
        return None

    def _admission(self, sequence: Sequence) -> Admission:
        request, slot = sequence.request, sequence.slot
        is_known = self._sampling_in_slot.get(slot) is request.sampling
        self._sampling_in_slot[slot] = request.sampling
        tokens, sample = np.array(sequence.tokens), request.first_sample + sequence.index
        sampling = None if is_known else request.sampling
        stream = request.row if request.stream is None else request.stream
        return Admission(slot, tokens, sequence.prompt_length, stream, sample, sampling, request.images)

    def _assign(self, sequence: Sequence, blocks: list[int], batch: _Batch) -> None:
        batch.assigned += [(sequence.slot, *entry) for entry in enumerate(blocks, len(sequence.blocks))]
        sequence.blocks += blocks

    def _schedule(self, sequence: Sequence, length: int, batch: _Batch) -> None:
        start, end, total = sequence.cached, sequence.cached + length, len(sequence.tokens)
        sequence.cached = end
        batch.work.append((sequence, PromptChunk(sequence.slot, start, length, total)))
        if start < sequence.prompt_length:
            whole = len(sequence.path) if end >= sequence.prompt_length else end // BLOCK
            for index in range(start // BLOCK, min(whole, len(sequence.path))):
                self.pool.offer(sequence.path[index], sequence.blocks[index], self._number)

    def _free(self, sequence: Sequence) -> None:
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.cached = [], 0
