"""OpenAI batch files, in and out. The `openai` package's types judge the output."""

import base64
import json
from functools import partial

import numpy as np
import pytest
import tiny
from faults import KILL, after_rows
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from ranks import infer, read_lines
from reference import Reference

from stagerun import components
from stagerun.common.errors import JobError
from stagerun.data.read.batch_file import messages_in
from stagerun.data.read.responses_api import as_chat_request
from stagerun.data.read.rows import Row
from stagerun.preflight.checks import check_job
from stagerun.spec.load import load_job

TEMPLATE = "{% if tools %}<tool_call>{{ tools[0].function.name }}{% endif %}"
TEMPLATE += "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
TYPES = {"chat.completion": ChatCompletion, "text_completion": Completion, "response": Response}
TYPES["list"] = CreateEmbeddingResponse
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
FUNCTION = {"name": "tide", "parameters": {"type": "object"}}


def line(id, endpoint, **body):
    return {"custom_id": id, "method": "POST", "url": f"/v1/{endpoint}", "body": {"model": "m"} | body}


def chat(id, **body):
    return line(id, "chat/completions", **{"messages": [{"role": "user", "content": "abc"}]} | body)


GOOD = [
    chat("greedy", max_tokens=7, logprobs=True, top_logprobs=2),
    chat("seeded", max_completion_tokens=5, temperature=0.9, top_p=0.8, n=3, seed=-4),
    chat("same seed", max_completion_tokens=5, temperature=0.9, top_p=0.8, n=3, seed=-4),
    chat("unseeded", max_tokens=9, n=2),
    chat("json", max_tokens=40, response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
    chat("tools", max_tokens=2, tools=[{"type": "function", "function": FUNCTION}], frequency_penalty=0),
    line(
        "text",
        "completions",
        prompt="abc",
        max_tokens=30,
        temperature=1,
        stop=list("abcdefghijklmnop"),
        logprobs=4,
    ),
    line("biased", "completions", prompt=[0, 70], max_tokens=3, logit_bias={"70": 100}),
    line("response", "responses", input="abc", instructions="Be brief.", max_output_tokens=4, top_logprobs=1),
    chat("no limit"),
    line("log", "completions", prompt='[{"role": "user", "content": "a"}]', max_tokens=1),
    line("playground", "responses", input="a", text={"format": {"type": "text"}, "verbosity": "medium"}),
]
BAD = {
    "frequency_penalty=1": chat("penalty", frequency_penalty=1),
    "temperature=-1": chat("cold", temperature=-1),
    "tool_choice": chat("forced", tool_choice="required"),
    "an image": chat(
        "image", messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    ),
    "content is null": chat("null", messages=[{"role": "user", "content": None}]),
    "content is 7": chat("number", messages=[{"role": "user", "content": 7}]),
    "'system' stands beside": chat("system") | {"system": "Be brief."},
    "Did you mean 'max_tokens'": chat("typo", max_token=3),
    "schema cannot": chat(
        "schema", response_format={"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}
    ),
    "not /v1/embeddings": line("other", "embeddings", input="abc"),
    "2 prompts": line("two", "completions", prompt=["a", "b"]),
    "outside the model": line("unknown", "completions", prompt=[10**6]),
    "must be a text": line("nothing", "completions", prompt=[]),
    "model's context": line("long", "completions", prompt=[5] * 2048, max_tokens=6),
    "beside the request's body": chat("astray") | {"max_tokens": 2},
    "stop=": chat("half an emoji", stop=["\ud83d"]),
    "cannot have 'instructions'": chat("misplaced", instructions="Be brief."),
    "token 100257": chat("foreign bias", logit_bias={"100257": -100}),
    "each with a name": line("nameless", "responses", input="a", tools=[{"type": "function"}]),
}
ALL = [BAD["temperature=-1"], *GOOD, *(it for it in BAD.values() if it["custom_id"] != "cold")]


def run(ranks, model, lines, out, **keys):
    data = tiny.save_rows(out.with_suffix(".jsonl"), lines)
    return infer(ranks, model, data, out, data__chat_template=TEMPLATE, infer__max_new_tokens=6, **keys)


def responses(out):
    found = {}
    for it in read_lines(out / "batch_output.jsonl"):
        body = found[it["custom_id"]] = it["response"]["body"]
        assert (it["response"]["status_code"], bool(it["error"])) == (
            (400, True) if "error" in body else (200, False)
        )
        (ErrorObject if it["error"] else TYPES[body["object"]]).model_validate(body.get("error") or body)
    return found


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda it: pytest.approx(float(it), abs=1e-4))


@pytest.fixture(scope="module")
def whole(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("batch") / "run"
    run(2, llama, ALL, out).succeeded()
    return out


def test_each_line_has_its_own_settings(whole, llama):
    found, reference = responses(whole), Reference(llama)
    assert list(found) == [it["custom_id"] for it in ALL]
    prompt = reference.tokenizer("<user>abc</s><assistant>", add_special_tokens=False).input_ids
    for name, most in (("greedy", 7), ("no limit", 6)):
        text, _, count = reference.generate(prompt, most)
        assert found[name]["choices"][0]["message"]["content"] == text
        assert found[name]["usage"] == {
            "prompt_tokens": len(prompt),
            "completion_tokens": count,
            "total_tokens": len(prompt) + count,
        }
    [greedy] = found["greedy"]["choices"]
    entries = greedy["logprobs"]["content"]
    assert (
        bytes(byte for it in entries for byte in it["bytes"]).decode(errors="replace")
        == greedy["message"]["content"]
    )
    assert all(
        len(it["top_logprobs"]) == 2 and it["top_logprobs"][0]["bytes"] == it["bytes"] for it in entries
    )
    assert found["seeded"]["choices"] == found["same seed"]["choices"]
    for name, count in (("seeded", 3), ("unseeded", 2)):
        assert len({it["message"]["content"] for it in found[name]["choices"]}) == count
    assert list(json.loads(found["json"]["choices"][0]["message"]["content"])) == ["a"]
    assert [found[it]["choices"][0]["finish_reason"] for it in ("json", "text", "biased")] == [
        "stop",
        "stop",
        "length",
    ]
    assert found["biased"]["choices"][0]["text"] == reference.tokenizer.decode([70] * 3)
    assert found["response"]["usage"]["input_tokens"] == len(prompt) + len("<system>Be brief.") + 1
    log = GOOD[-2]["body"]["prompt"]
    assert found["log"]["usage"]["prompt_tokens"] == len(reference.tokenizer(log).input_ids)
    assert found["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_line_that_cannot_run_gets_an_error_of_its_own(whole):
    errors = {name: it["error"]["message"] for name, it in responses(whole).items() if "error" in it}
    assert len(errors) == len(BAD)
    assert not {
        phrase: errors[it["custom_id"]] for phrase, it in BAD.items() if phrase not in errors[it["custom_id"]]
    }


@pytest.mark.parametrize("first", [BAD["2 prompts"], chat("typo", messages=None, message="abc")])
def test_so_does_the_first_line(llama, out, first):
    run(1, llama, [first, GOOD[0]], out).succeeded()
    assert ["error" in it for it in responses(out).values()] == [True, False]


@pytest.mark.slow
def test_a_line_equals_that_request_run_alone(whole, llama, tmp_path):
    for number, it in enumerate(GOOD):
        run(1, llama, [it], tmp_path / str(number)).succeeded()
        assert responses(tmp_path / str(number))[it["custom_id"]] == rounded(
            responses(whole)[it["custom_id"]]
        )


def test_a_kill_and_another_layout_give_the_same_file(whole, llama, out):
    run(3, llama, ALL, out, before=partial(after_rows, 3, KILL), infer__rows_in_flight=2).killed()
    assert 3 <= len(read_lines(out / "results.jsonl")) < len(ALL)
    run(2, llama, ALL, out, parallel__pp=1).succeeded()
    assert read_lines(out / "batch_output.jsonl") == rounded(read_lines(whole / "batch_output.jsonl"))


def test_calls_and_reasoning_are_parsed(llama, out, tmp_path):
    """The model can only be made to say one token, so that token is the whole reply."""
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<think>Why</think>{call}{call}"])
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "model", vocab_size=len(tokenizer)))
    said = {"logit_bias": {str(len(tokenizer) - 1): 100}, "max_tokens": 1}
    tools = [{"type": "function", "function": FUNCTION}]
    lines = [chat("chat", tools=tools, **said), chat("one", tools=tools, parallel_tool_calls=False, **said)]
    lines.append(line("response", "responses", input="abc", tools=[{"type": "function"} | FUNCTION], **said))
    run(1, tmp_path / "model", lines, out).succeeded()
    found, function = responses(out), {"name": "tide", "arguments": '{"port": "Brest"}'}
    message = found["chat"]["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"]) == (None, "Why")
    assert [it["function"] for it in message["tool_calls"]] == [function] * 2
    assert len({it["id"] for it in message["tool_calls"]}) == 2
    assert len(found["one"]["choices"][0]["message"]["tool_calls"]) == 1
    assert [it["type"] for it in found["response"]["output"]] == [
        "reasoning",
        "function_call",
        "function_call",
    ]


