"""Rows in other trainers' and servers' formats give the tokens of the usual form, or are refused."""

import json
import re
import shlex

import feeding
import pytest
import styles
import tiny
from styles import CHATML, call, encode, reply, user

from stagerun.cli.data import describe
from stagerun.common.errors import JobError
from stagerun.data.read.extras import ExtraColumns
from stagerun.spec.job import Data
from stagerun.spec.load import load_job
from stagerun.tasks.preference.rows import open_pairs

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The sea's height.\nIn métres"}}]
CHAT = [user("Q"), reply("A")]
WRAPS_ANSWERS = CHATML.replace(
    "{% else %}", "{% elif m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}"
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return styles.save_model(tmp_path_factory.mktemp("chat") / "model", CHATML)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(at, role="tool_call", before="", **fields):
    return said(role, before + json.dumps({"name": "tide", "arguments": {"at": at}}), **fields)


def chosen(folder, row, **keys):
    file = tiny.save_rows(folder / "pairs.jsonl", [row])
    reader, shape = open_pairs([str(file)], Data(**keys), ExtraColumns())
    return shape.read(reader.first())


@pytest.mark.parametrize(
    ("turns", "text"),
    [
        ([calling("six"), calling("ten")], ""),
        ([reply("Wait."), calling("six"), calling("ten")], "Wait."),
        ([calling("six", "function_call", "<think>Hm</think>\n"), calling("ten")], "<think>Hm</think>"),
    ],
)
def test_a_replys_text_and_calls_are_one_turn(turns, text):
    whole = reply(text, tool_calls=[call({"at": "six"}), call({"at": "ten"})])
    rest = [said("tool", "low"), reply("Low.")]
    assert encode({"messages": [user("Q"), *turns, *rest]}) == encode({"messages": [user("Q"), whole, *rest]})


@pytest.mark.parametrize(
    ("messages", "name"),
    [
        ([user("Q"), reply("AB", train_detail=[{"begin_offset": 0, "train": False}])], "train_detail"),
        ([user("Q"), reply([{"type": "text", "text": "A", "train": False}])], "train"),
        ([user("Q"), reply([{"type": "text", "text": "A", "weight": 0}])], "weight"),
        ([said("user", "Q", train=True), reply("A")], "train"),
        ([user("Q"), reply("A", loss=False), calling("six")], "weight"),
    ],
)
def test_a_mask_inside_a_turn_is_refused_where_there_is_a_loss(messages, name):
    with pytest.raises(JobError, match=rf"whole replies.*data\.ignore={name}\."):
        encode({"messages": messages})
    assert encode({"messages": messages}, ignore=name).replies[0].startswith("A")
    assert encode({"messages": messages}, training=False, needs="text").ids


def test_masks_and_nulls_that_change_nothing_pass():
    messages = [
        said("user", "Q", train=False, weight=1),
        reply([{"type": "text", "text": "A", "train": True}]),
    ]
    assert encode({"messages": messages, "tools": "null", "label": 1}).ids == encode({"messages": CHAT}).ids


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_what_hermes_spells_out_appears_once(spell):
    start = [said("system", f"Use <tools>{spell(TOOLS)}</tools>"), user("Q"), reply("Looking")]
    tagged = said("tool", "<tool_response>\nlow\n</tool_response>\n<tool_response>\nhigh\n</tool_response>\n")
    row = {"messages": [*start, tagged, reply("A")], "tools": json.dumps(TOOLS)}
    bare = [*start, said("tool", "low"), said("tool", "high"), reply("A")]
    assert encode(row, WRAPS_ANSWERS) == encode({"messages": bare}, WRAPS_ANSWERS)
    plain = CHATML.replace("{{ tools | tojson }}", "")
    assert encode(row, plain).text == styles.tokenizer(plain).apply_chat_template(
        row["messages"], tokenize=False
    )
    example = said("system", 'Call like {"name": "tide"}')
    assert "height" in encode({"messages": [example, *CHAT], "tools": TOOLS}).text


@pytest.mark.parametrize("content", [None, ""])
def test_calls_and_tools_as_text_need_a_template_that_renders_them(content):
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.functions }}{{ m.function_calls }}")
    system, calls = said("system", "S", functions="[tide]"), reply(content, function_calls="tide(at=6)")
    assert encode({"messages": [system, user("Q"), calls]}, template).replies == ["tide(at=6)<|end|>"]
    with pytest.raises(JobError, match="drops a tool call"):
        encode({"messages": [user("Q"), calls]})
    with pytest.raises(JobError, match="drops the tools"):
        encode({"messages": [system, *CHAT]})


