"""The scheduler and its blocks, against a cache that holds, for each token, all the tokens up to it."""

import collections

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.generation.plan import NO_TARGET, DecodePlan
from stagerun.generation.scheduler import GenerationScheduler, Limits, Request
from stagerun.models.kv_cache import BLOCK, blocks_for


def next_token(tokens, sample):
    return hash((tuple(tokens), sample)) % 5


class Stage:
    """It fails if a row ever reads a key that was computed from other tokens."""

    def __init__(self, limits):
        self.limits, self.table, self.blocks, self.ran = limits, {}, {}, 0

    def run(self, plan):
        plan = DecodePlan.from_array(plan.to_array())
        assert len({step.slot for step in plan.steps}) == len(plan.steps) <= self.limits.slots
        assert len(plan.tokens) <= self.limits.prompt_tokens + self.limits.slots
        assert len({(slot, index) for slot, index, _ in plan.assigned}) == len(plan.assigned)
        for slot, index, block in plan.assigned.tolist():
            assert 1 <= block <= self.limits.blocks
            self.table[slot, index] = block
        self.blocks |= {target: dict(self.blocks[source]) for source, target in plan.copies.tolist()}
        ends = np.cumsum([0, *(step.length for step in plan.steps)])
        written = {}
        for step, first in zip(plan.steps, ends, strict=False):
            for offset in range(step.length):
                place = self.place(step.slot, step.start + offset)
                assert place not in written
                written[place] = (step.slot, step.start + offset, int(plan.tokens[first + offset]))
        for slot, position, token in sorted(written.values(), key=lambda it: it[1]):
            block, offset = self.place(slot, position)
            before = self.read(slot, position - 1) if position else ()
            self.blocks.setdefault(block, {})[offset] = (*before, token)
        self.ran += len(plan.tokens)
        answers = []
        for step, first in zip(plan.steps, ends, strict=False):
            tokens = self.read(step.slot, step.start + step.length - 1)
            assert [self.read(step.slot, at) for at in range(len(tokens))] == [
                tokens[: at + 1] for at in range(len(tokens))
            ]
            answers += [next_token(tokens, step.sample)] * step.draws
            scored = np.flatnonzero(plan.targets[first : first + step.length] != NO_TARGET)
            answers += [next_token(tokens[: step.start + at + 1], 0) for at in scored]
        return answers, answers

    def place(self, slot, position):
        return self.table[slot, position // BLOCK], position % BLOCK

    def read(self, slot, position):
        block, offset = self.place(slot, position)
        return self.blocks[block][offset]


def run(requests, limits, judge):
    scheduler, stage, ring = GenerationScheduler(limits, judge), Stage(limits), collections.deque()
    coming, over = iter(requests), []
    for _ in range(20_000):
        if len(ring) == limits.stages:
            over += scheduler.advance(*ring.popleft())
        if len(over) == len(requests):
            break
        ring.append(stage.run(scheduler.plan(coming)))
    assert sorted(map(id, over)) == sorted(map(id, requests))
    assert scheduler.pool.available() == limits.blocks
    return stage


def after(count):
    return lambda it: {} if len(it.tokens) - it.prompt_length == count(it) else None


STEMS = [list(np.random.RandomState(seed).randint(0, 3, 70).tolist()) for seed in range(2)]
prompts = st.builds(
    lambda stem, length, tail: stem[:length] + tail,
    st.sampled_from(STEMS),
    st.integers(0, 70),
    st.lists(st.integers(0, 1), min_size=1, max_size=20),
)
shapes = st.tuples(
    st.integers(1, 6), st.integers(1, 3), st.integers(0, 12), st.integers(1, 60), st.booleans()
)


def limits_for(longest, shape):
    """With no spare block, the cache holds just the longest row."""
    slots, stages, spare, prompt_tokens, shares = shape
    return Limits(slots, stages, blocks_for(longest) + spare, prompt_tokens, shares)


@settings(max_examples=150)
@given(st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(1, 3)), min_size=1, max_size=8), shapes)
def test_every_reply_is_that_of_its_row_alone_however_small_the_cache(rows, shape):
    requests = [Request(row, list(it[0]), sample) for row, it in enumerate(rows) for sample in range(it[2])]
    longest = max(len(prompt) + new for prompt, new, _ in rows)
    run(requests, limits_for(longest, shape), after(lambda it: rows[it.row][1]))
    for request in requests:
        wanted, new, _ = rows[request.row]
        for _ in range(new):
            wanted = [*wanted, next_token(wanted, request.sample)]
        assert request.tokens == wanted


@settings(max_examples=60)
@given(st.lists(st.tuples(prompts, st.integers(1, 25)), min_size=1, max_size=10), shapes)
def test_every_scored_token_follows_its_own_row(rows, shape):
    requests = [
        Request(row, tokens, targets=np.where(np.arange(len(tokens)) >= len(tokens) - scored, 1, NO_TARGET))
        for row, (tokens, scored) in enumerate(rows)
    ]
    limits = limits_for(max(len(tokens) for tokens, _ in rows), shape)
    run(requests, limits, lambda it: {} if len(it.logprobs) == (it.targets == 1).sum() else None)
    for it in requests:
        assert it.logprobs == [next_token(it.tokens[: at + 1], 0) for at in np.flatnonzero(it.targets == 1)]


def test_a_prefix_and_the_prompt_of_several_samples_run_once():
    requests = [Request(row, [7] * 96 + [row] * 21, sample) for row in range(10) for sample in range(4)]
    stage = run(requests, Limits(8, 2, 100, 64, shares=True), after(lambda _: 3))
    # A sample runs its prompt's last token, for its logits, and all that it draws but the last.
    assert stage.ran == 96 + 10 * 20 + 40 * 3


def test_blocks_that_no_coming_row_wants_are_used_again():
    requests = [Request(row, [row] * 40) for row in range(200)]
    stage = run(requests, Limits(4, 1, 10_000, 200, shares=True), after(lambda _: 2))
    assert len(stage.blocks) == 4 * blocks_for(42)
