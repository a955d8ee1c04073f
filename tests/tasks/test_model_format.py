"""A tuned model is prompted as it was trained: by later jobs, and by transformers and peft."""

import json
import re
from pathlib import Path

import pytest
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, metrics, read_lines, train
from rewards import named
from transformers import AutoTokenizer

from stagerun.cli.main import main
from stagerun.common.errors import JobError
from stagerun.data.chat.defaults import with_defaults, without_defaults
from stagerun.models.weights.source import ModelSource
from stagerun.preflight.stored_keys import as_run
from stagerun.spec.load import load_command
from stagerun.spec.model_format import FILE, ModelFormat

TEMPLATE = (
    "  {% if mood is defined %}({{ mood }}){% endif %}"
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hi"}]
PROMPT = "(dry)[s]Be brief.</s>[u]Hi</s>[a]"
RECORDED = {"version": 1, "chat": "prompts", "system": "Be brief.", "chat_template_kwargs": {"mood": "dry"}}


def chat_model(folder, template=TEMPLATE, **changes):
    tiny.save_model(folder, num_hidden_layers=1, initializer_range=0.2, **changes)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("tuned"), with_defaults(TEMPLATE, ModelFormat(**RECORDED)))
    (folder / FILE).write_text(json.dumps(RECORDED))
    return folder


def served(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)


def shown(capsys, model, rows, *words):
    main(["data", "--model", str(model), "--data", str(rows), *words])
    return re.sub("[⟦⟧]", "", capsys.readouterr().out)


GENERATE = ("--infer", "infer.task=generate")


@pytest.mark.parametrize(
    ("row", "words", "text"),
    [
        ({"prompt": "Hi"}, GENERATE, PROMPT),
        ({"text": "Hi"}, GENERATE, PROMPT),
        ({"prompt": "Hi"}, (*GENERATE, "data.system="), "(dry)[u]Hi</s>[a]"),
        ({"prompt": "Hi"}, (*GENERATE, "data.chat_template_kwargs="), "[s]Be brief.</s>[u]Hi</s>[a]"),
        ({"prompt": "Hi", "system": "No."}, GENERATE, "(dry)[s]No.</s>[u]Hi</s>[a]"),
        ({"prompt": "Hi"}, (*GENERATE, "data.chat=false"), "<s>Hi"),
        ({"body": {"prompt": "Hi"}}, GENERATE, "<s>Hi"),
        ({"prompt": "Hi", "completion": "Yo"}, (), PROMPT + "Yo</s>"),
        ({"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, ("train.task=dpo",), PROMPT + "No</s>"),
        ({"chosen": "Hi Yo", "rejected": "Hi No"}, ("train.task=dpo",), "<s>Hi No</s>"),
        ({"words": "Hi"}, ("data.text=words",), "<s>Hi</s>"),
        ({"text": "Hi"}, ("--infer",), "<s>Hi"),
        ({"text": "Hi"}, ("--infer", "infer.task=embed"), "<s>Hi"),
    ],
)
def test_a_later_job_takes_the_format_where_it_applies(tuned, tmp_path, capsys, row, words, text):
    output = shown(capsys, tuned, tiny.save_rows(tmp_path / "rows.jsonl", [row]), *words)
    assert text in output.splitlines()
    assert f"As {tuned} was trained: data." in output
    assert "Warning" not in output


def test_a_prompt_does_not_go_through_the_template_twice(tuned, tmp_path, capsys):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": PROMPT}])
    with pytest.raises(SystemExit, match="line 1: the prompt is written out"):
        shown(capsys, tuned, rows, *GENERATE)
    assert f"<s>{PROMPT}" in shown(capsys, tuned, rows, *GENERATE, "data.chat=false").splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "text"), [({}, "<s>Hi"), ({"data__chat": True}, PROMPT.removesuffix("[a]"))]
)
def test_a_classifier_gets_its_texts_as_in_training(tuned, tmp_path, out, capsys, keys, text):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "Hi", "label": it} for it in "aabb"])
    train(1, tuned, rows, out, train__task="classify", train__steps=1, **keys).succeeded()
    assert text in shown(capsys, out / "model", rows, "--infer", "infer.task=classify").splitlines()


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        (json.dumps(RECORDED | {"prefill": "a"}), "prefill: Extra inputs"),
        (json.dumps(RECORDED | {"version": 2, "prefill": "a"}), "format version 2"),
        (json.dumps(RECORDED | {"control_tokens": "drop"}), "control_tokens"),
        ("[]", "its content"),
        ("{", "malformed JSON"),
    ],
)
def test_an_unknown_format_is_refused_before_the_queue(tmp_path, data, out, text, refusal):
    (tmp_path / FILE).write_text(text)
    with pytest.raises(JobError, match=refusal):
        as_run(load_command("infer", model=str(tmp_path), data=str(data), out=str(out)), "infer")


