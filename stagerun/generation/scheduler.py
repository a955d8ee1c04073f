"""Chooses the tokens of each batch. It knows only rows, slots and blocks, and the runner only tensors."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from stagerun.generation.blocks import BlockPool, Prefix
from stagerun.generation.plan import NO_TARGET, DecodePlan, Entrant, Step
from stagerun.models.kv_cache import BLOCK, blocks_for
from stagerun.store.results import Result

# In a pipeline, new prompts enter over about this many batches. All at once, they would keep stages waiting.
_BATCHES_FOR_A_PROMPT = 6
# How far it reads ahead, to know which prefixes will be wanted again.
_ROWS_AHEAD, _TOKENS_AHEAD = 256, 2**19


@dataclass(eq=False)
class Request:
    """One sample of a row's reply, or a row to score."""

    row: int
    tokens: list[int]
    sample: int = 0
    targets: np.ndarray | None = None
    """For scoring, as in `DecodePlan`."""
    logprobs: list[float] = field(default_factory=list)
    result: Result | None = None
    path: list[Prefix] = field(default_factory=list)
    slot: int = 0
    blocks: list[int] = field(default_factory=list)
    cached: int = 0
    """Its tokens that some batch has been given, or that it took over from another row."""
    borrowed: bool = False
    is_awaited: bool = False
    """Whether its next token is on its way round the ring."""
    opens_message: bool | None = None
    """Whether its reply starts a message of a chat. The judge finds out."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def most_borrowed(self) -> int:
        """A token whose logits are needed must run."""
        return len(self.tokens) - 1 if self.targets is None else int(np.argmax(self.targets != NO_TARGET))


@dataclass(frozen=True)
class Limits:
    slots: int
    stages: int
    blocks: int
    """0 if there is no cache, so that each batch runs whole rows."""
    prompt_tokens: int
    """In one batch."""
    shares: bool = False
    reserved: int = 0
    """If set, each row takes the blocks for so many tokens at once, and so never has to give way."""
    switching_lengths: frozenset[int] = frozenset()
    """A row that grows past one of these has other positions, and is read again from its start."""


@dataclass
class _Draft:
    work: list[tuple[Request, Step]] = field(default_factory=list)
    assigned: list[tuple[int, int, int]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    entrants: list[Entrant] = field(default_factory=list)


class GenerationScheduler:
    """The oldest row comes first. When the blocks run out, the youngest gives up its own and waits again."""

    def __init__(
        self,
        limits: Limits,
        judge: Callable[[Request], Result | None],
        is_recorded: Callable[[int], bool] = lambda _: False,
        names_entrants: bool = False,
    ) -> None:
        """`judge` gives a request's result once it has one."""
        self._limits, self._judge, self._is_recorded = limits, judge, is_recorded
        self._names_entrants = names_entrants
        self.pool = BlockPool(limits.blocks)
        self._free_slots = list(reversed(range(limits.slots)))
        self._waiting: deque[Request] = deque()
        self._waiting_tokens = 0
        self._running: list[Request] = []
        self._to_record: deque[Request] = deque()
        self._under_way: deque[list[tuple[Request, int]]] = deque()
        """For each batch in the ring: its requests, with how many answers each gets."""
        self._batch = 0
        self._usual_prompt = float(limits.prompt_tokens)
        """A running mean of the tokens that a new row has to read."""
        self.prompt_tokens = self.borrowed_tokens = 0

    def plan(self, coming: Iterator[Request]) -> DecodePlan:
        self._batch += 1
        self._read_ahead(coming)
        draft, recorded = _Draft(), bool(self._to_record)
        if recorded:
            request = self._to_record.popleft()
            length = len(request.tokens)
            draft.work.append((request, Step(0, 0, length, length, request.row, 0, False)))
        else:
            self._decode(draft)
            self._read_prompts(draft)
        work = sorted(draft.work, key=lambda it: it[1].length > 1)
        spans = [(request, slice(step.start, step.start + step.length)) for request, step in work]
        targets = [request.targets[span] for request, span in spans if request.targets is not None]
        counts = [int((it != NO_TARGET).sum()) for it in targets] or [int(step.draws) for _, step in work]
        self._under_way.append([(it, count) for (it, _), count in zip(work, counts, strict=True)])
        return DecodePlan(
            [step for _, step in work],
            np.array([token for request, span in spans for token in request.tokens[span]], np.int64),
            np.concatenate([np.empty(0, np.int64), *targets]),
            np.array(draft.assigned, np.int64).reshape(-1, 3),
            np.array(draft.copies, np.int64).reshape(-1, 2),
            draft.entrants,
            recorded,
        )

    def advance(self, tokens: list[int], logprobs: list[float]) -> list[Request]:
        """Takes the answer to the oldest plan in the ring, and returns the requests that are over."""
        over, done = [], 0
        for request, count in self._under_way.popleft():
            if count:
                request.logprobs += logprobs[done : done + count]
                if request.targets is None:
                    self._append(request, tokens[done])
                done += count
                request.result = self._judge(request)
                if request.result is not None and self._finish(request):
                    over.append(request)
            elif request.result is not None:
                over.append(request)
        return over

    def _append(self, request: Request, token: int) -> None:
        if not self._limits.blocks or len(request.tokens) in self._limits.switching_lengths:
            request.cached = 0
        request.tokens.append(token)
        request.is_awaited = False

    def _finish(self, request: Request) -> bool:
        """Whether its result can be written now."""
        failed = "error" in (request.result or ())
        self._vacate(request)
        self.pool.leave(request.path, is_spoiled=failed)
        if failed and request.borrowed:
            # A NaN late in another row can have reached the prefix, as 0 times NaN. So it tries again, alone.
            self._wait(
                Request(request.row, request.tokens[: request.prompt_length], request.sample, request.targets)
            )
            self._waiting.rotate(1)
            return False
        if not failed and not request.sample and self._is_recorded(request.row):
            self._to_record.append(request)
            return False
        return True

    def _wait(self, request: Request) -> None:
        self._waiting.append(request)
        self._waiting_tokens += request.prompt_length

    def _read_ahead(self, coming: Iterator[Request]) -> None:
        while (
            len(self._waiting) < len(self._free_slots) + _ROWS_AHEAD and self._waiting_tokens < _TOKENS_AHEAD
        ):
            if not (request := next(coming, None)):
                return
            if self._limits.shares:
                request.path = self.pool.expect(request.tokens)
            self._wait(request)

    def _decode(self, draft: _Draft) -> None:
        """Each of the batches in the ring gets an equal share of the rows."""
        most = -(-len(self._running) // self._limits.stages)
        for request in list(self._running):
            if len(draft.work) == most:
                return
            is_ready = request.unread == 1 and len(request.tokens) > request.prompt_length
            if is_ready and request.cached and self._grow(request, draft):
                self._run(request, 1, draft)

    def _grow(self, request: Request, draft: _Draft) -> bool:
        if blocks_for(len(request.tokens)) <= len(request.blocks):
            return True
        younger = self._running[self._running.index(request) + 1 :]
        victims = [it for it in younger if not it.is_awaited]
        while victims and not self.pool.available():
            self._vacate(victim := victims.pop())
            self._wait(victim)
            self._waiting.rotate(1)
        if not self.pool.available():
            return False
        self._assign(request, [self.pool.take()], draft)
        return True

    def _read_prompts(self, draft: _Draft) -> None:
        limits = self._limits
        reading = [it for it in self._running if it.unread and self._is_reading(it)]
        if not limits.blocks:
            # Without a cache, a batch is one whole row.
            if request := reading[0] if reading else self._admit_next(draft, set()):
                self._run(request, request.unread, draft)
            return
        room, put_off = self._room(reading), set[Request]()
        while room > 0 and (request := reading.pop(0) if reading else self._admit_next(draft, put_off)):
            length = min(room, request.unread)
            self._run(request, length, draft)
            room -= length

    def _is_reading(self, request: Request) -> bool:
        return request.unread > 1 or not request.cached or len(request.tokens) == request.prompt_length

    def _room(self, reading: list[Request]) -> int:
        limits, entering = self._limits, min(len(self._free_slots), len(self._waiting))
        if limits.stages == 1:
            return limits.prompt_tokens
        # With few rows under way there is little to hold up, so the free slots' share is taken at once.
        share = max(
            1 / _BATCHES_FOR_A_PROMPT, (entering + len(reading)) / max(1, entering + len(self._running))
        )
        backlog = sum(it.unread for it in reading) + entering * self._usual_prompt
        return min(limits.prompt_tokens, max(BLOCK, round(backlog * share)))

    def _admit_next(self, draft: _Draft, put_off: set[Request]) -> Request | None:
        """Rows that wait for a prefix which this batch computes are `put_off`, and keep a slot free."""
        while len(put_off) < min(len(self._free_slots), len(self._waiting)):
            request = self._waiting[len(put_off)]
            match = self.pool.match(request.path, request.most_borrowed, self._batch)
            if not match:
                put_off.add(request)
                continue
            length = max(len(request.tokens), self._limits.reserved) if self._limits.blocks else 0
            needed = blocks_for(length) - len(match.shared)
            # A spare block for every few rows, or the new row would be the next to give way.
            spare = -(-len(self._running) // 4) if length and not self._limits.reserved else 0
            if self.pool.available(keeping=match.shared) < needed + spare:
                return None
            del self._waiting[len(put_off)]
            self._waiting_tokens -= request.prompt_length
            self._running.append(request)
            request.slot, request.cached = self._free_slots.pop(), match.tokens
            request.borrowed |= bool(match.tokens)
            self.pool.hold(match.shared)
            self._assign(request, [*match.shared, *(self.pool.take() for _ in range(needed))], draft)
            if match.source:
                draft.copies.append((match.source, request.blocks[len(match.shared)]))
            if self._names_entrants:
                draft.entrants.append(Entrant(request.slot, request.prompt_length, list(request.tokens)))
            self._usual_prompt += (request.unread - self._usual_prompt) / 8
            if len(request.tokens) == request.prompt_length:
                self.prompt_tokens += request.prompt_length
                self.borrowed_tokens += match.tokens
            return request
        return None

    def _assign(self, request: Request, blocks: list[int], draft: _Draft) -> None:
        draft.assigned += [(request.slot, *entry) for entry in enumerate(blocks, len(request.blocks))]
        request.blocks += blocks

    def _run(self, request: Request, length: int, draft: _Draft) -> None:
        start, end, total = request.cached, request.cached + length, len(request.tokens)
        request.cached, request.is_awaited = end, end == total
        draws = end == total and request.targets is None
        draft.work.append(
            (request, Step(request.slot, start, length, total, request.row, request.sample, draws))
        )
        if start < request.prompt_length:
            whole = len(request.path) if end >= request.prompt_length else end // BLOCK
            for index in range(start // BLOCK, min(whole, len(request.path))):
                self.pool.offer(request.path[index], request.blocks[index], self._batch)

    def _vacate(self, request: Request) -> None:
        self._running.remove(request)
        self._free_slots.append(request.slot)
        self.pool.release(request.blocks)
        request.blocks, request.cached = [], 0
