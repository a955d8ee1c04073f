"""The engine by itself, on real ranks: against plain transformers, and against each request alone."""

import math
import weakref

import pytest
import tiny
import torch
from ranks import on_ranks
from reference import Reference

from stagerun.generation import engine as engine_module
from stagerun.generation.engine import Engine, EngineConfig
from stagerun.generation.grammar import Grammars
from stagerun.generation.plan import Admission
from stagerun.generation.request import NoAllowedToken, NotFiniteOutput, Request, with_distinct_samples
from stagerun.generation.sampling import Sampler, choose
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.weights.loading.fill import filled_units, from_tensors
from stagerun.parallel.mesh import Mesh, World
from stagerun.parallel.pipeline.schedules import SCHEDULES
from stagerun.spec.job import Job
from stagerun.spec.sampling import Sampling
from stagerun.spec.schema import grammar_of

STEM = list(range(40, 80))
GREEDY = Sampling(max_new_tokens=6, logprobs=True)
END = frozenset([1])


class Harness:
    def __init__(self, folder, schedule):
        self.mesh, self.reference = Mesh(World.join(), Job(device="cpu")), Reference(folder)
        self.mesh.arrange()
        plain, schedule, ranks = self.reference.model, SCHEDULES[schedule], self.mesh.size
        each = plain.config.num_hidden_layers // (ranks * schedule.stages_per_rank)
        cut = [range(start, start + each) for start in range(0, plain.config.num_hidden_layers, each)]
        skeleton, stages = (
            Skeleton(plain.config, torch.float32, Route()),
            schedule.stages_of(self.mesh.stage, ranks),
        )
        self.model = TransformersRankModel(skeleton, cut, stages, self.mesh.device, 64)
        for _ in filled_units(self.model, from_tensors(plain.state_dict()), None):
            pass
        self.engine = Engine(
            self.model, self.mesh, schedule, EngineConfig(self.reference.tokenizer, END, 32, math.inf)
        )

    def run(self, requests, steps_apart=0):
        """Each request's completions, and the tokens that came from the cache."""
        finished, step = {}, 0
        with self.engine.running(64, 8):
            while self.mesh.from_leader(finished.__len__) < len(requests):
                for number, request in enumerate(requests):
                    if number * steps_apart == step:
                        self.engine.add_request(number, request)
                finished |= self.engine.step()
                step += 1
        return self.mesh.from_leader(
            lambda: ([finished[it] for it in range(len(requests))], self.engine.stats.shared_tokens)
        )

    def assert_plain(self, request, completion):
        prompt = torch.tensor([request.prompt])
        whole = self.reference.model.generate(
            prompt, max_new_tokens=request.sampling.max_new_tokens, do_sample=False
        )
        assert completion.tokens == whole[0, prompt.shape[1] :].tolist()
        wanted = self.reference.reply_logprobs(request.prompt, completion.tokens)
        assert completion.logprobs == pytest.approx(wanted, abs=1e-3)


def mixed_settings_give_what_each_gives_alone(harness):
    hot = Sampling(1.5, max_new_tokens=5)
    [[plain]], _ = harness.run([Request(STEM, GREEDY)])
    stop = next(it for it in plain.text[1:] if it.isascii())
    samplings = [
        GREEDY,
        GREEDY._replace(stop_strings=[stop]),
        hot._replace(samples=2, entropy=True),
        hot._replace(seed=1, max_new_tokens=3, entropy=True),
        hot._replace(top_k=3, repetition_penalty=5.0),
        hot._replace(top_p=0.5, min_p=0.1, logprobs=True),
        hot._replace(grammar=grammar_of('["yes", "no"]')),
        GREEDY._replace(suppress_tokens=plain.tokens[:1], no_repeat_ngram_size=1),
        GREEDY._replace(suppress_tokens=list(range(harness.reference.model.config.vocab_size))),
    ]
    requests = [Request(STEM, it) for it in samplings]
    together, _ = harness.run(requests)
    for request, completions in zip(requests, together, strict=True):
        for ours, alone in zip(completions, harness.run([request])[0][0], strict=True):
            assert (ours.tokens, ours.text, ours.finish) == (alone.tokens, alone.text, alone.finish)
            assert [ours.entropy, *ours.logprobs] == pytest.approx([alone.entropy, *alone.logprobs], abs=1e-3)
            assert bool(ours.entropy) == request.sampling.entropy
    firsts = [it[0] for it in together]
    harness.assert_plain(requests[0], firsts[0])
    assert (firsts[1].text, firsts[1].finish) == (plain.text.partition(stop)[0], "stop")
    assert firsts[6].text in ("yes", "no") and isinstance(firsts[8].error, NoAllowedToken)
    assert len({tuple(it.tokens) for it in [*firsts, together[2][1]]}) == len(requests) + 1