_TOKENIZER = tiny.tokenizer()
_TEXTS = st.lists(
    st.sampled_from(["{{ 1 }}", "{%", "%}", "#}", "'", '"', "\\", "\\n", "\r\n", "\t"]) | st.text(max_size=3),
    min_size=1,
).map("a".join)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    _TEXTS.filter(bool), _TEXTS | st.booleans() | st.dictionaries(_TEXTS, st.lists(st.none() | st.integers()))
)
def test_the_template_holds_any_text_as_text(system, mood):
    recorded = ModelFormat(version=1, system=system, chat_template_kwargs={"mood": mood})
    template = with_defaults(TEMPLATE, recorded)
    render = _TOKENIZER.apply_chat_template
    own = [{"role": "system", "content": "Mine."}, *QUESTION]
    assert render(QUESTION, chat_template=template, tokenize=False) == f"({mood})[s]{system}</s>[u]Hi</s>"
    assert render(own, chat_template=template, tokenize=False, mood="x") == "(x)[s]Mine.</s>[u]Hi</s>"
    assert without_defaults(template, recorded) == TEMPLATE


def test_a_template_that_would_render_otherwise_is_exported_as_it_is(tmp_path, capsys):
    of_parts = "{% for m in messages %}{{ m.content[0].text + '.' }}{% endfor %}"
    source = ModelSource(str(chat_model(tmp_path, of_parts)))
    source.exported_format = ModelFormat(version=1, system="Be brief.")
    assert source.exported_template == of_parts
    assert "cannot hold data.system" in capsys.readouterr().err


@pytest.mark.slow
def test_each_stage_of_a_chain_prompts_in_the_trained_form(tmp_path, capsys, monkeypatch):
    row = {"prompt": "Hi", "completion": "Yo.", "chosen": "Yo.", "rejected": "No."}
    rows, short = tiny.save_rows(tmp_path / "rows.jsonl", [row]), {"train__steps": 1, "train__lr": 1e-5}
    keys = {"data__chat": True, "data__system": "Be brief.", "data__chat_template_kwargs__mood": "dry"}
    keys |= {"model__lora__rank": 16, "train__steps": 60, "train__lr": 1e-2}
    train(1, chat_model(tmp_path / "base"), rows, tmp_path / "sft", **keys).succeeded()
    said = train(1, tmp_path / "sft/model", rows, tmp_path / "dpo", train__task="dpo", **short).succeeded()
    assert 'data.chat="prompts", data.system="Be brief."' in said.output
    assert PROMPT + "No.</s>" in shown(capsys, tmp_path / "sft/model", rows, "train.task=dpo")

    monkeypatch.setenv("STAGERUN_TEST_CALLS", str(tmp_path / "calls"))
    keys = {"train__task": "grpo", "rl__rewards": named("recording"), "infer__max_new_tokens": 8} | short
    train(
        1, tmp_path / "dpo/checkpoints" / newest(tmp_path / "dpo"), rows, tmp_path / "grpo", **keys
    ).succeeded()
    assert read_lines(tmp_path / "calls")[0]["prompts"][0] == [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
    ]

    main(["export", str(tmp_path / "grpo/model"), str(tmp_path / "merged"), "--merge"])
    infer(1, tmp_path / "merged", rows, tmp_path / "replies", infer__task="generate").succeeded()
    assert read_lines(tmp_path / "replies/results.jsonl")[0]["generated"] == "Yo."
    folders = [
        tmp_path / it for it in ("sft/model", "dpo/model", "grpo/initial-model", "grpo/model", "merged")
    ]
    assert set(map(served, folders)) == {PROMPT}
    assert len({AutoTokenizer.from_pretrained(it).chat_template for it in folders}) == 1
    assert all(PROMPT in shown(capsys, it, rows, *GENERATE).splitlines() for it in folders)


