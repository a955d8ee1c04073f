"""infer.rewards, summary.json, and the training rows of infer.keep."""

import itertools
import json
import statistics
from functools import partial

import feeding
import pytest
import rewards
import tiny
import torch
import transformers
from faults import KILL, on_call
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, metrics, read_lines, train

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.data.read.rows import Row
from stagerun.report.page import write_report
from stagerun.report.status import Status
from stagerun.rewards.builtin import BuiltinRewards
from stagerun.spec.load import load_job
from stagerun.store.results.summary import Tally

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
SAMPLED = {
    "infer__task": "generate",
    "infer__samples": 4,
    "infer__temperature": 1,
    "infer__max_new_tokens": 12,
}
NO_LOADING = on_call("stagerun.infer.loop._run", KILL)


def summary(out):
    return json.loads((out / "summary.json").read_text())


def texts(out):
    return [[it["generated"] for it in row["samples"]] for row in read_lines(out / "results.jsonl")]


def test_stored_completions_are_scored_and_scored_again(llama, data, out, tmp_path, capsys):
    run = partial(infer, 2, llama, data, out, infer__parquet=True, **SAMPLED)
    log = run(infer__rewards=rewards.named("vowels", "is_even"), infer__weights="1,0.5").succeeded().output
    generated = texts(out)
    expected = [[rewards.vowels(it, {}) + 0.5 * rewards.is_even(it, {}) for it in row] for row in generated]
    results, found = read_lines(out / "results.jsonl"), summary(out)
    assert [[it["reward"] for it in row["samples"]] for row in results] == expected
    means = list(map(statistics.fmean, expected))
    assert found["reward"] == pytest.approx(statistics.fmean(means))
    assert found["stderr"] == pytest.approx(statistics.stdev(means) / len(means) ** 0.5)
    any_even = statistics.fmean(any(rewards.is_even(it, {}) for it in row) for row in generated)
    assert found["functions"]["is_even"]["pass_at_k"]["4"] == pytest.approx(any_even)
    assert not found["pass_at_k"] and f"Reward: {found['reward']:.4f} ± " in log
    stagerun(["runs", str(out)])
    assert f"reward {found['reward']:.4f}" in capsys.readouterr().out

    assert "already finished" in run(before=NO_LOADING).succeeded().output
    run(before=NO_LOADING, infer__rewards=rewards.named("in_parts")).succeeded()
    assert texts(out) == generated and list(summary(out)["functions"]) == ["in_parts"]
    [first, *_] = read_lines(out / "results.jsonl")
    sample = first["samples"][0]
    assert sample["rewards"] == {"in_parts": len(sample["generated"])}
    assert sample["extra"] == {"first": len(first["input"]["prompt"])}
    assert (out / "results.parquet").exists() and not (out / "scores-so-far.jsonl").exists()


def test_a_function_that_fails_loses_no_completion_and_no_finished_chunk(llama, out, tmp_path, monkeypatch):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": it} for it in [*["a"] * 70, "late", ""]])
    monkeypatch.setenv("STAGERUN_TEST_CALLS", str(calls := tmp_path / "calls"))
    monkeypatch.setenv("STAGERUN_TEST_FAULT", "raises")
    keys = SAMPLED | {"infer__max_new_tokens": 2, "infer__rewards": rewards.named("fails_late")}
    failed = infer(2, llama, data, out, **keys)
    assert set(failed.statuses) == {1} and "line 71" in failed.output and "no such answer" in failed.output
    assert len(read_lines(out / "results.jsonl")) == 72 and not (out / "summary.json").exists()
    monkeypatch.delenv("STAGERUN_TEST_FAULT")
    calls.unlink()
    infer(1, llama, data, out, before=NO_LOADING, **keys).succeeded()
    scored = [it for row in read_lines(out / "results.jsonl") for it in row.get("samples", ())]
    assert all(it["reward"] == len(it["generated"]) for it in scored)
    assert sum(map(int, calls.read_text().split())) == len(scored) - 256


def test_a_wrong_function_is_refused_before_anything_is_generated(llama, data, out):
    outcome = infer(1, llama, data, out, NO_LOADING, infer__rewards=rewards.named("flat_for_some"), **SAMPLED)
    outcome.refused("takes 'kind', and there is no such column")


@pytest.mark.parametrize("is_chat", [False, True])
def test_kept_rows_are_ready_to_train_on(llama, data, out, is_chat):
    template = {"data__chat_template": TEMPLATE} if is_chat else {}
    keys = (
        SAMPLED
        | template
        | {"data__chat": is_chat, "infer__stop": json.dumps(list("abcdefghijklmnopqrstuv"))}
    )
    run = partial(infer, 1, llama, data, out, infer__rewards=rewards.named("in_parts"), **keys)
    run(infer__keep="best", infer__min_reward=3).succeeded()
    run(before=NO_LOADING, infer__keep="pairs").succeeded()
    expected = []
    for row in read_lines(out / "results.jsonl"):
        whole = [
            it["generated"] for it in row["samples"] if it["finish"] != "length" and it["generated"].strip()
        ]
        shortest = min(
            (it["generated"] for it in row["samples"] if it["generated"].strip()), key=len, default=""
        )
        expected += [(row["input"]["prompt"], max(whole, key=len), shortest)] if whole else []
    wrap = (lambda role, text: [{"role": role, "content": text}]) if is_chat else lambda _, text: text
    best, pairs = read_lines(out / "best.jsonl"), read_lines(out / "pairs.jsonl")
    assert [(it["prompt"], it["completion"]) for it in best] == [
        (wrap("user", prompt), wrap("assistant", text)) for prompt, text, _ in expected if len(text) >= 3
    ]
    assert [(it["chosen"], it["rejected"]) for it in pairs] == [
        (wrap("assistant", good), wrap("assistant", bad)) for _, good, bad in expected if len(good) > len(bad)
    ]
    assert feeding.feed(llama, out / "best.jsonl", **template).row_count == len(best) > 2
    assert feeding.feed(llama, out / "pairs.jsonl", train__task="dpo", **template).row_count == len(pairs) > 2


