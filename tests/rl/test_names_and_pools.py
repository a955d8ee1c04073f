"""Metrics that would share a name, extreme values, misnamed columns, and process pools in the user's code."""

import hashlib
import re
import time

import faults
import psutil
import pytest
import tiny
from policy_gradient import KEYS, ROWS, rollouts
from ranks import metrics, train
from runs import checkpoints
from steps import ONE_BATCH

from stagerun.common.errors import AgreedError
from stagerun.runtime.metric_names import Metric, MetricNames
from stagerun.user_code.lookup import source_digest

slow = pytest.mark.slow
CODE = """
import multiprocessing, os, signal, time

def maths(completions): return [1.0] * len(completions)

def logging(completions, log_metric):
    for name, value in (("both", 1e999), ("both", -1e999), ("huge", 1.7e308), ("huge", 1.7e308), ("fine", 2)):
        log_metric(name, value)
    return [float(len(it)) for it in completions]

def also_logging(completions, log_metric):
    log_metric("fine", 3)
    return maths(completions)

def huge(completions, trainer_state): return [1.7e308 * trainer_state.global_step] * len(completions)

def misnamed(completions, kinds=None): return maths(completions)

def twice(number): return 2 * number

def in_pools(numbers):
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            numbers = pool.map(twice, numbers)
            # Leaving the pool must end a worker that is busy.
            pool.apply_async(time.sleep, [1000])
            time.sleep(0.1)
    return numbers

def pooled(completion_ids): return in_pools([ids[0] for ids in completion_ids])

def pooled_metric(reply, row): return in_pools([1])[0]

def killing(completions):
    pool = multiprocessing.Process(target=time.sleep, args=[100])
    pool.start()
    print(f"<child {pool.pid}>")
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(100)

def shadowing(reply, row): return {"loss_maths": 1}
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    """The standard library has a module of this name."""
    (file := tmp_path_factory.mktemp("own") / "code.py").write_text(CODE)
    return file


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", ROWS)


def mix_of(data, *names):
    return {f"data__mix__{name}__{key}": data for name in names for key in ("path", "eval_path")}


def test_a_name_belongs_to_the_first_metric_that_has_it():
    names, accuracy = MetricNames("eval_"), Metric("accuracy", "the accuracy", 1)
    assert names.values([accuracy, accuracy.of_set("easy")]) == {"eval_accuracy": 1, "eval_accuracy_easy": 1}
    with pytest.raises(AgreedError, match="eval_accuracy_easy: the accuracy on the set 'easy', and another"):
        names.values([accuracy, Metric("accuracy_easy", "another")])


def test_the_digest_of_a_keys_code_runs_none_of_it(tmp_path, monkeypatch):
    (package := tmp_path / "never_run").mkdir()
    for name in ("__init__", "inner"):
        (package / f"{name}.py").write_text(f"raise SystemExit('{name}')")
    monkeypatch.syspath_prepend(tmp_path)
    wanted = hashlib.sha256(b"raise SystemExit('inner')").hexdigest()
    assert source_digest(f"{package}/inner.py:f") == source_digest("never_run.inner:f") == wanted
    assert [source_digest(it) for it in ("regex", "no_such_module:f", "no_such_file.py:f")] == [None] * 3


def test_extreme_logged_values_become_null_and_an_extreme_reward_saves_the_run(llama, data, code, out):
    keys = KEYS | {"rl__rewards": f"{code}:logging,{code}:huge"}
    train(2, llama, data, out, **keys).refused("rl.rewards: huge, on ", "gave 1.7e+308")
    [line] = metrics(out)
    assert [line[f"logged_{name}"] for name in ("both", "huge", "fine")] == [None, None, 2]
    assert checkpoints(out) == ["step-1"]


@slow
@pytest.mark.parametrize(
    ("functions", "phrase", "is_early"),
    [
        ("{0}:maths", "eval_reward_maths: the reward function maths, and the mean reward on the set", True),
        ("{0}:logging,{0}:also_logging", "named logged_fine: what the reward function logging logs", False),
        ("{0}:misnamed", "no such column. Did you mean 'kind'?", True),
        ("final_number", "No set has the column 'answer'", True),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(llama, data, code, out, functions, phrase, is_early):
    keys = KEYS | mix_of(data, "maths", "chat") | {"rl__rewards": functions.format(code)}
    assert ("Trainable" not in train(1, llama, "", out, **keys).refused(phrase).output) == is_early


@slow
def test_an_eval_metric_cannot_hide_the_loss_of_a_set(llama, code, tmp_path, out):
    keys = ONE_BATCH | mix_of(tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(2)), "maths", "chat")
    keys |= {"train__steps": 1, "train__eval_metric": f"{code}:shadowing", "infer__max_new_tokens": 1}
    train(2, llama, "", out, **keys).refused("Two metrics would be named eval_loss_maths")
    assert checkpoints(out) == ["step-1"]


@slow
def test_a_reward_file_can_use_any_pool_and_none_outlives_a_kill(llama, data, code, out):
    train(1, llama, data, out, **KEYS | {"rl__rewards": f"{code}:pooled", "train__steps": 1}).succeeded()
    assert all(it["reward"] == 8 * it["token_ids"][0] for it in rollouts(out, 1))
    output = train(1, llama, data, out, **KEYS | {"rl__rewards": f"{code}:killing"}).killed().output
    child, deadline = int(re.findall(r"<child (\d+)>", output)[0]), time.monotonic() + 60
    while any(it.pid == child and it.info["status"] != "zombie" for it in psutil.process_iter(["status"])):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@slow
def test_code_in_a_rank_can_use_any_pool_and_a_signal_still_stops_it(llama, code, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(1))
    keys = ONE_BATCH | {"train__eval_metric": f"{code}:pooled_metric", "infer__max_new_tokens": 1}
    keys |= {"train__steps": 50, "train__eval_first": True, "data__eval_path": data}
    train(1, llama, data, out, faults.at_step(1, faults.send()), **keys).stopped()
    assert metrics(out)[0]["eval_pooled_metric"] == 8