def a_request_can_join_those_that_run(harness):
    requests = [Request([*STEM[: 12 * number], 9], GREEDY._replace(max_new_tokens=9)) for number in range(3)]
    found, shared = harness.run(requests, steps_apart=3)
    assert shared
    for request, [completion] in zip(requests, found, strict=True):
        harness.assert_plain(request, completion)


def salts_keep_prefixes_apart(harness):
    assert harness.run([Request(STEM, GREEDY, salt=it) for it in "aa"])[1] == len(STEM) - 1
    assert harness.run([Request(STEM, GREEDY, salt=it) for it in "ab"])[1] == 0


def nothing_cached_outlives_an_update(harness):
    request, engine = Request(STEM, GREEDY), harness.engine
    [[before]], _ = harness.run([request])
    # This one is left unfinished, with its prompt in the cache.
    with engine.running(64, 8):
        engine.add_request(0, request)
        for _ in range(3):
            engine.step()
        keys = weakref.ref(engine._runners[0].cache.layers[0][0])
    assert keys() is None
    for model in (harness.model, harness.reference.model):
        for name, parameter in model.named_parameters():
            if "v_proj" in name:
                parameter.data.neg_()
    [[after]], _ = harness.run([request])
    harness.assert_plain(request, after)
    assert after.tokens != before.tokens


def a_failure_has_a_type(harness):
    if harness.model.is_first:
        harness.model.model.get_input_embeddings().weight.data[9] = math.nan
    [[failed], [sound]], _ = harness.run([Request([*STEM, 9], GREEDY), Request(STEM, GREEDY)])
    assert isinstance(failed.error, NotFiniteOutput)
    harness.assert_plain(Request(STEM, GREEDY), sound)


def planning_ahead_changes_no_token(harness):
    """It leaves the engine planning ahead, as on a GPU."""
    hot = Sampling(2.0, max_new_tokens=12, samples=3, stop_strings=list("aeiou12345"), no_repeat_ngram_size=1)
    requests = [Request(STEM[: 9 * row + 1], hot, row) for row in range(5)]

    def tokens():
        return [(it.tokens, it.finish) for samples in harness.run(requests)[0] for it in samples]

    plain = tokens()
    engine_module.plans_ahead_on = lambda _: True
    assert tokens() == plain and {finish for _, finish in plain} >= {"stop", "length"}


def _one_engine_through_every_case(folder, schedule, ahead):
    harness = Harness(folder, schedule)
    if ahead:
        planning_ahead_changes_no_token(harness)
    mixed_settings_give_what_each_gives_alone(harness)
    a_request_can_join_those_that_run(harness)
    salts_keep_prefixes_apart(harness)
    nothing_cached_outlives_an_update(harness)
    a_failure_has_a_type(harness)


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("lively"), initializer_range=0.3, num_hidden_layers=4)


@pytest.mark.parametrize(
    ("ranks", "schedule", "ahead"),
    [
        (1, "gpipe", False),
        (1, "gpipe", True),
        (2, "interleaved_1f1b", False),
        pytest.param(2, "interleaved_1f1b", True, marks=pytest.mark.slow),
        pytest.param(2, "zero_bubble_v", False, marks=pytest.mark.slow),
        pytest.param(2, "zero_bubble_v", True, marks=pytest.mark.slow),
        pytest.param(4, "gpipe", True, marks=pytest.mark.slow),
    ],
)
def test_one_engine_serves_any_requests_again_and_again(lively, ranks, schedule, ahead):
    on_ranks(ranks, _one_engine_through_every_case, lively, schedule, ahead).succeeded()


def test_a_repeated_row_gets_further_samples_and_the_others_keep_theirs():
    requests = with_distinct_samples(Request([3], Sampling(samples=2), row) for row in (7, 3, 7))
    assert [it.first_sample for it in requests] == [0, 0, 2]


def test_the_noise_depends_on_the_seed_the_row_the_position_and_the_sample():
    """Stored runs depend on these keys."""
    sampling, logits, prompt = Sampling(1.0, seed=9), torch.zeros(3, 10_000), torch.arange(5).numpy()
    admissions = [
        Admission(slot, prompt, 5, *it, sampling) for slot, it in enumerate([(7, 0), (7, 2), (3, 0)])
    ]
    tokens = Sampler(3, END, Grammars(None, END)).sample(admissions, range(3), logits).tokens.tolist()
    assert tokens == choose(logits, [(9, 7, 5), (9, 7, 5, 2), (9, 3, 5)], sampling).tolist()
    assert len(set(tokens)) == 3
