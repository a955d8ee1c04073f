import pytest
import tiny
import torch
from ranks import infer, read_lines
from reference import Reference
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from stagerun.generation.sampling import choose
from stagerun.models.seeds import hashed_uniform
from stagerun.spec.sampling import Sampling

PROMPTS = ["The three primary colours are", "def area(radius):\n", "Ça va", "Q: What is 17 + 25?\nA:", "A"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}


def generate(ranks, model, rows, out, **keys):
    data = tiny.save_rows(out.with_suffix(".jsonl"), rows)
    outcome = infer(ranks, model, data, out, infer__task="generate", **keys).succeeded()
    return [
        (it.get("generated"), it.get("finish"), it.get("tokens")) for it in read_lines(out / "results.jsonl")
    ], outcome


def expected(model, prompts, most):
    reference = Reference(model)
    return [reference.generate(reference.tokenizer(prompt).input_ids, most) for prompt in prompts]


def lively(folder, family, **changes):
    """Large weights, so that replies depend on their whole context, and an end token that comes up."""
    tiny.save_model(folder, family, initializer_range=0.3, **changes)
    model = Reference(folder).model
    model.get_output_embeddings().weight.data[1] *= 2
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return lively(tmp_path_factory.mktemp("windowed"), "mistral")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "pp"),
    [("HuggingFaceTB/SmolLM2-135M", 3, 3), ("distilbert/distilgpt2", 2, 2)],
)
def test_real_models_write_what_transformers_does(out, model, ranks, pp):
    keys = {"parallel__pp": pp, "infer__max_new_tokens": 8, "infer__rows_in_flight": 4}
    found, _ = generate(ranks, model, [{"prompt": prompt} for prompt in PROMPTS], out, **keys)
    assert found == expected(model, PROMPTS, 8)


@pytest.mark.parametrize(
    ("ranks", "pp", "shard"),
    [
        (1, 1, False),
        (2, 2, False),
        pytest.param(3, 3, False, marks=pytest.mark.slow),
        pytest.param(4, 2, True, marks=pytest.mark.slow),
    ],
)
def test_a_sliding_window_holds_past_its_end_on_any_layout(windowed, out, ranks, pp, shard):
    rows = tiny.rows(15)
    keys = {
        "parallel__pp": pp,
        "parallel__shard": shard,
        "infer__rows_in_flight": 5,
        "infer__max_new_tokens": 24,
    }
    found, outcome = generate(ranks, windowed, rows, out, **keys)
    assert found == expected(windowed, [row["prompt"] for row in rows], 24)
    assert {finish for _, finish, _ in found} == {"eos", "length"} and "Warning" not in outcome.output


@pytest.mark.parametrize(
    ("family", "changes", "cached"),
    [
        ("gemma2", {}, True),
        ("gpt_oss", {}, True),
        ("bloom", {}, False),
        ("llama", {"max_position_embeddings": 8, "rope_parameters": DYNAMIC}, True),
        (
            "phi3",
            {"intermediate_size": 48, "rope_parameters": LONG, "original_max_position_embeddings": 9},
            True,
        ),
    ],
)
def test_caps_sinks_and_rescaled_positions_are_cached_and_other_models_run_a_row_at_a_time(
    tmp_path, out, family, changes, cached
):
    model, rows = lively(tmp_path / "model", family, **changes), tiny.rows(7)
    found, outcome = generate(2, model, rows, out, infer__max_new_tokens=9)
    assert ("one row at a time" not in outcome.output) == cached
    # A fresh model for each row, since dynamic scaling remembers the longest so far.
    assert found == [expected(model, [row["prompt"]], 9)[0] for row in rows]


def test_a_rows_draws_depend_on_the_seed_and_not_on_layout_or_batching(windowed, tmp_path):
    rows = [{"prompt": "same"}] * 9
    keys = {"infer__temperature": 1.5, "infer__top_p": 0.9, "infer__top_k": 50, "infer__max_new_tokens": 12}
    alone, _ = generate(1, windowed, rows, tmp_path / "a", infer__rows_in_flight=1, **keys)
    spread, outcome = generate(
        4, windowed, rows, tmp_path / "b", parallel__pp=2, infer__cache_gb=2e-5, **keys
    )
    other, _ = generate(1, windowed, rows, tmp_path / "c", infer__seed=1, **keys)
    assert alone == spread != other and len(set(alone)) > 6
    assert "all that infer.cache_gb allows" in outcome.output


