"""What a batch engine is expected to offer, against transformers' own `generate`."""

import json
from unittest import mock

import faults
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from ranks import infer, read_lines, train
from reference import Reference
from transformers import GenerationConfig

from stagerun.api.keywords import as_words, flattened
from stagerun.common.errors import JobError
from stagerun.report.run import Run
from stagerun.spec.generation_config import sampling_from
from stagerun.spec.job import Infer, Job, changes, flatten
from stagerun.spec.load import load_job
from stagerun.spec.sampling import Sampling

SHOTS = "Q: one and one?\nA: two\n\nQ: two and two?\nA: four\n\nQ: "
PROMPTS = [SHOTS[: 52 - 20 * (number % 3)] + row["prompt"] for number, row in enumerate(tiny.rows(9))]
# It holds the longest row and little more, so rows give way to each other and are read again.
TINY_CACHE = {"infer__cache_gb": 6.1e-5}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{1,4}$"}, "adult": {"type": "boolean"}},
    "required": ["name", "adult"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("lively"), initializer_range=0.3)


def generate(ranks, model, out, prompts=PROMPTS, **keys):
    data = tiny.save_rows(out.with_suffix(".jsonl"), [{"prompt": prompt} for prompt in prompts])
    outcome = infer(ranks, model, data, out, infer__task="generate", **keys).succeeded()
    return read_lines(out / "results.jsonl"), outcome.output


def greedy(reference, prompt, most, **options):
    tokens = torch.tensor([reference.tokenizer(prompt).input_ids])
    whole = reference.model.generate(tokens, max_new_tokens=most, do_sample=False, pad_token_id=1, **options)
    return tokens[0].tolist(), whole[0, tokens.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("ranks", "keys"), [(1, TINY_CACHE), (2, {"data__micro_tokens": 80, "before": faults.with_no_c_compiler})]
)
def test_tokens_and_log_probabilities_hold_with_shared_prefixes_and_a_penalty(model, out, ranks, keys):
    keys = keys | {
        "infer__max_new_tokens": 30,
        "infer__token_logprobs": True,
        "infer__repetition_penalty": 1.7,
    }
    lines, output = generate(ranks, model, out, **keys)
    assert "Shared prefixes spared" in output and output.count("C compiler") == ("before" in keys)
    reference = Reference(model)
    for line, prompt in zip(lines, PROMPTS, strict=True):
        tokens, reply = greedy(reference, prompt, 30, repetition_penalty=1.7)
        assert line["token_ids"] == reply and line["tokens"] == len(reply)
        assert line["token_logprobs"] == pytest.approx(reference.reply_logprobs(tokens, reply), abs=1e-3)


def test_bf16_pads_its_batches_and_keeps_to_the_log_probabilities(llama, out):
    keys = {"infer__max_new_tokens": 6, "infer__token_logprobs": True, "model__precision": "bf16"}
    reference = Reference(llama)
    for line, prompt in zip(generate(2, llama, out, **keys)[0], PROMPTS, strict=True):
        wanted = reference.reply_logprobs(reference.tokenizer(prompt).input_ids, line["token_ids"])
        assert line["token_logprobs"] == pytest.approx(wanted, abs=0.05)


def test_the_first_sample_is_the_only_one_of_a_plain_job_on_any_layout(model, tmp_path):
    keys = {"infer__temperature": 2, "infer__min_p": 0.02, "infer__max_new_tokens": 10}
    alone, _ = generate(1, model, tmp_path / "a", **keys)
    three, output = generate(2, model, tmp_path / "b", **keys, infer__samples=3, infer__parquet=True)
    two, _ = generate(2, model, tmp_path / "c", **keys | TINY_CACHE, infer__samples=2, parallel__pp=1)
    for line, some, more in zip(alone, two, three, strict=True):
        assert line == {"row": more["row"], "input": more["input"]} | more["samples"][0]
        assert some["samples"] == more["samples"][:2]
    assert len({sample["generated"] for line in three for sample in line["samples"]}) > 20
    assert [it["finish"] for it in Run(tmp_path / "b").samples[:3]] == [
        it["finish"] for it in three[0]["samples"]
    ]
    assert pq.read_table(tmp_path / "b/results.parquet").to_pylist() == three and "Ended by" in output


