"""Several updates against TRL's own loss, dynamic sampling, and rewards in the forms of other tools."""

import asyncio
import statistics
from functools import partial

import faults
import pytest
import tiny
import torch
from agents import ROWS, named, save_agent
from plain_training import assert_lines, assert_trained
from policy_gradient import KEYS, follow, rollouts
from ranks import metrics, train
from reference import Reference, weights

from stagerun.data.chat.messages import Chat
from stagerun.data.read.rows import Row
from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, Request
from stagerun.rewards.functions import open_function
from stagerun.rewards.protocol import Answer, answer_of
from stagerun.rewards.questions import Question
from stagerun.rewards.worker import _scored
from stagerun.spec.job import unflatten

slow = pytest.mark.slow


def trls_inputs(lines):
    def padded(name, side, value=None):
        rows = [torch.tensor(it[name] if value is None else [value] * len(it[name])) for it in lines]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    return {
        "prompt_ids": padded("prompt_ids", "left"),
        "prompt_mask": padded("prompt_ids", "left", 1),
        "completion_ids": padded("token_ids", "right"),
        "completion_mask": padded("token_ids", "right", 1),
        "tool_mask": padded("mask", "right"),
        "advantages": torch.tensor([it["advantage"] for it in lines]),
        "num_items_in_batch": torch.tensor(sum(sum(it["mask"]) for it in lines)),
    }


@slow
@pytest.mark.parametrize(("ratio", "ranks"), [("token", 2), ("sequence", 4)])
def test_clipped_losses_are_trls(tmp_path, out, ratio, ranks):
    import datasets
    import trl

    model, data = save_agent(tmp_path / "model"), tiny.save_rows(tmp_path / "chats.jsonl", ROWS)
    keys = KEYS | {"rl__environment": named("Game"), "rl__rewards": "", "rl__max_turns": 3, "train__steps": 1}
    keys |= {
        "infer__max_new_tokens": 200,
        "infer__turn_tokens": 4,
        "data__micro_tokens": 512,
        "parallel__pp": 2,
    }
    train(
        ranks, model, data, out, **keys, rl__updates=3, rl__clip_low=0.05, rl__clip_high=0.1, rl__ratio=ratio
    ).succeeded()
    reference, inputs = Reference(model), trls_inputs(rollouts(out, 1))
    settings = {
        "epsilon": 0.05,
        "epsilon_high": 0.1,
        "importance_sampling_level": ratio,
        "use_cpu": True,
        "bf16": False,
    }
    config = trl.GRPOConfig(str(tmp_path / "trl"), **settings, gradient_checkpointing=False, report_to="none")
    peer = trl.GRPOTrainer(reference.model, lambda **_: [], config, datasets.Dataset.from_list(ROWS))
    peer.current_gradient_accumulation_steps, losses = 1, []
    ids, mask = (torch.cat([inputs[f"prompt_{it}"], inputs[f"completion_{it}"]], 1) for it in ("ids", "mask"))
    with torch.no_grad():
        inputs["old_per_token_logps"] = peer._get_per_token_logps_and_entropies(
            reference.model, ids, mask, inputs["completion_ids"].shape[1]
        )[0]
    optimizer = torch.optim.SGD(reference.model.train().parameters(), lr=KEYS["train__lr"])
    for _ in range(3):
        optimizer.zero_grad()
        (loss := peer._compute_loss(reference.model, inputs)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert metrics(out)[0]["loss"] == pytest.approx(statistics.fmean(losses), rel=1e-4)
    assert metrics(out)[0]["clipped_share"] > 0.05
    assert_trained(model, out, reference)


@slow
def test_refills_fill_a_step_with_signal_and_a_resume_takes_the_same_rows(llama, tmp_path, out):
    rows = [{"prompt": f"row {it}", "kind": "flat" if it % 2 else "plain"} for it in range(40)]
    keys = KEYS | {"rl__refills": 9, "train__steps": 3, "data__shuffle": False}
    run = partial(train, 2, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), **keys)
    run(unbroken := tmp_path / "unbroken").succeeded()
    assert [[it["row"] for it in rollouts(unbroken, step)[::4]] for step in (1, 2, 3)] == [
        [0, 2, 4, 6],
        [8, 10, 12, 14],
        [16, 18, 20, 22],
    ]
    assert [it["replaced_groups"] for it in metrics(unbroken)] == [3, 4, 4]
    expected = follow(reference := Reference(llama), unbroken, steps=3)
    assert_lines(unbroken, [{name: it[name] for name in ("loss", "grad_norm")} for it in expected])
    assert_trained(llama, unbroken, reference)
    run(out, faults.at_step(2, faults.KILL), checkpoint__every=1, checkpoint__background=False).killed()
    run(out).succeeded()
    torch.testing.assert_close(weights(out / "model"), weights(unbroken / "model"), rtol=0, atol=0)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "acc": data_source == "sums", "pred": solution_str}