@pytest.mark.parametrize(
    "keys", [{}, {"top_k": 4}, {"top_p": 0.6}, {"top_k": 5, "top_p": 0.8}, {"top_p": 0.97, "min_p": 0.05}]
)
def test_draws_follow_the_distribution_that_transformers_samples_from(keys):
    logits, count = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)), 4000
    scores = TemperatureLogitsWarper(0.7)(None, logits)
    scores = TopKLogitsWarper(keys.get("top_k", 12))(None, scores)
    scores = TopPLogitsWarper(keys.get("top_p", 1.0))(None, scores)
    wanted = MinPLogitsWarper(keys.get("min_p", 0.0))(None, scores).softmax(1)[0]
    drawn = choose(logits.expand(count, -1), [(0, row, 3) for row in range(count)], Sampling(0.7, **keys))
    shares = torch.bincount(drawn, minlength=12) / count
    assert (shares - wanted).abs().max() < 0.03 and not shares[wanted == 0].any()


def test_chats_stop_strings_and_the_models_own_end_tokens(windowed, tmp_path, out):
    reference = Reference(windowed)
    prompts = ["<user>hi</s><assistant>", "<system>be brief</s><user>why</s><assistant>"]
    tokens = [reference.tokenizer(prompt, add_special_tokens=False).input_ids for prompt in prompts]
    first, second = (
        reference.model.generate(torch.tensor([it]), max_new_tokens=20)[0, len(it) :].tolist()
        for it in tokens
    )
    text = reference.tokenizer.decode(first)
    stop = next(
        letter for letter in text[2:] if letter.isalnum() and letter not in reference.tokenizer.decode(second)
    )
    end = next(token for token in second[2:] if token not in first)
    reference.model.generation_config = GenerationConfig(eos_token_id=[1, end])
    reference.model.save_pretrained(tmp_path / "model")
    reference.tokenizer.save_pretrained(tmp_path / "model")
    keys = {
        "data__chat_template": TEMPLATE,
        "infer__stop": f'["never said", "{stop}"]',
        "infer__max_new_tokens": 20,
    }
    chats = [
        [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": "the answer, which is left out"},
        ],
        [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why"}],
    ]
    found, _ = generate(2, tmp_path / "model", [{"messages": chat} for chat in chats], out, **keys)
    assert [it[:2] for it in found] == [
        (text.partition(stop)[0], "stop"),
        (reference.tokenizer.decode(second[: second.index(end)]), "eos"),
    ]
    plain = [{"q": "hi", "system": ""}, {"q": "why", "system": "be brief"}]
    assert (
        generate(1, tmp_path / "model", plain, tmp_path / "b", data__prompt="q", data__chat=True, **keys)[0]
        == found
    )


def test_a_reply_ends_with_the_models_positions_and_a_cache_too_small_is_refused(tmp_path, out):
    model = tiny.save_model(tmp_path / "model", "gpt2", n_positions=16)
    found, _ = generate(2, model, [{"text": "x" * 9}, {"text": "x" * 14}, {"text": "x" * 15}], out)
    assert [it[1:] for it in found] == [("context", 6), ("context", 1), (None, None)]
    generate(
        1, model, [{"text": "y" * 9 + "x" * 15}, {"text": "x"}], tmp_path / "cut", data__overlong="truncate"
    )
    cut, whole = read_lines(tmp_path / "cut/results.jsonl")
    reference = Reference(model)
    assert cut["generated"] == reference.generate(reference.tokenizer("x" * 14).input_ids, 1)[0]
    assert cut["truncated"] and "truncated" not in whole
    keys = {"infer__task": "generate", "infer__cache_gb": 1e-9}
    infer(2, model, out.with_suffix(".jsonl"), tmp_path / "b", **keys).refused("Raise infer.cache_gb")


def test_a_gpus_draws_are_splitmix64s():
    def plain(seed, index, mask=2**64 - 1):
        bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) & mask
        bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & mask
        bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & mask
        return ((bits ^ bits >> 31) >> 40) / 2**24

    seeds = [0, 7, 2**63 - 1]
    drawn = hashed_uniform(torch.tensor(seeds), torch.arange(50))
    assert drawn.tolist() == [[plain(seed, index) for index in range(50)] for seed in seeds]
