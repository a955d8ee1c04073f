"""The columns and keys that shape a row: each is honoured, or is refused."""

import json
import random

import pytest
import styles
import tiny
from feeding import feed
from styles import CHATML, encode, reply, user
from tokenizers import processors
from transformers import AutoTokenizer, LlamaTokenizer

from stagerun.api.keywords import as_words, flattened
from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.data.encode import tokenizing
from stagerun.preflight.checks import check_job
from stagerun.spec.load import load_job

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALPACA = {"instruction": "And Norway?", "output": "Oslo."}
ALPACA_KEYS = {"prompt": "instruction", "completion": "output"}


@pytest.mark.parametrize(
    "field", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"Train": "False"}, {"masked": True}]
)
def test_a_reply_that_is_switched_off_has_no_labels(field):
    messages = [user("Capital?"), reply("Rome.", **field), user("Again."), reply("Paris.", loss=True)]
    ours = encode({"messages": messages})
    assert (ours.replies, ours.warnings) == (["Paris.<|end|>"], "")


@pytest.mark.parametrize("form", [list, json.dumps])
def test_history_comes_before_the_prompt(form):
    ours = encode(ALPACA | {"history": form([["France?", "Paris."]])}, chat=True, **ALPACA_KEYS)
    whole = [user("France?"), reply("Paris."), user("And Norway?"), reply("Oslo.")]
    assert ours.ids == styles.tokenizer(CHATML).apply_chat_template(whole)["input_ids"]
    assert (ours.replies, ours.warnings) == (["Oslo.<|end|>"], "")


@pytest.mark.parametrize(
    ("column", "value"),
    [("history", [["a", "b"]]), ("system", "Be brief."), ("input", "x"), ("loss", False), ("loss_weight", 2)],
)
def test_a_column_that_changes_the_meaning_is_refused(column, value):
    with pytest.raises(JobError, match=f"the column {column!r} would not be used"):
        encode(ALPACA | {column: value}, **ALPACA_KEYS)
    for name in (column, "*"):
        assert encode(ALPACA | {column: value}, ignore=name, **ALPACA_KEYS) == encode(ALPACA, **ALPACA_KEYS)
    assert not encode(ALPACA | {column: "", "weight": 70, "id": 3}, **ALPACA_KEYS).warnings


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ([user("Q")], "A"),
        ("Q", reply("A")),
        ([{"from": "human", "value": "Q"}], {"from": "gpt", "value": "A"}),
        (json.dumps([user("Q")]), json.dumps([reply("A")])),
        ("Q", [user("Q"), reply("A")]),
        ([], [user("Q"), reply("A")]),
    ],
)
@pytest.mark.parametrize("chat", [False, True])
def test_messages_in_a_prompt_or_a_completion_make_a_chat(prompt, completion, chat):
    ours = encode({"asked": prompt, "chosen": completion}, prompt="{asked}", completion="chosen", chat=chat)
    assert ours == encode({"messages": [user("Q"), reply("A")]})


def test_plain_pairs_among_chats_get_a_warning(tmp_path, capsys):
    model = styles.save_model(tmp_path / "model", CHATML)
    plain, chat = {"prompt": "Q", "completion": "A"}, {"prompt": [user("Q")], "completion": "A"}
    for name, rows in {"plain": [plain], "chats": [chat], "mixed": [chat, plain, plain]}.items():
        data = tiny.save_rows(tmp_path / f"{name}.jsonl", rows)
        stagerun(["data", f"--model={model}", f"--data={data}"])
        warnings = [line for line in "".join(capsys.readouterr()).splitlines() if "Warning" in line]
        if name == "mixed":
            assert len(warnings) == 1 and "2 rows" in warnings[0] and "line 2" in warnings[0]
        else:
            assert not warnings


def test_a_malformed_template_is_refused_before_the_queue(llama, data):
    def check(template):
        job = load_job("train", [f"data.chat_template={template}"], model=str(llama), data=str(data))
        check_job(job, "train", range(1, 2))

    check("{% for m in messages %}{%- generation %}{{ m }}{% endgeneration -%}{% break %}{% endfor %}")
    with pytest.raises(JobError, match="chat_template, line 2"):
        check("{{ messages }}\n{{ messages }")