def test_a_reward_model_is_a_reward(llama, data, out, tmp_path):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(
        llama, num_labels=1, pad_token_id=0
    )
    judge.save_pretrained(folder := tmp_path / "judge")
    (tokenizer := tiny.tokenizer()).save_pretrained(folder)
    infer(
        1, llama, data, out, infer__task="generate", infer__max_new_tokens=5, infer__rewards=folder
    ).succeeded()
    for it in read_lines(out / "results.jsonl"):
        ids = tokenizer(it["input"]["prompt"] + it["generated"] + tokenizer.eos_token).input_ids
        assert it["rewards"] == {"judge": pytest.approx(judge(torch.tensor([ids])).logits.item(), abs=1e-4)}


def test_one_function_is_a_metric_and_a_reward_in_training_too(llama, data, out, tmp_path):
    common = {"train__steps": 1, "train__lr": 1e-12, "infer__max_new_tokens": 12, "data__eval_path": data}
    function = rewards.named("low_ids")
    infer(
        1, llama, data, out, infer__task="generate", infer__max_new_tokens=12, infer__rewards=function
    ).succeeded()
    train(1, llama, data, tmp_path / "sft", train__eval_metric=function, **common).succeeded()
    grpo = {"train__task": "grpo", "rl__rewards": function, "rl__eval_temperature": 0, "rl__samples": 2}
    train(1, llama, data, tmp_path / "grpo", **common, **grpo).succeeded()
    found = [metrics(tmp_path / "sft")[-1]["eval_low_ids"], metrics(tmp_path / "grpo")[-1]["eval_reward"]]
    assert found == pytest.approx([summary(out)["reward"]] * 2)


@pytest.mark.slow
def test_the_report_compares_runs_row_by_row(llama, rows, tmp_path):
    rows = [it | {"note": "<script>"} for it in rows]
    for seed, own in enumerate([rows, rows[:0:-1]]):
        data = tiny.save_rows(tmp_path / f"{seed}.jsonl", own)
        keys = SAMPLED | {
            "infer__samples": 1,
            "infer__seed": seed,
            "infer__rewards": rewards.named("in_parts"),
        }
        infer(1, llama, data, tmp_path / f"run{seed}", **keys).succeeded()
    before, after = ([it["reward"] for it in read_lines(tmp_path / f"run{n}/results.jsonl")] for n in (0, 1))
    gains = [new - old for old, new in zip(before[:0:-1], after, strict=True)]
    stagerun(["report", str(tmp_path / "run0"), str(tmp_path / "run1"), "--out", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert f"{sum(it > 0 for it in gains)} better, {sum(it < 0 for it in gains)} worse" in page
    assert f"changed by {statistics.fmean(gains):.4f}" in page and "<script>" not in page


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0.0, 1.0]), min_size=5, max_size=5), min_size=1, max_size=6))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(rows):
    tally = Tally()
    for row in rows:
        tally.add(row)
    expected = {
        str(k): statistics.fmean(any(it) for row in rows for it in itertools.combinations(row, k))
        for k in (1, 2, 4, 5)
    }
    assert tally.score().pass_at_k == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "text", "answer", "expected"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", "<think>Rome?</think>\nParis", ["Lutetia", "Paris"], 1),
        ("exact_match", "7", 7, 1),
        ("exact_match", "7", 7.0, 1),
        ("json_valid", '{"a": [1]}', None, 1),
        ("json_valid", '{"a": NaN}', None, 0),
        ("json_valid", "```json\n{}\n```", None, 0),
        ("json_valid", "[" * 100_000, None, 0),
    ],
    ids=lambda it: str(it)[:20],
)
def test_the_built_in_rewards(name, text, answer, expected):
    job = load_job("infer", ["infer.task=generate", f"infer.rewards={name}"], model="m", data="d")
    score = getattr(BuiltinRewards(job, job.rewards("infer")), name)
    assert score(text, 1, Row({"answer": answer}, "rows.jsonl", 1)) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.eval_metric=a.py:b", "In inference, set infer.rewards"),
        ("infer.keep=best", "Set infer.rewards"),
        ("infer.rewards=json_valid infer.keep=pairs", "Set infer.samples"),
        ("infer.rewards=json_valid infer.weights=1,2", "Give one for each"),
        ("infer.rewards=json_valid infer.min_reward=1", "It needs infer.keep"),
        ("infer.task=score infer.rewards=json_valid", "infer.task=generate"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(words, message):
    with pytest.raises(JobError, match=message):
        load_job("infer", ["infer.task=generate", *words.split()], model="m", data="d")


def test_other_rewards_never_pass_for_the_same(llama, out, tmp_path, monkeypatch):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "late"}])
    run = partial(infer, 1, llama, data, **SAMPLED)
    run(out, infer__rewards="json_valid", infer__keep="best").succeeded()
    run(other := tmp_path / "other", infer__rewards="length_penalty").succeeded()
    write_report([out, other], tmp_path / "both.html")
    assert "is not compared" in (tmp_path / "both.html").read_text()
    monkeypatch.setenv("STAGERUN_TEST_CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("STAGERUN_TEST_FAULT", "raises")
    assert run(out, infer__rewards=rewards.named("fails_late")).statuses == [1]
    assert (Status(out).state, Status(out).reward) == ("failed", None)
    run(out, infer__rewards="length_penalty", infer__keep="pairs").succeeded()
    assert Status(out).state == "finished" and (out / "best.jsonl").exists()
