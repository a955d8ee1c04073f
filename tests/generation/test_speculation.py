"""Speculative decoding changes no token, and takes fewer passes."""

import functools
import re

import families
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from ranks import infer, read_lines
from reference import Reference

from stagerun.generation.drafts import Drafter

slow = pytest.mark.slow
PROMPTS = ["abcabcabd" * 3, "hello there, hello ", "aaaaaaaaaaaaaaaaaaaaab"]
KEYS = {"infer__task": "generate", "infer__max_new_tokens": 70, "infer__token_logprobs": True}
WARM = {"infer__temperature": 0.03, "infer__samples": 2}


def _as_on_a_gpu():
    from stagerun.generation import engine

    engine.plans_ahead_on = lambda _: True


def generate(ranks, model, out, **keys):
    """The samples, and how many of their tokens were guessed."""
    data = tiny.save_rows(out.with_suffix(".jsonl"), [{"prompt": it} for it in PROMPTS])
    output = infer(ranks, model, data, out, **KEYS | keys).succeeded().output
    samples = [it for line in read_lines(out / "results.jsonl") for it in line.get("samples", [line])]
    return samples, sum(map(int, re.findall(r"decoding guessed (\d+)", output)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Such a model soon repeats itself, and often breaks off."""
    return tiny.save_model(tmp_path_factory.mktemp("repetitive"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    @functools.cache
    def samples(**keys):
        found, guessed = generate(
            1, model, tmp_path_factory.mktemp("plain") / "run", infer__speculate=False, **keys
        )
        assert not guessed
        return found

    return samples


@pytest.mark.parametrize(
    ("ranks", "sampling", "keys"),
    [
        (1, {}, {}),
        (1, WARM, {"before": _as_on_a_gpu}),
        pytest.param(2, WARM, {"before": _as_on_a_gpu}, marks=slow),
        pytest.param(2, WARM | {"infer__repetition_penalty": 1.02}, {"infer__cache_gb": 6e-5}, marks=slow),
        pytest.param(2, {}, {"parallel__pp": 1, "parallel__shard": True}, marks=slow),
        pytest.param(
            1, {"infer__schema": '{"type": "string", "pattern": "^(abcab){9}[a-z]{3}$"}'}, {}, marks=slow
        ),
    ],
)
def test_drafts_change_no_token(model, plain, out, ranks, sampling, keys):
    samples, guessed = generate(ranks, model, out, **sampling | keys)
    assert guessed > 10
    for ours, wanted in zip(samples, plain(**sampling), strict=True):
        assert ours == wanted | {"token_logprobs": pytest.approx(wanted["token_logprobs"], abs=1e-4)}


def test_greedy_tokens_are_those_of_transformers(model, plain):
    reference = Reference(model)
    for prompt, sample in zip(PROMPTS, plain(), strict=True):
        wanted = reference.generate(reference.tokenizer(prompt).input_ids, KEYS["infer__max_new_tokens"])
        assert (sample["generated"], sample["finish"], sample["tokens"]) == wanted


@slow
def test_a_recurrent_model_drafts_nothing(tmp_path, out):
    assert not generate(1, families.save(tmp_path / "model", "lfm2"), out, infer__max_new_tokens=20)[1]


@given(st.lists(st.integers(0, 2), max_size=40), st.integers(1, 9), st.integers(0, 3))
def test_a_draft_continues_an_earlier_match(tokens, most, caution):
    drafter = Drafter(grown := tokens[:5])
    drafter.draft(most, caution)
    grown += tokens[5:]
    draft, length = drafter.draft(most, caution), 3 + caution
    ends = [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]
    assert len(draft) <= most and bool(draft) == bool(ends)
    assert not draft or any((tokens + draft)[end : end + len(draft)] == draft for end in ends)