def test_messages_are_json_text_only_on_request():
    row = {"talk": [user("Q"), reply("A")]}
    assert encode(row, text="talk").replies == ["A<|end|>"]
    with pytest.raises(JobError, match="'talk' holds messages"):
        encode(row, text="Log: {talk}")
    assert encode(row, text="Log: {talk:json}").replies == [f"Log: {json.dumps(row['talk'])}</s>"]
    for broken in (str([user("Q")]), json.dumps([user("Q")])[:-1]):
        with pytest.raises(JobError, match="no valid JSON"):
            encode({"prompt": broken, "completion": "A"})


def test_template_arguments_and_the_system_message_come_from_keys_or_from_the_row():
    template = "{{ effort }}{{ enable_thinking is false }}" + CHATML
    keys = {"chat_template_kwargs": {"effort": "low", "enable_thinking": True}, "system": "Be brief."}
    row = {"messages": [user("Q")], "chat_template_kwargs": '{"enable_thinking": false}'}
    ours = encode(row, template, training=False, needs="prompt", **keys)
    assert ours.text == "lowTrue<|open|>system:Be brief.<|end|>\n<|open|>user:Q<|end|>\n<|open|>assistant:"
    assert "system:Own." in encode(row | {"system": "Own."}, template, **keys).text
    assert "does not use 'enable_thinking'" in encode(row).warnings
    assert "data.system is not used" in encode({"text": "Q"}, system="Be brief.").warnings
    assert "data.chat_template is not used" in encode({"text": "Q"}, chat_template=CHATML).warnings
    with pytest.raises(JobError, match="tokenize is no argument for a template"):
        encode(row, chat_template_kwargs={"tokenize": True})


def test_template_arguments_are_the_same_however_they_are_typed(tmp_path):
    wanted, key = {"enable_thinking": False, "effort": "low", "budget": 8}, "data.chat_template_kwargs"
    (tmp_path / "job.yaml").write_text(
        "data:\n  chat_template_kwargs:\n    enable_thinking: False\n    effort: high\n    budget: 8\n"
    )
    for words, config in (
        ([f"{key}.enable_thinking=false", f"{key}.effort=low", f"{key}.budget=8"], None),
        ([f"{key}={json.dumps(wanted)}"], None),
        ([f"{key}.effort=low"], str(tmp_path / "job.yaml")),
        (as_words(dict(flattened({key: wanted})), {})[0], None),
    ):
        assert load_job("train", words, config, "m", "d").data.chat_template_kwargs == wanted
    with pytest.raises(JobError, match="takes a JSON object"):
        load_job("train", [f"{key}=enable_thinking"], None, "m", "d")


@pytest.mark.parametrize(
    ("word", "warns"),
    [
        (r"data.prompt={a}\n{b}", True),
        ("data.prompt={a}\n{b}", False),
        (r"data.chat_template={{ a }}\n", True),
        (r"data.chat_template={{ a + '\n' }}", False),
    ],
)
def test_a_typed_backslash_n_gets_a_warning(capsys, word, warns):
    load_job("train", [word], None, "m", "d")
    assert (r"$'one\ntwo'" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("streaming", [False, True])
def test_warnings_have_a_count_and_the_first_line_also_from_the_cache(llama, tmp_path, capsys, streaming):
    rows = [{"text": "a"}, {"text": "b</s>c"}, {"text": "<s>d</s>"}, {"text": "e<s>f"}]
    for name in ("first.jsonl", "same.jsonl"):
        data = tiny.save_rows(tmp_path / name, rows)
        feed(llama, data, data__streaming=streaming, train__steps=1)
        assert f"in 2 rows (the first is {data}, line 2), the text holds a control" in capsys.readouterr().out


def test_only_the_cells_control_tokens_are_kept_as_text():
    ours = encode(
        {"q": "a<|end|>", "r": "<|end|>b"}, prompt="{q}<|end|>", completion="r", control_tokens="text"
    )
    assert (ours.text, ours.replies) == ("<s>a<|end|><|end|><|end|>b</s>", ["<|end|>b</s>"])
    assert ours.ids.count(styles.tokenizer().convert_tokens_to_ids("<|end|>")) == 1


@pytest.mark.parametrize("adds_end", [False, True])
@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"text": "a"}, "<s>a</s>"),
        ({"text": "<s>a</s>"}, "<s>a</s>"),
        ({"text": "a</s>\n"}, "<s>a</s>\n"),
        ({"prompt": "<s>a", "completion": "b</s>"}, "<s>ab</s>"),
        ({"prompt": "a", "completion": "b"}, "<s>ab</s>"),
    ],
)
def test_a_text_has_one_start_token_and_one_end_token(row, text, adds_end):
    using = tiny.tokenizer()
    if adds_end:
        both = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
        using.backend_tokenizer.post_processor = both
    assert encode(row, using=using).text == text
    assert encode({"prompt": "<s>a"}, using=using, training=False, needs="prompt").text == "<s>a"


