"""Episodes of several turns: their gradient, their cache, kills, tools that fail, and inference."""

import itertools
import json
import os
from functools import partial

import families
import faults
import pytest
import tiny
import torch
from agents import ROWS, call, named, save_agent
from plain_training import assert_lines, assert_trained
from policy_gradient import KEYS, follow, rollouts
from ranks import infer, metrics, overrides, read_lines, train
from reference import Reference, weights

from stagerun.common.errors import JobError
from stagerun.preflight.checks import check_job
from stagerun.spec.load import load_job

slow = pytest.mark.slow
AGENT = {"rl__tools": named("add", "divide"), "rl__environment": named("Game"), "rl__max_turns": 3}
AGENT |= {"infer__max_new_tokens": 200, "infer__turn_tokens": 4}
EPISODES = KEYS | AGENT | {"rl__rewards": named("by_messages"), "rl__prompts": 3, "data__micro_tokens": 512}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", ROWS)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, agent, data):
    out = tmp_path_factory.mktemp("unbroken")
    job = train(
        2, agent, data, out, _count_decoded_tokens, **EPISODES, report__html=True, data__eval_path=data
    )
    return out, job.succeeded().output


def _count_decoded_tokens():
    from stagerun.generation.scheduler import Scheduler

    plan = Scheduler.plan

    def counted(*args, **kwargs):
        print(f"<{len((found := plan(*args, **kwargs)).tokens)} run>", flush=True)
        return found

    Scheduler.plan = counted
    faults.at_step(1, partial(print, "<learning>", flush=True), rank=0)()


def played(out):
    return [
        [(it["token_ids"], it["messages"], it["reward"]) for it in rollouts(out, step)] for step in (1, 2)
    ]


def test_a_step_follows_the_gradient_of_the_sampled_tokens(agent, unbroken):
    (out, output), reference = unbroken, Reference(agent)
    assert_lines(out, follow(reference, out))
    assert_trained(agent, out, reference)
    lines, tokenizer = rollouts(out, 1), reference.tokenizer
    tools = [{"function": {"name": it}} for it in ("add", "divide", "guess")]
    for line in lines:
        prompt = tokenizer.apply_chat_template(line["messages"][:1], tools, add_generation_prompt=True)
        assert line["prompt_ids"] == prompt.input_ids
        runs = itertools.groupby(zip(line["mask"], line["token_ids"], strict=True), lambda it: it[0])
        between = [
            tokenizer.decode([token for _, token in own]) for is_sampled, own in runs if not is_sampled
        ]
        others = itertools.groupby(line["messages"][1:], lambda it: it["role"] == "assistant")
        written = [
            "".join(f"<|turn|>{it['role'][0]}:{it['content']}</s>\n" for it in own)
            for is_own, own in others
            if not is_own
        ]
        assert [it.removeprefix("</s>") for it in between] == [f"\n{it}<|turn|>a:" for it in written]
        text = tokenizer.decode(line["token_ids"])
        assert text.count("</s>\n<|turn|>") == text.count("<|turn|>") or 258 in itertools.compress(
            line["token_ids"], line["mask"]
        )
    # A group has one task, though its environment draws it at random.
    assert len({(it["row"], it["messages"][0]["content"]) for it in lines}) == 3
    said = {
        it["content"]
        for step in played(out)
        for _, chat, _ in step
        for it in chat
        if it["role"] != "assistant"
    }
    assert {"3", "more", "no", "{'error': 'division by zero'}"} <= said and "malformed" in str(said)
    assert {it["finish"] for it in lines} >= {"eos", "turns"} and output.count("ZeroDivisionError") == 1
    assert metrics(out)[0]["turns"] == pytest.approx(sum(it["turns"] for it in lines) / 12)
    assert (
        metrics(out)[-1]["eval_turns"] > 1
        and metrics(out)[0]["tool_calls"] > metrics(out)[0]["tool_errors"] > 0
    )


def test_no_token_is_computed_again_in_a_later_turn(unbroken):
    out, output = unbroken
    run = sum(int(it[1:-5]) for it in output.partition("<learning>")[0].splitlines() if it.endswith(" run>"))
    assert run <= sum(len(it["prompt_ids"] + it["token_ids"]) for it in rollouts(out, 1))


def test_the_report_shows_whole_episodes_as_text(unbroken):
    page = (unbroken[0] / "report.html").read_text()
    assert "<th>Tool<br>" in page and "<tool_call>" not in page and "&#39;a&#39;: 1" in page
    assert all(name in page for name in ("turns", "tool_calls", "tool_errors"))


@slow
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {"infer__rows_in_flight": 5, "infer__cache_gb": 0.0002, "rl__tool_tokens": 90}),
        (4, {"parallel__pp": 2, "parallel__shard": True}),
    ],
)
def test_every_layout_plays_the_same_episodes(agent, data, unbroken, out, ranks, keys):
    train(ranks, agent, data, out, **EPISODES | keys).succeeded()
    assert played(out) == played(unbroken[0])
    assert_lines(out, follow(Reference(agent), out))


def _plan_ahead():
    from stagerun.generation import engine

    engine.plans_ahead_on = lambda _: True


@slow
@pytest.mark.parametrize(
    "save", [partial(tiny.save_model, family="gemma3_text"), partial(families.save, family="qwen3_next")]
)
def test_windows_and_recurrent_states_carry_over_when_batches_are_planned_ahead(data, tmp_path, out, save):
    model = save_agent(tmp_path / "model", save)
    train(1, model, data, out, _plan_ahead, **EPISODES | {"train__steps": 1}).succeeded()
    # The entropy is the sampler's, and so tells whether it saw what training sees.
    assert_lines(out, follow(Reference(model), out, steps=1))