def test_a_system_prompt_and_an_effort_take_effect():
    template = "{{ reasoning_effort }}" + CHATML
    ours = encode({"messages": CHAT, "system_prompt": "S", "reasoning_effort": "low"}, template)
    expected = styles.tokenizer(template).apply_chat_template(
        [said("system", "S"), *CHAT], reasoning_effort="low"
    )
    assert ours.ids == expected["input_ids"]
    with pytest.raises(JobError, match="'system_prompt' would not be used"):
        encode({"prompt": "Q", "completion": "A", "system_prompt": "S"})


def test_a_label_of_zero_is_a_verdict_only_on_a_reply():
    for row in ({"messages": CHAT}, {"prompt": "Q", "completion": "A"}):
        with pytest.raises(JobError, match=r"completion to avoid.*train\.task=kto"):
            encode(row | {"label": 0})
    review = {"text": "Dull.", "name": " bad", "label": 0}
    assert encode(review).text.endswith("Dull.</s>")
    assert encode(review, prompt="text", completion="name").replies == [" bad</s>"]


@pytest.mark.parametrize(
    "fields",
    [
        {"conversation": [user("Why")]},
        {"dialogue": [user("Why")]},
        {"problem": "1+1"},
        {"question": "It is so"},
        {"task": "Say whether the sky is blue."},
        {"ask": "Why?"},
        {"ask": "Hi"},
        {"claim": "2 > 1"},
        {"q": "挨拶"},
    ],
)
def test_a_pair_does_not_lose_its_prompt(tmp_path, fields):
    row, [name] = fields | {"chosen": "It is so.", "rejected": "It is not."}, fields
    with pytest.raises(JobError, match=rf"set data\.prompt={name}\."):
        chosen(tmp_path, row)
    assert chosen(tmp_path, row, ignore=name) == ("It is", " so.")


def test_pairs_that_hold_their_prompt_may_have_other_columns(tmp_path):
    start = "Human: Why?\n\nAssistant:"
    row = {"chosen": f"{start} So.", "rejected": f"{start} No.", "question": "Why?", "id": "a-1", "votes": 3}
    metadata = {"source": "web", "maker": "gpt-4", "no": "007", "safe": "True", "row id": "abc"}
    assert chosen(tmp_path, metadata | {"chosen": "It is so.", "rejected": "It is not."}) == ("It is", " so.")
    assert chosen(tmp_path, row | {"note": "The second reply is much too curt."}) == (start, " So.")
    row = {"messages": CHAT, "rejected_response": "B", "rejected_tools": json.dumps(TOOLS)}
    assert chosen(tmp_path, row | {"tools": TOOLS}).tools == TOOLS
    with pytest.raises(JobError, match="'rejected_tools' would not be used"):
        chosen(tmp_path, row)


@pytest.mark.parametrize("envelope", ["", "params"])
def test_the_advice_for_differing_requests_works_and_keeps_the_prefill(chat_model, tmp_path, envelope):
    requests = [{"messages": CHAT, "max_tokens": it, "stop_sequences": ["x"]} for it in (7, 9)]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{envelope: it} if envelope else it for it in requests])
    keys = {"infer__task": "generate", "data__messages": f"{envelope}.messages".lstrip(".")}
    for name in ("max_tokens", "stop_sequences"):
        with pytest.raises(JobError, match=f"the request has {name}=") as refusal:
            feeding.feed(chat_model, data, "infer", **keys)
        for word in shlex.split(re.search(r"set (infer.*)\. If", str(refusal.value))[1]):
            key, value = word.split("=")
            keys[key.replace(".", "__")] = value
    expected = styles.tokenizer(CHATML).apply_chat_template(CHAT, continue_final_message=True)["input_ids"]
    samples = feeding.samples(feeding.feed(chat_model, data, "infer", **keys))
    assert [it.tokens.tolist() for it in samples] == [expected] * 2


def test_the_data_command_refuses_an_answer_that_the_job_would(chat_model, tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": it} for it in ("2", "2a")])
    words = ["train.task=grpo", "rl.rewards=final_number"]
    job = load_job("train", words, model=str(chat_model), data=str(data), out=str(tmp_path / "out"))
    with pytest.raises(JobError, match="line 2: the reward final_number cannot read"):
        describe(job, True, 1)