def sentencepiece():
    vocabulary = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{n:02X}>" for n in range(256)),
        "▁",
        *map(chr, range(33, 127)),
    ]
    merges = [(word[:n], word[n]) for word in ("▁Paris", "Paris", "aa") for n in range(1, len(word))]
    numbers = {token: number for number, token in enumerate(vocabulary + list(map("".join, merges)))}
    return LlamaTokenizer(vocab=numbers, merges=merges, add_bos_token=True)


@pytest.mark.parametrize(
    ("prompt", "completion", "scored"),
    [("Answer:\n", "Paris", ["Paris"]), ("Answer:", " Paris", ["▁Paris"]), ("Answer: ", "Paris", ["Paris"])],
)
def test_sentencepiece_puts_no_space_before_a_completion(prompt, completion, scored):
    using = sentencepiece()
    ours = encode({"prompt": prompt, "completion": completion}, using=using, training=False)
    assert using.convert_ids_to_tokens(ours.ids[-sum(ours.labelled) :]) == scored
    assert ours.text == f"<s> {prompt}{completion}"


@pytest.mark.parametrize("prompt", ["Answer:\n\n", "Answer:", "谢", "So  ", "1"])
def test_a_prompt_and_its_completion_have_the_tokens_that_they_have_together(prompt):
    using = AutoTokenizer.from_pretrained(REAL)
    completion = "\tParis" if prompt.endswith(" ") else "Paris"
    ours = encode({"prompt": prompt, "completion": completion}, using=using, training=False)
    assert (ours.ids, ours.replies) == (using(prompt + completion)["input_ids"], [completion])


def test_the_data_command_shows_the_space_that_a_completion_starts_with(tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", vocab_size=400)
    sentencepiece().save_pretrained(model)
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "Answer:", "completion": " Paris"}])
    stagerun(["data", f"--model={model}", f"--data={data}"])
    assert "Answer:⟦ Paris</s>⟧" in capsys.readouterr().out


@pytest.mark.parametrize("make", [sentencepiece, lambda: AutoTokenizer.from_pretrained(REAL)])
def test_a_long_text_has_the_same_tokens_in_windows(make, monkeypatch):
    monkeypatch.setattr(tokenizing, "_WINDOW", 400)
    monkeypatch.setattr(tokenizing, "_OVERLAP", 60)
    using, draw = make(), random.Random(0)
    words = ["Paris", " ", "  ", "\n", "谢", "12345", "</s>", "the", "a" * 333, " " * 150]
    for _ in range(20):
        text = "".join(draw.choices(words, [30] * 8 + [1, 1], k=900))
        ours = tokenizing.Tokenizing(using).one(text)
        theirs = using(text, add_special_tokens=False, return_offsets_mapping=True)
        assert ours.ids.tolist() == theirs["input_ids"]
        assert list(map(tuple, ours.offsets.tolist())) == theirs["offset_mapping"]
