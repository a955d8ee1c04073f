"""Nested columns, tables with no header, and data.limit."""

import csv
import json

import feeding
import pytest
import tiny
from ranks import infer, read_lines

from stagerun.common.errors import JobError

NESTED = {
    "input": {"Question": "why", "a.b": 1.50},
    "instances": [{"output": "so"}, {"output": "no"}],
    "x.y": "dot",
}


def completions(model, file, **keys):
    return [labelled for _, labelled in feeding.texts(model, file, **keys)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("input.question", "why"),
        ("{input.Question} {instances[0].output} {instances[-1].output}", "why so no"),
        ("instances.1.output", "no"),
        ("{input.a.b}", "1.5"),
        ("x.y", "dot"),
    ],
)
def test_a_path_reaches_a_nested_value_and_a_name_with_a_dot_wins(llama, tmp_path, suffix, template, text):
    row, file = NESTED | {"x": {"y": "nested"}}, tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        tiny.save_rows(file, [row])
    else:
        with file.open("w", newline="") as stream:
            csv.writer(stream).writerows(
                [["A title"], row, [it if isinstance(it, str) else json.dumps(it) for it in row.values()]]
            )
    assert completions(llama, file, data__text=template) == [f"{text}</s>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("input.questoin", "'input' has only .* Did you mean 'Question'"),
        ("instances[2].output", "'instances' is a list of 2"),
        ("instances.output", "'instances' is a list"),
        ("input.question.text", "'input.question' is no object or list"),
        ("instances[x]", "is no path"),
        ("inptu.question", "there is no column 'inptu.question'"),
    ],
)
def test_a_path_that_leads_nowhere_says_where_it_ends(llama, tmp_path, template, message):
    with pytest.raises(JobError, match=f"line 1: .*{message}"):
        feeding.feed(llama, tiny.save_rows(tmp_path / "rows.jsonl", [NESTED]), data__text=template)


def test_a_batch_file_needs_no_key_and_its_results_feed_the_next_job(llama, tmp_path, out):
    template = "{{ tools | length }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [{"role": "user", "content": "hi"}], "tools": tools, "max_tokens": 3}
    batch = tiny.save_rows(tmp_path / "batch.jsonl", [{"custom_id": "a", "method": "POST", "body": body}])
    keys = {"infer__task": "generate", "infer__max_new_tokens": 3, "data__chat_template": template}
    infer(1, llama, batch, out, **keys).succeeded()
    [result] = read_lines(out / "results.jsonl")
    assert result["input"]["custom_id"] == "a"
    keys = {
        "data__prompt": "input.body.messages",
        "data__completion": "generated",
        "data__chat_template": template,
    }
    [(whole, _)] = feeding.texts(llama, out / "results.jsonl", **keys)
    assert whole == f"1u:hi</s>a:{result['generated']}</s>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "ham\tSee you, at six\nspam\tYou; won\n"),
        ("a.txt", "\ufeffham\tSee you, at six\r\n\r\nspam\tYou; won\r\n"),
        ("a.csv", 'ham,"See you, at six"\nspam,You; won\n'),
        ("a.csv", 'ham;See you, at six;\nspam;"You; won";\n'),
        ("a.csv", "Label|Text \nham|See you, at six\nspam|You; won"),
    ],
)
def test_a_table_with_no_header_gets_its_names_from_a_key(llama, tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    found = completions(llama, tmp_path / name, data__columns="label,text", data__text="{label}={text}")
    assert found == ["ham=See you, at six</s>", "spam=You; won</s>"]


def test_a_table_with_no_header_and_no_key_names_the_key(llama, tmp_path):
    (tmp_path / "a.tsv").write_text("ham\tSee you\tnow\n")
    with pytest.raises(JobError, match=r"the row has 3 cells, and data.columns 2"):
        feeding.feed(llama, tmp_path / "a.tsv", data__columns="label,text")
    (tmp_path / "a.tsv").write_text("ham\tSee you\nspam\tYou won\n")
    for keys in ({}, {"data__text": "1"}):
        with pytest.raises(JobError, match=r"name its columns in data.columns"):
            feeding.feed(llama, tmp_path / "a.tsv", **keys)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("limit", [1, 3, 4, 99])
def test_a_limit_takes_the_first_rows_of_all_the_files(llama, tmp_path, streaming, limit):
    (tmp_path / "a.json").write_text(json.dumps([{"text": it} for it in "abc"]))
    (tmp_path / "b.csv").write_text("text\nd\ne\n")
    found = completions(llama, tmp_path / "*", data__limit=limit, data__streaming=streaming, train__steps=1)
    assert found == [f"{it}</s>" for it in "abcde"[:limit]]


@pytest.mark.slow
def test_a_trial_reads_nothing_past_its_limit(llama, data, tmp_path, out):
    (tmp_path / "rows.jsonl").write_text(data.read_text() + "not JSON\n")
    infer(1, llama, tmp_path / "rows.jsonl", out, data__limit=13).succeeded()
    assert len(read_lines(out / "results.jsonl")) == 13
