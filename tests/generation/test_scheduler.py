"""The scheduler and its blocks, against a cache that holds, for each token, all the tokens up to it."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.generation.plan import Answer, BatchPlan, fill_in
from stagerun.generation.request import NO_TARGET, Completion, Request
from stagerun.generation.scheduler import Limits, Scheduler
from stagerun.models.kv_cache import BLOCK, PromptChunk, blocks_for
from stagerun.parallel import messages
from stagerun.spec.sampling import Sampling

END = 4
ENDS = "The salt of requests that stop at END"


def next_token(tokens, sample):
    number = hash((tuple(tokens), sample)) % 25
    return number % END if number else END


class Stage:
    """It fails if a row ever reads a key that was computed from other tokens."""

    def __init__(self, limits):
        self.limits, self.table, self.blocks, self.ran = limits, {}, {}, 0
        self.samples = {}

    def run(self, plan):
        plan = BatchPlan.unpacked(messages.decode(messages.encode(plan.packed())))
        steps = list(map(PromptChunk._make, plan.chunks.tolist()))
        self.samples |= {it.slot: it.sample for it in plan.admissions}
        assert len({step.slot for step in steps}) == len(steps) <= self.limits.slots
        assert len(plan.tokens) <= self.limits.batch_tokens + self.limits.slots
        assert len({(slot, index) for slot, index, _ in plan.assigned}) == len(plan.assigned)
        for slot, index, block in plan.assigned.tolist():
            assert 1 <= block <= self.limits.blocks
            self.table[slot, index] = block
        self.blocks |= {target: dict(self.blocks[source]) for source, target in plan.copies.tolist()}
        ends = np.cumsum([0, *(step.length for step in steps)])
        written = {}
        for step, first in zip(steps, ends, strict=False):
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
        for step, first in zip(steps, ends, strict=False):
            tokens = self.read(step.slot, step.start + step.length - 1)
            assert [self.read(step.slot, at) for at in range(len(tokens))] == [
                tokens[: at + 1] for at in range(len(tokens))
            ]
            sample = self.samples.get(step.slot, 0)
            wanted = [at - first for at in plan.predictors if first <= at < first + step.length]
            answers += [next_token(tokens[: step.start + at + 1], sample) for at in wanted]
        return Answer(*[np.array(answers)] * 3, np.zeros((len(answers), 0, 2)))

    def place(self, slot, position):
        return self.table[slot, position // BLOCK], position % BLOCK

    def read(self, slot, position):
        block, offset = self.place(slot, position)
        return self.blocks[block][offset]


def completion_of(sequence):
    new, request = sequence.tokens[sequence.prompt_length :], sequence.request
    wanted = request.sampling.max_new_tokens if request.targets is None else len(sequence.scored)
    is_over = len(sequence.logprobs) == wanted or (request.salt == ENDS and END in new)
    return Completion(new, sequence.logprobs) if is_over else None


def run(requests, limits, batches_apart=0, ahead=False):
    """The stage, and each request's completions."""
    scheduler, stage, ring = Scheduler(limits, completion_of), Stage(limits), collections.deque()
    added, finished = 0, {}
    for batch in range(20_000):
        while added < len(requests) and added * batches_apart <= batch and scheduler.wants_requests:
            scheduler.add(added, requests[added])
            added += 1
        plan = None
        if len(ring) == limits.stages:
            if ahead:
                fill_in((plan := scheduler.plan(ahead=True)).tokens, ring[0].tokens)
            finished |= scheduler.advance(ring.popleft())
        if len(finished) == len(requests):
            break
        ring.append(stage.run(plan or scheduler.plan()))
    stage.output_tokens = scheduler.stats.output_tokens
    assert scheduler.pool.available() == limits.blocks
    return stage, [finished[number] for number in range(len(requests))]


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
    return Limits(longest, slots, stages, blocks_for(longest) + spare, prompt_tokens, shares)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(1, 3)), min_size=1, max_size=8),
    shapes,
    st.integers(0, 4),
    st.booleans(),
)
def test_every_completion_is_that_of_its_row_alone_however_small_the_cache(rows, shape, batches_apart, ahead):
    requests = [
        Request(it, Sampling(max_new_tokens=new, samples=count), salt=ENDS) for it, new, count in rows
    ]
    longest = max(len(prompt) + new for prompt, new, _ in rows)
    stage, found = run(requests, limits_for(longest, shape), batches_apart, ahead)
    assert stage.output_tokens == sum(len(it.tokens) for completions in found for it in completions)
    for (prompt, new, count), completions in zip(rows, found, strict=True):
        assert len(completions) == count
        for sample, completion in enumerate(completions):
            wanted = prompt
            while len(wanted) < len(prompt) + new and wanted[-1] != END:
                wanted = [*wanted, next_token(wanted, sample)]
            assert prompt + completion.tokens == wanted


@pytest.mark.parametrize("stages", [1, 3])
def test_planning_ahead_wastes_no_token_on_a_row_that_runs_to_its_limit(stages):
    requests = [Request([row] * 5, Sampling(max_new_tokens=30)) for row in range(6)]
    assert run(requests, Limits(35, 6, stages, 18, 64), ahead=True)[0].ran == 6 * 34


@settings(max_examples=60)
@given(st.lists(st.tuples(prompts, st.integers(1, 25)), min_size=1, max_size=10), shapes)
def test_every_scored_token_follows_its_own_row(rows, shape):
    requests = [
        Request(tokens, targets=np.where(np.arange(len(tokens)) >= len(tokens) - scored, 1, NO_TARGET))
        for tokens, scored in rows
    ]
    limits = limits_for(max(len(tokens) for tokens, _ in rows), shape)
    for it, [scored] in zip(requests, run(requests, limits)[1], strict=True):
        assert scored.logprobs == [
            next_token(it.prompt[: at + 1], 0) for at in np.flatnonzero(it.targets == 1)
        ]


@pytest.mark.parametrize("salts", [1, 2, 10])
def test_a_prefix_runs_once_for_each_salt_and_a_prompt_once_for_its_samples(salts):
    sampling = Sampling(max_new_tokens=3, samples=4)
    requests = [Request([7] * 96 + [row] * 21, sampling, salt=row % salts) for row in range(10)]
    stage, _ = run(requests, Limits(120, 8, 2, 100, 64, shares=True))
    # A sample runs its prompt's last token, for its logits, and all that it samples but the last.
    assert stage.ran == 96 * salts + 10 * 20 + 40 * 3


def test_not_even_part_of_a_block_is_copied_from_another_salt():
    def tokens_run(salts):
        requests = [Request([7] * 12, Sampling(max_new_tokens=1), salt=salt) for salt in salts]
        return run(requests, Limits(13, 1, 1, 4, 64, shares=True))[0].ran

    assert (tokens_run("aa"), tokens_run("ab")) == (12 + 1, 12 + 12)


def test_blocks_that_no_coming_row_wants_are_used_again():
    requests = [Request([row] * 40, Sampling(max_new_tokens=2)) for row in range(200)]
    stage, _ = run(requests, Limits(42, 4, 1, 10_000, 200, shares=True))
    assert len(stage.blocks) == 4 * blocks_for(42)
