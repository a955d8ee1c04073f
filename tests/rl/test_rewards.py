"""What reward functions are given, and what becomes of their results and their failures."""

import re
import statistics
from pathlib import Path

import pytest
import tiny
from policy_gradient import KEYS, ROWS, rollouts
from ranks import metrics, read_lines, train
from rewards import low_ids, named

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", ROWS)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGERUN_TEST_CALLS", str(tmp_path / "calls.jsonl"))
    return tmp_path / "calls.jsonl"


def test_each_reply_is_scored_once_and_the_rewards_are_weighted(llama, data, out, calls):
    keys = {"rl__rewards": f"{named('recording', 'length_or_none')},length_penalty,regex"}
    keys |= {"rl__weights": "1,0.5,2,3", "rl__regex": "[a-z]{1,2}", "parallel__pp": 1, "report__html": True}
    train(2, llama, data, out, **KEYS | keys, data__eval_path=data).succeeded()
    first, _, held_out = read_lines(calls)
    lines, figures = rollouts(out, 1), metrics(out)
    assert first["step"] == 0 and first["columns"]["kind"] == [ROWS[it["row"]]["kind"] for it in lines]
    assert first["prompts"] == [ROWS[it["row"]]["prompt"] for it in lines]
    assert first["completions"] == [it["generated"] for it in lines]
    assert first["completion_ids"] == [it["token_ids"] for it in lines]
    for line in lines:
        ids = line["token_ids"]
        matches = bool(re.search("[a-z]", line["generated"]))
        expected = low_ids([ids])[0] + 0.5 * len(ids) * (ids[0] % 3 > 0) - 2 * len(ids) / 6 + 3 * matches
        assert line["reward"] == pytest.approx(expected) and line["extra"] == {"first": ids[0]}
    groups = [[it["reward"] for it in lines if it["row"] == row] for row in range(4)]
    expected = {
        "reward": statistics.fmean(it["reward"] for it in lines),
        "reward_recording": statistics.fmean(low_ids(first["completion_ids"])),
        "reward_std": statistics.fmean(map(statistics.stdev, groups)),
        "reply_tokens": statistics.fmean(map(len, first["completion_ids"])),
        "cut_off_share": statistics.fmean(ids[-1] != 1 for ids in first["completion_ids"]),
        "logged_replies": 16,
    }
    assert {name: figures[0][name] for name in expected} == pytest.approx(expected)
    assert all(figures[0][f"{it}_seconds"] > 0 for it in ("generating", "scoring", "learning"))
    assert held_out["prompts"] == [row["prompt"] for row in ROWS]
    assert figures[1]["eval_reward_recording"] == pytest.approx(
        statistics.fmean(low_ids(held_out["completion_ids"]))
    )
    page = (out / "report.html").read_text()
    assert "The best and worst completions of step 2" in page and "Training and evaluation reward" in page


@slow
def test_chats_come_as_messages_and_a_mix_has_every_sets_columns(small_chat_model, tmp_path, out, calls):
    question = {"role": "user", "content": "Two and two?"}
    chats = [{"prompt": [question], "topic": "sums"}]
    keys = {"data__mix__chats__path": tiny.save_rows(tmp_path / "chats.jsonl", chats)}
    (table := tmp_path / "sums.csv").write_text("Question;Answer\nThree and one?;It is 4\n")
    keys |= {"data__mix__sums__path": table, "data__mix__sums__prompt": "question"}
    keys |= {"data__mix__sums__chat": True, "data__mix__sums__system": "Be brief."}
    keys |= {"rl__rewards": f"{named('recording')},final_number", "rl__prompts": 2, "train__steps": 1}
    assert "Plain prompts" not in train(1, small_chat_model, "", out, **KEYS | keys).succeeded().output
    (call,), lines = read_lines(calls), rollouts(out, 1)
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Three and one?"}]
    for index, line in enumerate(lines):
        is_chat = line["file"].endswith("chats.jsonl")
        assert call["prompts"][index] == ([question] if is_chat else asked)
        assert call["completions"][index] == [{"role": "assistant", "content": line["generated"]}]
        assert call["columns"]["topic"][index] == ("sums" if is_chat else None)
        assert (line["rewards"]["final_number"] is None) == is_chat
        assert line["prompt"].endswith("?<|im_end|>\n<|im_start|>assistant\n")
    assert len({line["file"] for line in lines}) == 2