def test_embeddings(llama, out):
    lines = [
        line("whole", "embeddings", input=["ab", "cde"]),
        line("short", "embeddings", input="ab", dimensions=4),
        line("wide", "embeddings", input="ab", dimensions=4000),
        chat("chat"),
    ]
    data = tiny.save_rows(out.with_suffix(".jsonl"), lines)
    infer(2, llama, data, out, infer__normalize=True).succeeded()
    found, expected = responses(out), Reference(llama).embed("ab", "mean").numpy()
    for name, part in (("whole", expected), ("short", expected[:4])):
        assert found[name]["data"][0]["embedding"] == pytest.approx(part / np.linalg.norm(part), abs=1e-4)
    assert (
        found["whole"]["usage"]["prompt_tokens"] == 7
        and "error" in found["wide"]
        and "error" in found["chat"]
    )
    tiny.save_rows(data, [line("coded", "embeddings", input="ab", encoding_format="base64")])
    infer(1, llama, data, out.with_name("coded")).succeeded()
    [coded] = read_lines(out.with_name("coded") / "batch_output.jsonl")[0]["response"]["body"]["data"]
    assert np.frombuffer(base64.b64decode(coded["embedding"]), "<f4") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [chat("a"), *(chat(str(it)) for it in range(3000)), chat("a")],
            "line 3002: the custom_id 'a' .* line 1",
        ),
        ([chat("a", best_of=2)], "No request can be answered.*data.ignore=best_of"),
    ],
)
def test_refused_before_the_queue(llama, tmp_path, lines, message):
    data = tiny.save_rows(tmp_path / "batch.jsonl", lines)
    with pytest.raises(Exception, match=message):
        components.pipeline_infer(
            "infer.max_new_tokens=3", model=str(llama), data=str(data), out=str(tmp_path / "out")
        )
    job = load_job(
        "infer", ["infer.task=generate", "data.ignore=best_of,custom_id"], model=str(llama), data=str(data)
    )
    check_job(job, "infer", range(1, 2))


def test_the_items_of_a_response_become_messages():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "function_call", "call_id": "c", "name": "tide", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Noon"},
    ]
    row = Row({}, "batch.jsonl", 1)
    call = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    assert as_chat_request(row, {"input": items, "instructions": "Be brief."})["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Noon"},
    ]
    with pytest.raises(JobError, match="only functions"):
        as_chat_request(row, {"input": "a", "tools": [{"type": "web_search"}]})


def test_the_text_parts_of_a_message_each_get_a_line():
    parts = [{"type": "text", "text": it} for it in ("One.", "Two.")]
    [message] = messages_in(Row({}, "batch.jsonl", 1), [{"role": "user", "content": parts}])
    assert message["content"] == "One.\nTwo."
