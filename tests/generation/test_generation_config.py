"""Each field of generation_config.json is followed as transformers' `generate` follows it, or refused."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, read_lines
from reference import Reference
from transformers import GenerationConfig

from stagerun.common.errors import JobError
from stagerun.generation.plan import NO_MATCH, NOT_FINITE, Admission
from stagerun.generation.sampling import Sampler, choose
from stagerun.spec.generation_config import sampling_from, sampling_of, stated_fields
from stagerun.spec.job import Infer, Job
from stagerun.spec.sampling import Sampling

WIDTH, END = 7, 1
PROMPTS = ["abc", "a longer prompt, which fills more than a block", "abab", "z"]


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("lively"), initializer_range=0.3)


@pytest.fixture(scope="module")
def narrow():
    """With so few tokens, every rule comes into play."""
    torch.manual_seed(0)
    config = tiny.config("llama", vocab_size=WIDTH, num_hidden_layers=1, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def published_as(model, folder, **fields):
    shutil.copytree(model, folder)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


def generate(ranks, model, out, **keys):
    data = tiny.save_rows(out.with_suffix(".jsonl"), [{"prompt": it} for it in PROMPTS])
    return infer(ranks, model, data, out, infer__task="generate", infer__token_logprobs=True, **keys)


def new_sampler():
    return Sampler(4, frozenset([END]), None)


@torch.no_grad()
def our_reply(model, prompt, sampling):
    sampler, tokens = new_sampler(), list(prompt)
    admissions = [Admission(2, np.array(prompt), len(prompt), 0, 0, sampling)]
    for _ in range(min(256, sampling.max_tokens(len(prompt)))):
        tokens += (
            sampler.sample(admissions, [2], model(torch.tensor([tokens])).logits[:, -1])
            .answer()
            .tokens.tolist()
        )
        if tokens[-1] in (END, NO_MATCH):
            break
        admissions = []
    return tokens[len(prompt) :]


_token = st.integers(0, WIDTH - 1)
_word = st.lists(st.integers(2, WIDTH - 1), min_size=1, max_size=3)
_RULES = {
    "suppress_tokens": st.lists(_token, min_size=1, max_size=2),
    "begin_suppress_tokens": st.lists(_token, min_size=1, max_size=3),
    "bad_words_ids": st.lists(_word, min_size=1, max_size=3).map(lambda it: [*it, [END]]),
    "sequence_bias": st.lists(
        st.tuples(_word, st.sampled_from([-math.inf, -3.0, 2.0, 9.0])).map(list), min_size=1, max_size=3
    ),
    "no_repeat_ngram_size": st.integers(0, 3),
    "min_new_tokens": st.integers(0, 9),
    "min_length": st.integers(0, 9),
    "forced_bos_token_id": st.just(0),
    "forced_eos_token_id": st.just(END),
    "repetition_penalty": st.just(1.5),
    "max_new_tokens": st.integers(1, 7),
}


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@settings(max_examples=150)
@given(st.fixed_dictionaries({}, optional=_RULES), st.lists(_token, min_size=1, max_size=4))
def test_any_rules_together_give_the_tokens_of_generate(narrow, fields, prompt):
    config = GenerationConfig(eos_token_id=END)
    vars(config).update({"max_length": 11} | fields)
    ours = our_reply(narrow, prompt, sampling_from(Infer(generation_config=True), config))
    # transformers refuses to force a token that it suppresses.
    if {fields.get(f"forced_{it}_token_id") for it in ("bos", "eos")} & {*fields.get("suppress_tokens", ())}:
        assert not {*ours} & {*fields["suppress_tokens"]}
        return
    inputs = torch.tensor([prompt])
    whole = narrow.generate(inputs, config, attention_mask=torch.ones_like(inputs))
    theirs = whole[0, len(prompt) :].tolist()
    # Where every token is ruled out, transformers takes token 0.
    assert ours == theirs or (ours[-1] == NO_MATCH and [*ours[:-1], 0] == theirs[: len(ours)])


_VALUES = st.one_of(
    st.sampled_from([True, 2, 3, 0.5, "never", [3], [[3, 4]], [[[3], 5.0]], {"a": 1}]), st.integers(-2, 5)
)


@settings(max_examples=250)
@given(
    st.sampled_from(sorted(vars(GenerationConfig()))) | st.from_regex("[a-z_]{1,9}", fullmatch=True), _VALUES
)
def test_a_random_field_is_used_or_refused_or_changes_nothing_in_transformers(narrow, name, value):
    def config_with(**fields):
        config = GenerationConfig(eos_token_id=END, do_sample=True, max_new_tokens=4)
        vars(config).update(fields)
        return config

    def reply(config):
        torch.manual_seed(0)
        whole = narrow.generate(torch.tensor([[2, 3, 3]]), config)
        return getattr(whole, "sequences", whole).tolist()

    keys = Infer(generation_config=True)
    try:
        is_used = sampling_from(keys, config_with(**{name: value})) != sampling_from(keys, config_with())
    except JobError as error:
        assert f"infer.generation_config_ignore={name}." in str(error)
        keys = Infer(generation_config=True, generation_config_ignore=name)
        assert sampling_from(keys, config_with(**{name: value})) == sampling_from(
            keys, config_with(**{name: None})
        )
        return
    assert name in vars(GenerationConfig())
    # The end tokens are read with the model. The others compile, or use up other random numbers.
    if is_used or name.startswith(("eos_", "pad_", "cache_", "compile", "prompt_lookup", "assistant_e")):
        return
    try:
        theirs = reply(config_with(**{name: value}))
    except (ValueError, TypeError, AttributeError, RuntimeError):
        return
    assert theirs == reply(config_with())


@pytest.mark.parametrize(
    "filters",
    [
        {"typical_p": 0.5, "top_p": 0.9},
        {"epsilon_cutoff": 0.1, "top_k": 5},
        {"eta_cutoff": 0.3, "min_p": 0.02},
        {"top_h": 0.5},
    ],
)
def test_the_rarer_filters_leave_the_tokens_that_generate_samples_from(narrow, filters):
    config = GenerationConfig(do_sample=True, temperature=1.5, max_new_tokens=1, **filters)
    asked = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    theirs = narrow.generate(torch.tensor([[2, 3]]), config, **asked)
    sampling, wanted = sampling_from(Infer(generation_config=True), config), theirs.scores[0].softmax(1)[0]
    drawn = choose(theirs.logits[0].expand(2000, -1), [(0, row, 2) for row in range(2000)], sampling)
    shares = torch.bincount(drawn, minlength=WIDTH) / 2000
    assert (wanted == 0).any() and not shares[wanted == 0].any() and (shares - wanted).abs().max() < 0.04


def test_rules_always_hold_and_the_makers_defaults_only_when_asked_for():
    config = GenerationConfig(suppress_tokens=[5], num_beams=4, repetition_penalty=1.1, max_new_tokens=9)
    job = Job(infer=Infer(task="generate"))
    assert sampling_of(job, "infer", config) == Sampling(suppress_tokens=[5])
    with pytest.raises(JobError, match="num_beams=4"):
        sampling_from(Infer(generation_config=True), config)
    keys = {"generation_config": True, "generation_config_ignore": "num_beams,suppress_tokens"}
    assert sampling_from(Infer(**keys), config) == Sampling(repetition_penalty=1.1, max_new_tokens=9)
    assert sampling_from(Infer(**keys, max_new_tokens=30), config) == Sampling(repetition_penalty=1.1)
    every = Infer(generation_config=True, generation_config_ignore="*")
    assert sampling_from(every, config) == Sampling(repetition_penalty=1.1)
    config.sequence_bias, config.stop_strings = [[[1, 2], -math.inf], [[3], 0.5]], "Q:"
    stated = {name: it for name, it in sampling_of(job, "infer", config)._asdict().items() if it}
    assert json.loads(json.dumps(stated, allow_nan=False)) == stated
    assert stated["bad_words_ids"] == [[1, 2]] and stated["stop_strings"] == ["Q:"]
    config.exponential_decay_length_penalty = [4, 1.5]
    assert sampling_of(Job(), "infer", config) == Sampling()
    with pytest.raises(JobError, match="exponential_decay_length_penalty"):
        sampling_of(job, "infer", config)


def test_a_row_with_no_token_left_is_told_from_one_that_is_not_finite():
    sampling = Sampling(suppress_tokens=[0, 2, 99], min_new_tokens=1)
    logits = torch.tensor([[0, 0, 0, -math.inf], [0, 0, 0, math.nan], [9, 9, 9, 0]])
    admissions = [Admission(slot, np.array([3]), 1, slot, 0, sampling) for slot in range(3)]
    assert new_sampler().sample(admissions, range(3), logits).tokens.tolist() == [NO_MATCH, NOT_FINITE, 3]


def test_a_job_follows_the_models_rules_under_default_keys(lively, tmp_path, out):
    def replies(reference):
        prompts = [torch.tensor([reference.tokenizer(it).input_ids]) for it in PROMPTS]
        return [reference.model.generate(it, max_new_tokens=24)[0, it.shape[1] :].tolist() for it in prompts]

    plain = replies(Reference(lively))
    fields = {"suppress_tokens": plain[0][:1], "begin_suppress_tokens": plain[1][:1], "min_new_tokens": 6}
    fields |= {"bad_words_ids": [plain[2][:2]], "no_repeat_ngram_size": 2, "forced_eos_token_id": 1}
    model = published_as(lively, tmp_path / "model", **fields, eos_token_id=[1, plain[3][1]])
    # The cache is so small that rows give way to each other, and are read again.
    generate(
        2, model, out, infer__max_new_tokens=24, infer__cache_gb=4e-5, infer__samples=2, infer__temperature=0
    ).succeeded()
    lines, wanted = read_lines(out / "results.jsonl"), replies(Reference(model))
    assert [[it["token_ids"] for it in line["samples"]] for line in lines] == [[it, it] for it in wanted]
    assert all(ours != theirs for ours, theirs in zip(wanted, plain, strict=True))
    assert {line["samples"][0]["finish"] for line in lines if line["samples"][0]["tokens"] == 24} == {
        "length"
    }


@pytest.mark.slow
def test_a_schema_wins_over_rules_of_length_and_an_unknown_field_stops_the_job(lively, tmp_path, out):
    banned = tiny.tokenizer().convert_tokens_to_ids("n")
    fields = {
        "min_new_tokens": 20,
        "no_repeat_ngram_size": 1,
        "stop_strings": "e",
        "suppress_tokens": [banned],
    }
    model = published_as(lively, tmp_path / "model", **fields, never_say="no")
    keys = {"infer__schema": '["no", "yee"]', "infer__temperature": 9, "infer__samples": 4}
    generate(1, model, out, **keys).refused("infer.generation_config_ignore=never_say")
    generate(1, model, out, **keys, infer__generation_config_ignore="never_say").succeeded()
    samples = [it for line in read_lines(out / "results.jsonl") for it in line["samples"]]
    assert {(it["generated"], it["finish"]) for it in samples} == {("yee", "eos")}


@pytest.mark.slow
def test_replies_are_those_of_the_text_generation_pipeline(tmp_path):
    name, model = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model"
    peer = transformers.pipeline("text-generation", name, dtype=torch.float32, device="cpu")
    paris = peer.tokenizer(" Paris").input_ids
    peer.model.generation_config.update(suppress_tokens=paris, no_repeat_ngram_size=2, min_new_tokens=12)
    for part in (peer.model, peer.tokenizer):
        part.save_pretrained(model)
    peer = transformers.pipeline("text-generation", str(model), dtype=torch.float32, device="cpu")
    texts = ["The capital of France is", "one two one two one", "Le café, s'il vous"]
    chats = [[{"role": "user", "content": it}] for it in ("What is the capital of France?", "Say yes.")]
    for column, inputs in (("prompt", texts), ("messages", chats)):
        data, out = (
            tiny.save_rows(tmp_path / f"{column}.jsonl", [{column: it} for it in inputs]),
            tmp_path / column,
        )
        infer(1, model, data, out, infer__task="generate", infer__max_new_tokens=16).succeeded()
        theirs = [peer(it, max_new_tokens=16, do_sample=False, return_full_text=False)[0] for it in inputs]
        ours = [line["generated"] for line in read_lines(out / "results.jsonl")]
        assert ours == [it["generated_text"] for it in theirs] and " Paris" not in "".join(ours)


def test_empty_lists_and_qwens_chat_fields_change_no_reply():
    fields = {"forced_decoder_ids": [], "bad_words_ids": [], "chat_format": "chatml", "max_window_size": 512}
    assert stated_fields(SimpleNamespace(**fields, suppress_tokens=[3]), ()) == {"suppress_tokens": [3]}