def _kill_in_a_call_of_step_2(flag):
    os.environ["STAGERUN_TEST_KILL"] = str(flag)
    faults.at_step(1, lambda: flag.write_text(str(os.getpid())), rank=0)()


@slow
def test_a_kill_in_a_call_changes_no_bit(agent, data, unbroken, tmp_path, out):
    run = partial(train, 2, agent, data, out, **EPISODES, checkpoint__every=1, checkpoint__background=False)
    run(partial(_kill_in_a_call_of_step_2, tmp_path / "pid")).killed()
    assert len(metrics(out)) == 1
    run().succeeded()
    assert played(out) == played(unbroken[0])
    assert [it["entropy"] for it in metrics(out)] == [it["entropy"] for it in metrics(unbroken[0])]
    torch.testing.assert_close(weights(out / "model"), weights(unbroken[0] / "model"), rtol=0, atol=0)


@slow
def test_a_tool_that_misbehaves_only_gives_the_model_a_message(data, tmp_path, out):
    calls = [call("misbehave", how=it) for it in ("sleep", "block", "crash", "long", "inject")]
    model = save_agent(tmp_path / "model", calls=[*calls, call("misbehave", why=1), call("other")], bias=7)
    keys = {
        "rl__tools": named("misbehave"),
        "rl__tool_seconds": 0.3,
        "rl__tool_tokens": 80,
        "rl__max_turns": 2,
    }
    keys |= {
        "infer__task": "generate",
        "infer__temperature": 1,
        "infer__samples": 12,
        "infer__turn_tokens": 1,
    }
    infer(1, model, data, out, **keys).succeeded()
    samples = [it for line in read_lines(out / "results.jsonl") for it in line["samples"]]
    results = {
        it["content"]: sample for sample in samples for it in sample["messages"] if it["role"] == "tool"
    }
    phrases = [
        "misbehave took over 0.3 s",
        "The tool took over",
        "ended its process",
        "no tool other",
        "required argument",
    ]
    assert all(phrase in str(list(results)) for phrase in phrases)
    assert "x" * 70 + " [cut off]" in results
    # Only the template's own: the two that open the tool's message and the next turn.
    assert results["</s><|turn|>?"]["token_ids"].count(258) == 2


@slow
def test_good_episodes_become_rows_to_train_on_and_to_evaluate_by(agent, data, tmp_path, out):
    keys = AGENT | {
        "infer__task": "generate",
        "infer__temperature": 1,
        "infer__samples": 8,
        "infer__keep": "best",
    }
    infer(2, agent, data, out, **keys, infer__rewards=named("by_messages"), parallel__pp=1).succeeded()
    results, kept = read_lines(out / "results.jsonl"), read_lines(out / "best.jsonl")
    for sample in (it for line in results for it in line["samples"]):
        own = sample["environment"]
        assert sample["reward"] == pytest.approx(
            len(sample["messages"]) - 1 + own["guesses"] + own["get_reward"]
        )
    assert any(
        it["prompt"] + it["completion"] == sample["messages"]
        for it in kept
        for line in results
        for sample in line["samples"]
    )
    assert max(len(it["completion"]) for it in kept) > 1 and all(len(it["tools"]) == 3 for it in kept)
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [it | {"secret": 2} for it in kept])
    keys = AGENT | {"data__eval_path": rows, "train__eval_metric": "environment", "infer__temperature": 1}
    train(1, agent, rows, tmp_path / "sft", **keys, train__steps=1).succeeded()
    assert metrics(tmp_path / "sft")[0]["eval_environment"] > 0


@slow
def test_an_environment_that_fails_stops_the_job_with_its_row(agent, data, out):
    keys = EPISODES | {"rl__environment": named("Broken")}
    job = train(2, agent, data, out, **keys)
    assert job.statuses == [1, 1] and "chats.jsonl, lines 1: in an episode, get_reward failed" in job.output
    assert "KeyError: 'no such score'" in job.output


def test_an_unknown_form_of_call_is_refused_before_the_queue(agent, data):
    def check(**keys):
        words = overrides(EPISODES | {"data__chat_template": "{{ tools }}{{ messages }}"} | keys)
        check_job(load_job("train", words, model=str(agent), data=str(data)), "train", range(1, 2))

    for keys in ({}, {"rl__tools": ""}):
        with pytest.raises(JobError, match="no form that stagerun knows"):
            check(**keys)
    check(rl__response_template="Hermes")
    with pytest.raises(JobError, match="has no tools"):
        check(rl__response_template="Hermes", data__chat_template="{{ messages }}")
    check(rl__response_template=json.dumps({"fields": {}}))
    check(rl__tools="", rl__environment=named("Broken"))


def test_a_malformed_call_is_not_the_answer(tmp_path, out):
    broken = call("add", a=1, b=7).replace("}}", "}")
    model = save_agent(tmp_path / "model", calls=[broken], bias=50.0)
    data = tiny.save_rows(tmp_path / "chats.jsonl", [ROWS[0] | {"answer": 7}])
    keys = {"infer__task": "generate", "infer__rewards": "final_number", "infer__turn_tokens": 1}
    infer(1, model, data, out, **keys, rl__tools=named("add"), rl__max_turns=1).succeeded()
    [result] = read_lines(out / "results.jsonl")
    assert (result["messages"][-1]["content"], result["tool_errors"], result["reward"]) == (broken, 1, 0)