@slow
@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("raises", "KeyError: 'no such answer'"),
        ("hangs", "took over 2 s"),
        ("crashes", "ended its process"),
        ("short", "gave 3 rewards for 4 replies"),
        ("nan", "gave nan"),
    ],
)
def test_a_function_that_fails_saves_the_run_and_is_named(llama, data, out, monkeypatch, fault, phrase):
    keys = KEYS | {"rl__rewards": named("faulty"), "rl__reward_seconds": 2 if fault == "hangs" else 60}
    monkeypatch.setenv("STAGERUN_TEST_FAULT", fault)
    outcome = train(2, llama, data, out, **keys)
    assert set(outcome.statuses) == {1} and phrase in outcome.output
    assert f"rl.rewards: faulty, on {data}, line 3" in outcome.output
    for child in re.findall(r"<child (\d+)>", outcome.output):
        state = Path(f"/proc/{child}/stat")
        assert not state.exists() or ") Z" in state.read_text()
    monkeypatch.setenv("STAGERUN_TEST_FAULT", "")
    assert not re.search(r"step +1/2", train(2, llama, data, out, **keys).succeeded().output)
    assert [line["step"] for line in metrics(out)] == [1, 2]


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"infer__temperature": 0}, "at a temperature of 0"),
        ({"rl__beta": 0.1}, "Did you mean 'rl.kl'"),
        ({"rl__epsilon": 0.2}, "Did you mean 'rl.clip_low'"),
        ({"rl__weights": "1,2"}, "Give one for each"),
        ({"rl__rewards": "regex"}, "Set both"),
        ({"rl__rewards": "regex", "rl__regex": "(a"}, "no regular expression"),
        ({"infer__max_new_tokens": 64}, "must hold a prompt and a reply"),
        ({"data__streaming": True}, "does not go with train.task=grpo"),
        ({"rl__rewards": named("flat_for_some")}, "takes 'kind', and there is no such column"),
    ],
)
def test_mistakes_are_refused_before_any_weight_loads(llama, tmp_path, out, keys, phrase):
    data = tiny.save_rows(tmp_path / "bare.jsonl", [{"prompt": "a"}])
    outcome = train(1, llama, data, out, **KEYS | {"rl__rewards": named("low_ids")} | keys).refused(phrase)
    assert "Trainable" not in outcome.output


@slow
def test_after_the_rewards_change_the_best_is_among_the_later_steps(llama, data, tmp_path, out):
    (tmp_path / "scale.py").write_text("SCALE = 100")
    (file := tmp_path / "large.py").write_text(
        "from scale import SCALE\ndef large(completion_ids): return [SCALE + it[0] for it in completion_ids]"
    )
    keys = KEYS | {"data__eval_path": data, "train__eval_every": 1, "train__best": "eval_reward"}
    train(1, llama, data, out, **keys | {"rl__rewards": f"{file}:large"}).succeeded()
    keys |= {"infer__temperature": 0.5, "rl__rewards": named("constant")}
    output = train(1, llama, data, out, **keys | {"train__steps": 3}).succeeded().output
    assert "Notice: infer.temperature" in output and "counts only the steps from here on" in output
    assert "Exporting step 3" in train(1, llama, data, out, **keys | {"train__steps": 4}).succeeded().output


@pytest.mark.slow
def test_a_row_that_a_mix_repeats_in_a_step_gets_other_replies(llama, tmp_path, out):
    keys = KEYS | {"train__steps": 1, "rl__prompts": 6}
    for name, rows, weight in (("few", ROWS[:1], 3), ("many", ROWS * 3, 1)):
        keys |= {f"data__mix__{name}__path": tiny.save_rows(tmp_path / f"{name}.jsonl", rows)}
        keys |= {f"data__mix__{name}__weight": weight}
    train(1, llama, "", out, **keys).succeeded()
    repeated = [tuple(it["token_ids"]) for it in rollouts(out, 1) if it["file"].endswith("few.jsonl")]
    assert len(set(repeated)) == len(repeated) > 4