def scores_of(path, texts, **cells):
    job = unflatten({"train.task": "grpo", "rl.rewards": path})
    question = Question("Q", Row(cells, "rows.jsonl", 1))
    with asyncio.Runner() as loop:
        function = open_function(path, job.rewards("train"), job, {"": list(cells)}, loop)[1]
        return _scored(function, [Answer(question, it, [], 1) for it in texts], {}, 1e30, False)


@pytest.mark.parametrize("cells", [{"reward_model": {"ground_truth": "7"}}, {"answer": "7"}])
def test_verls_functions_work_unchanged(cells):
    scores = scores_of(f"{__file__}:compute_score", ["7", "8"], data_source="sums", **cells)
    assert (scores.values, scores.parts, scores.extras) == ([1, 0], {"acc": [1, 1]}, {"pred": ["7", "8"]})


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{2}", r"So it is \boxed{0.5}.", r"<think>\boxed{0.5}</think> \boxed{2}"),
        ("It costs $3 and $4.\n#### 1,200", "The answer is 1200", "The answer is 200"),
        (r"Then $x = \boxed{2\sqrt{2}}$.", r"$\sqrt{8}$", r"$\sqrt{2}$"),
        (12, "12", "21"),
        (2, "2", r"2\sqrt{3}"),
        (4, "<think>hm</think>4", "<think>maybe 4"),
        (r"\[x+1\]", r"\boxed{x+1}", "1"),
        ("18 dollars", r"\boxed{18}", "8"),
        ("10 000", r"\boxed{10000}", "0"),
        (1e-05, r"\boxed{0.00001}", "1"),
    ],
)
def test_math_verify_compares_values(answer, right, wrong):
    assert scores_of("math_verify", [right, wrong], answer=answer).values == [1, 0]


def test_math_verify_passes_over_an_answer_that_it_cannot_read():
    assert scores_of("math_verify", ["1"], answer=r"\frac{1}{").values == [None]


def with_any_arguments(solution_str, **kwargs):
    return {"score": float(solution_str == kwargs["ground_truth"]), "cases": [True]}


def test_a_verl_function_may_take_any_arguments_and_give_lists():
    scores = scores_of(f"{__file__}:with_any_arguments", ["7"], answer="7")
    assert (scores.values, scores.extras) == ([1], {"cases": [[True]]})


TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {}}}]


@pytest.mark.parametrize(
    ("template", "tools", "is_apart"),
    [("<think><tool_call>", TOOLS, True), ("<think><tool_call>", None, False), ("<tool_call>", TOOLS, False)],
)
def test_as_in_trl_reasoning_is_apart_only_with_tools(template, tools, is_apart):
    tokenizer, text = tiny.tokenizer(), "<think>a</think>b"
    tokenizer.chat_template = template
    completion = Completion(tokenizer.encode(text, add_special_tokens=False), [], text, "length")
    question = Question([], Row({}, "rows.jsonl", 1), Chat([], [], tools))
    answer = answer_of(question, Request([5]), completion, MessageParser(tokenizer, None, False))
    [message] = answer.messages or answer.completion
    parts = {"reasoning_content": "a", "content": "b"} if is_apart else {"content": text}
    assert message == {"role": "assistant"} | parts


def fewest_mistakes(completions, **kwargs):
    return [-it.mistakes for it in kwargs["environments"]]


def flat(completions, **kwargs):
    return [1] * len(completions)


@pytest.mark.parametrize(("name", "expected"), [("fewest_mistakes", [-2, None]), ("flat", [1, 1])])
def test_a_crash_does_not_win_a_reward_that_reads_its_environment(name, expected):
    path = f"{__file__}:{name}"
    job = unflatten({"train.task": "grpo", "rl.rewards": path})
    answer = Answer(Question("Q", Row({}, "rows.jsonl", 1)), "", [], 1)
    answers = [answer._replace(environment={"mistakes": 2}), answer._replace(has_crashed=True)]
    with asyncio.Runner() as loop:
        function = open_function(path, job.rewards("train"), job, {"": []}, loop)[1]
        assert _scored(function, answers, {}, 1e30, False).values == expected