def newest(run):
    return max(it.name for it in (run / "checkpoints").glob("step-*"))


@pytest.mark.slow
def test_chats_in_messages_are_recorded_and_a_resumed_run_keeps_its_own_keys(tuned, tmp_path, out, capsys):
    chats = [{"messages": [*QUESTION, {"role": "assistant", "content": "Yo."}]}]
    chats, prompts = (
        tiny.save_rows(tmp_path / name, it)
        for name, it in (("a.jsonl", chats), ("b.jsonl", [{"prompt": "Hi"}]))
    )
    train(1, tuned, chats, out, train__steps=1, data__system="Other.", data__chat=False).succeeded()
    train(1, tuned, chats, out, train__steps=2).succeeded()
    main(["export", str(out), str(tmp_path / "again")])
    expected = PROMPT.replace("Be brief.", "Other.")
    assert served(out / "model") == served(tmp_path / "again") == expected
    for model in (out / "model", tmp_path / "again", out / "checkpoints" / newest(out)):
        assert expected in shown(capsys, model, prompts, *GENERATE).splitlines()


@pytest.mark.slow
def test_an_adapter_keeps_nf4_and_its_merge_gives_the_same_scores(tmp_path, data, out):
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    keys = {"model__quantize": "nf4", "model__lora__rank": 4, "model__lora__merge": True}
    train(1, base, data, out, train__steps=2, train__lr=1e-2, data__eval_path=data, **keys).succeeded()
    for name in ("model", "merged"):
        infer(1, out / name, data, tmp_path / name).succeeded()
        results = read_lines(tmp_path / name / "results.jsonl")
        assert json.loads((tmp_path / name / "run.json").read_text())["keys"]["model.quantize"] == (
            "nf4" if name == "model" else "none"
        )
        scores = [it["logprob"] for it in results]
        if name == "model":
            of_adapter = scores
    assert scores == pytest.approx(of_adapter, abs=1e-3)


def snippet(page, heading):
    text = (Path(__file__).parents[2] / "docs" / page).read_text().partition(heading)[2]
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("pad", "rank"), [(None, 4), ("</s>", 4), ("<s>", 4), (None, 0)])
def test_a_reward_is_read_at_one_token_everywhere(tmp_path, out, pad, rank):
    base = tiny.save_model(tmp_path / "base", num_hidden_layers=1, pad_token_id=None)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = pad
    tokenizer.save_pretrained(base)
    row = {"prompt": "What is 2 + 2?", "chosen": " It is 4.", "rejected": " No idea!"}
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [row])
    keys = {"train__task": "reward", "train__steps": 3, "train__lr": 1e-2, "model__lora__rank": rank}
    train(1, base, rows, out, data__eval_path=rows, **keys).succeeded()
    keys = {"infer__task": "classify", "data__prompt": "prompt", "data__completion": "chosen"}
    infer(1, out / "model", rows, tmp_path / "scores", **keys).succeeded()
    [result], names = read_lines(tmp_path / "scores/results.jsonl"), {"transformers": transformers}
    code = snippet("classify.md", "## In transformers and peft").replace(
        "runs/reward/model", str(out / "model")
    )
    exec(code if rank else code.replace("= AutoPeftModelFor", "= transformers.AutoModelFor"), names)
    trained = metrics(out)[-1]["eval_reward_chosen"]
    assert [result["predicted"], names["reward"]] == pytest.approx([trained] * 2, abs=1e-4)
