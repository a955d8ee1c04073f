"""Which tokens a row has, and which of them have labels."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from feeding import feed, labelled_runs, samples, source, texts
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import metrics, train
from reference import load
from transformers import AutoTokenizer

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
SIMPLE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}" + CALLS + "</s>{{ '\n' }}{% endfor %}" + ASK
)
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + SIMPLE
DROPS_THOUGHTS = SIMPLE.replace(
    "{{ m.content }}",
    "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}{{ m.content.split('</t>')[-1] }}"
    "{% else %}{{ '' if '</t>' in m.content else '<t></t>' }}{{ m.content }}{% endif %}",
)
MOVES_THE_SYSTEM_TURN = (
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}<s>{% for m in messages %}"
    "{% if m.role == 'user' %}[Q]{{ messages[0].content if m is sameas asked[-1] }} {{ m.content }}[/Q]"
    "{% elif m.role == 'assistant' %}{{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
NAMES_THE_CALL_IN_ITS_ANSWER = SIMPLE.replace(
    "{{ m.role }}\n", "{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' else m.role }}\n"
)


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def sample_of(model, folder, row, template=None, **keys):
    keys |= {"data__chat_template": template} if template else {}
    keys |= {"data__ignore": "tools"} if template and "tools" not in template else {}
    [sample] = samples(feed(model, tiny.save_rows(folder / "chat.jsonl", [row]), **keys))
    return sample


def test_the_end_token_has_a_label_although_it_is_the_pad_token(llama, tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"q": "a", "r": "b", "n": 7}])
    assert tiny.tokenizer().pad_token == "</s>"
    assert texts(llama, data, data__prompt="{{{q}}} {n}", data__completion="r") == [
        ("<s>{a} 7b</s>", "b</s>")
    ]
    assert texts(llama, data, data__text="q") == [("<s>a</s>", "a</s>")]
    assert texts(llama, data, data__text="q", kind="infer") == [("<s>a", "a")]


@pytest.mark.parametrize(
    ("overlong", "labels", "note"),
    [
        ("truncate", ["abcd", "g</s>"], "2 truncated to 6 tokens, 1 left out for having no labelled token"),
        ("split", ["abcd", "ef</s>", "z</s>", "g</s>"], "2 split at 6 tokens"),
        ("drop", ["g</s>"], "2 dropped for having over 6 tokens"),
    ],
)
def test_overlong_rows_are_counted(llama, tmp_path, capsys, overlong, labels, note):
    rows = [{"prompt": p, "completion": c} for p, c in (("p", "abcdef"), ("p" * 6, "z"), ("p", "g"))]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    assert [text for _, text in texts(llama, data, data__micro_tokens=6, data__overlong=overlong)] == labels
    assert f"3 rows ({note})" in capsys.readouterr().out
    with pytest.raises(JobError, match="line 1: the row has 9 tokens, and the limit is 6"):
        feed(llama, data, data__micro_tokens=6, data__overlong="error")


@pytest.mark.parametrize(
    ("extra", "tokens", "labelled"),
    [
        ({}, [5, 6, 7, 1], [6, 7, 1]),
        ({"labels": [5, -100, 7, -100]}, [5, 6, 7, 1], [7]),
        ({"completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]}, [5, 6, 7], [7]),
    ],
)
def test_tokens_made_beforehand_are_used_as_they_are(llama, tmp_path, extra, tokens, labelled):
    sample = sample_of(llama, tmp_path, {"input_ids": [5, 6, 7, 1], "text": "unused"} | extra)
    assert (sample.tokens.tolist(), sample.tokens[sample.labelled].tolist()) == (tokens, labelled)


WORDS = st.lists(
    st.sampled_from(["Yes", " ", "no.", "\n", "assistant", "<|im_end|>", "é谢", "4"]), max_size=4
)


@settings(max_examples=40)
@given(st.lists(WORDS.map("".join).map("A{}".format), min_size=3, max_size=8), st.booleans())
def test_a_real_template_labels_the_replies_and_their_terminators(tmp_path_factory, contents, has_system):
    messages = chat(*contents)[not has_system :]
    sample = sample_of(
        INSTRUCT, tmp_path_factory.mktemp("chat"), {"messages": messages}, data__control_tokens="parse"
    )
    assert (
        sample.tokens.tolist() == source(INSTRUCT, None).tokenizer.apply_chat_template(messages)["input_ids"]
    )
    assert labelled_runs(INSTRUCT, sample) == [f"{reply}<|im_end|>" for reply in contents[2::2]]


@pytest.mark.parametrize(
    ("template", "last", "replies"),
    [
        (SIMPLE, "no", ["<t>hm</t>no </s>", "no</s>"]),
        (DROPS_THOUGHTS, "<t>so</t>no", ["no </s>", "<t>so</t>no</s>"]),
        (DROPS_THOUGHTS, "no", ["no </s>", "<t></t>no</s>"]),
        (MOVES_THE_SYSTEM_TURN, " no", ["<t>hm</t>no</s>", "no</s>"]),
    ],
)
def test_templates_that_rewrite_earlier_turns(llama, tmp_path, template, last, replies):
    messages = chat("Be brief", "no", "<t>hm</t>no ", "Say no", last)
    sample = sample_of(llama, tmp_path, {"messages": messages}, template)
    whole = tiny.tokenizer().apply_chat_template(messages, chat_template=template)["input_ids"]
    assert sample.tokens.tolist() == whole
    assert labelled_runs(llama, sample) == replies


TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"type": "function", "id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_CHAT = [
    *chat("Be brief", "1+1?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": [{"type": "text", "text": "Two"}]},
]
SHAREGPT = [
    {"from": "human", "value": "1+1?"},
    {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
    {"from": "observation", "value": "2"},
    {"from": "GPT", "value": "Two"},
]


@pytest.mark.parametrize("template", [WITH_TOOLS, NAMES_THE_CALL_IN_ITS_ANSWER])
def test_tool_calls_have_labels_and_their_answers_have_none(llama, tmp_path, template):
    sample = sample_of(llama, tmp_path, {"messages": TOOL_CHAT, "tools": TOOLS}, template)
    assert labelled_runs(llama, sample) == ['[add {"a": 1}]</s>', "Two</s>"]
    assert ('"type": "function"' in tiny.tokenizer().decode(sample.tokens)) == (template == WITH_TOOLS)
    shared = {"conversations": SHAREGPT, "system": "Be brief", "tools": json.dumps(TOOLS)}
    assert sample_of(llama, tmp_path, shared, template).to_json() == sample.to_json()


def test_a_chat_is_the_same_from_parquet_and_from_a_csv_cell(llama, tmp_path):
    messages = [*TOOL_CHAT[:4], {"role": "assistant", "content": "Two"}]
    calls = [{"function": {"name": "add", "arguments": {name: 1}}} for name in "ab"]
    messages[2] = {"role": "assistant", "tool_calls": calls}
    pq.write_table(pa.Table.from_pylist([{"talk": messages}]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text('talk\n"' + json.dumps(messages).replace('"', '""') + '"\n')
    expected = sample_of(llama, tmp_path, {"messages": messages}, SIMPLE).to_json()
    for name in ("a.parquet", "a.csv"):
        [sample] = samples(feed(llama, tmp_path / name, data__messages="talk", data__chat_template=SIMPLE))
        assert sample.to_json() == expected


def test_replies_in_a_prompt_or_with_no_weight_have_no_labels(llama, tmp_path):
    messages = chat("s", "q", "first", "q", "second")
    halves = {"prompt": messages[:4], "completion": messages[4:]}
    weighted = {
        "messages": [message | {"weight": int(message["content"] != "first")} for message in messages]
    }
    for row in (halves, weighted):
        assert labelled_runs(llama, sample_of(llama, tmp_path, row, SIMPLE)) == ["second</s>"]


def test_a_template_that_prints_the_date_gets_the_runs_own(llama, tmp_path):
    for year in (2020, 2021):
        row, template = {"messages": chat("s", "q", "a")}, "{{ strftime_now('%Y') }}" + SIMPLE
        sample = sample_of(llama, tmp_path, row, template, today=datetime.date(year, 1, 1))
        assert tiny.tokenizer().decode(sample.tokens[:4]) == str(year)


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": chat("s", "q", "a")}, None, "has no chat template"),
        ({"messages": chat("s", "q", "a")}, "{% for %}", "malformed at its line 1"),
        ({"messages": chat("s", "q")}, SIMPLE, "has no labelled token"),
        (
            {"messages": chat(*"sqa")},
            "{{ raise_exception('No system') if messages[2] }}",
            "line 1: .*No system",
        ),
        ({"messages": [{"content": "a"}]}, SIMPLE, "line 1, message 1: a message is an object"),
        ({"messages": [{"from": "function_call", "value": "f()"}]}, SIMPLE, "a tool call is JSON"),
        ({"messages": chat(*"a" * 2001)}, SIMPLE, "over 2,000 messages"),
        ({"messages": "hello"}, SIMPLE, "must hold a list"),
        ({"input_ids": [1, 2.5]}, None, "token ids"),
        ({"input_ids": [1, 999]}, None, "token 999 is outside"),
        ({"input_ids": [4, 5], "labels": [5, -100]}, None, "Do not shift"),
        ({"input_ids": [4, 5], "labels": [5]}, None, "labels has 1 values"),
    ],
)
def test_a_row_that_would_be_labelled_wrongly_is_refused(llama, tmp_path, row, template, message):
    with pytest.raises(JobError, match=message):
        sample_of(llama, tmp_path, row, template)


def test_training_on_chats_gives_transformers_own_masked_loss_and_exports_the_template(llama, tmp_path, out):
    chats = [chat("s", "why", "so", "how", "thus"), chat("", "and", "then")]
    data = tiny.save_rows(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    (tmp_path / "mine.jinja").write_text(SIMPLE)
    train(2, llama, data, out, data__chat_template=tmp_path / "mine.jinja", train__steps=1).succeeded()
    marked = "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}"
    marked += "{% generation %}{{ m.content }}"
    marked += "</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{{ '\n' }}{% endfor %}"
    options = {"return_assistant_tokens_mask": True, "return_tensors": "pt", "padding": True}
    batch = tiny.tokenizer().apply_chat_template(chats, chat_template=marked, **options)
    labels = torch.where(batch["assistant_masks"] == 1, batch["input_ids"], -100)
    assert metrics(out)[0]["loss"] == pytest.approx(
        load(llama)(batch["input_ids"], labels=labels).loss.item(), rel=1e-5
    )
    assert AutoTokenizer.from_pretrained(out / "model").chat_template == SIMPLE


def test_the_data_command_shows_labels_counts_and_packs_without_weights(tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    rows = [{"prompt": "Q\x1b", "completion": "a" * length} for length in (4, 4, 4, 1, 30)]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    words = ["data.micro_tokens=16", "train.microbatches=2", "data.overlong=truncate"]
    stagerun(["data", f"--model={model}", f"--data={data}", *words])
    output = capsys.readouterr().out
    for part in (
        "5 rows (1 truncated to 16 tokens)",
        "line 1: 8 tokens\n<s>Q\\x1b⟦aaaa</s>⟧\n",
        "least 5, 10% 5, median 8, 90% 34",
        "Packs: 3 of 16 tokens, 93.75% full",
        "Steps in an epoch: 2,",
    ):
        assert part in output


@pytest.mark.parametrize(
    ("keys", "notices"),
    [
        ({"data__chat_template": SIMPLE}, True),
        ({"data__chat_template": SIMPLE, "data__chat": True}, False),
        ({"data__chat_template": SIMPLE, "infer__task": "embed"}, False),
        ({}, False),
    ],
)
def test_plain_prompts_for_a_chat_model_get_a_notice(llama, tmp_path, capsys, keys, notices):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "hi"}])
    feed(llama, data, "infer", **{"infer__task": "generate"} | keys)
    assert ("data.chat=true" in capsys.readouterr().out) == notices