def test_the_draws_are_those_of_the_first_release(model, out):
    lines, _ = generate(
        1, model, out, PROMPTS[:3], infer__temperature=1.5, infer__top_p=0.9, infer__max_new_tokens=8
    )
    assert [line["generated"] for line in lines] == [
        "\ufffd\x06\ufffd\x1bmA\ufffdT",
        ";<\ufffd\ufffd1\ufffde\x12",
        "\x18r~9\ufffd\r_\x1f",
    ]


def test_special_tokens_can_stay_in_the_text(model, tmp_path):
    reference = Reference(model)
    _, reply = greedy(reference, PROMPTS[0], 6)
    reference.tokenizer.add_special_tokens({"pad_token": reference.tokenizer.convert_ids_to_tokens(reply[2])})
    for part in (reference.model, reference.tokenizer):
        part.save_pretrained(tmp_path / "marked")
    texts = []
    for keeps in (True, False):
        keys = {"infer__max_new_tokens": 6, "infer__special_tokens": keeps}
        [line], _ = generate(1, tmp_path / "marked", tmp_path / str(keeps), PROMPTS[:1], **keys)
        texts.append(line["generated"])
        assert texts[-1] == reference.tokenizer.decode(reply, skip_special_tokens=not keeps)
    assert texts[0] != texts[1]


def test_replies_follow_a_schema_or_a_list_of_choices(model, tmp_path):
    keys = {"infer__temperature": 3, "infer__max_new_tokens": 40}
    lines, _ = generate(1, model, tmp_path / "a", **keys | TINY_CACHE, infer__schema=json.dumps(PERSON))
    people = [json.loads(line["generated"]) for line in lines]
    assert all(
        it["name"].isalpha() and len(it["name"]) <= 4 and it["adult"] in (True, False) for it in people
    )
    assert {line["finish"] for line in lines} == {"eos"} and len({it["name"] for it in people}) > 4
    assert generate(2, model, tmp_path / "b", **keys, infer__schema=json.dumps(PERSON))[0] == lines
    choices = ['say "no"', "ça", "a|b\\", "a\nb"]
    lines, _ = generate(1, model, tmp_path / "c", **keys, infer__samples=6, infer__schema=json.dumps(choices))
    assert {sample["generated"] for line in lines for sample in line["samples"]} == set(choices)


def _with_a_tokenizer_that_llguidance_refuses():
    import llguidance.hf

    llguidance.hf.from_tokenizer = mock.Mock(side_effect=ValueError("Only fast tokenizers are supported"))


def test_a_schema_that_the_tokenizer_cannot_follow_stops_training_before_its_first_step(llama, data, out):
    keys = {"data__eval_path": data, "train__eval_samples": 1, "train__steps": 1, "infer__schema": '["a"]'}
    outcome = train(1, llama, data, out, _with_a_tokenizer_that_llguidance_refuses, **keys)
    assert "step 1/1" not in outcome.refused("cannot be used with this model's tokenizer").output


def schema_of(*words, config=None):
    return json.loads(
        load_job("infer", ["infer.task=generate", *words], config, "model", "rows").infer.schema
    )


def test_a_schema_is_json_a_file_or_part_of_the_job_file(tmp_path):
    (file := tmp_path / "person.json").write_text(json.dumps(PERSON), encoding="utf-16")
    assert schema_of(f"infer.schema={file}") == PERSON
    for schema in (PERSON, ["a,b", "c"]):
        words, _ = as_words(dict(flattened({"infer": {"schema": schema}})), {})
        assert schema_of(*words) == schema
    (config := tmp_path / "job.yaml").write_text("infer:\n  schema: [yes, no, 1]\n")
    assert schema_of(config=str(config)) == ["yes", "no", "1"]
    config.write_text(
        "infer:\n  schema:\n    anyOf: [{enum: [yes, 1e-3]}, {type: object, additionalProperties: false}]"
    )
    assert schema_of(config=str(config)) == {
        "anyOf": [{"enum": ["yes", 0.001]}, {"type": "object", "additionalProperties": False}]
    }


@pytest.mark.parametrize(
    ("schema", "phrase"),
    [
        ("yes,no", "cannot be read as a file"),
        ("[yes, no]", "not valid JSON"),
        pytest.param(json.dumps(list(map(str, range(9000)))), "the limit is 50,000", id="long"),
        ('{"name": "string"}', "has no type"),
        ("[]", "a list of texts"),
        ("[1, 2]", "a list of texts"),
        ('{"type": "strin"}', "cannot be followed"),
        ('{"$ref": "#/missing"}', "cannot be followed"),
    ],
)
def test_a_bad_schema_is_refused_before_the_queue(schema, phrase):
    with pytest.raises(JobError, match=phrase):
        schema_of(f"infer.schema={schema}")


@pytest.mark.parametrize(
    ("keys", "published", "wanted"),
    [
        ({}, {"do_sample": True, "top_p": 0.9, "min_p": 0.1}, Sampling(1.0, 50, 0.9, 0.1)),
        ({"top_k": 0, "top_p": 1}, {"do_sample": True, "temperature": 0.6, "top_p": 0.9}, Sampling(0.6)),
        ({"temperature": 0}, {"do_sample": True, "top_k": 20}, Sampling(0.0, 20)),
        ({}, {"temperature": 0.6, "repetition_penalty": 1.1}, Sampling(repetition_penalty=1.1)),
        ({"generation_config": False}, {"do_sample": True, "temperature": 0.6}, Sampling()),
    ],
)
def test_a_key_that_is_set_wins_over_the_models_generation_config(keys, published, wanted):
    assert sampling_from(Infer(**{"generation_config": True} | keys), GenerationConfig(**published)) == wanted


def test_a_run_that_stored_the_usual_sampling_values_resumes_with_them_unset():
    stored = flatten(Job(infer=Infer(temperature=0, top_k=0, top_p=1)))
    del stored["infer.min_p"], stored["infer.generation_config"]
    assert not changes(stored, flatten(Job()))
    assert changes(stored, flatten(Job(infer=Infer(min_p=0.1)))).keys() == {"infer.min_p"}


@pytest.mark.parametrize(("ranks", "pp"), [(2, 2), (2, 1)])
def test_the_choices_of_a_question_share_its_prompt(model, tmp_path, out, ranks, pp):
    rows = [{"prompt": prompt, "completion": it["completion"]} for prompt in PROMPTS for it in tiny.rows(4)]
    rows[5] = {"prompt": "x" * 99, "completion": "too long"}
    keys = {"parallel__pp": pp, "data__micro_tokens": 96, "infer__token_logprobs": True}
    keys |= {"data__overlong": "drop"}
    outcome = infer(ranks, model, tiny.save_rows(tmp_path / "rows.jsonl", rows), out, **keys).succeeded()
    assert "Shared prefixes spared" in outcome.output
    lines, reference = read_lines(out / "results.jsonl"), Reference(model)
    assert "the limit is 96" in lines.pop(5)["error"] and len(lines) == len(rows) - 1
    for line in lines:
        wanted = reference.logprobs(line["input"])
        assert line["token_logprobs"] == pytest.approx(wanted.tolist(), abs=1e-3)
        assert line["logprob"] == pytest.approx(wanted.sum().item(), rel=1e-5)
        assert reference.tokenizer.decode(line["token_ids"]) == line["input"]["completion"]


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ({}, "no pipeline, 2 replicas"),
        ({"parallel__tflops": "1,3"}, "no pipeline, 2 replicas"),
        # Replicas then have fixed shares of the rows, and the slow one would set the time.
        ({"parallel__tflops": "1,3", "train__deterministic": True}, "a pipeline of 2 ranks"),
    ],
)
def test_ranks_with_room_for_the_model_become_replicas(model, out, keys, shape):
    lines, output = generate(2, model, out, parallel__pp="", infer__max_new_tokens=4, **keys)
    reference = Reference(model)
    assert shape in output
    assert [it["generated"] for it in lines] == [
        reference.generate(reference.tokenizer(prompt).input_ids, 4)[0] for prompt in PROMPTS
    ]
