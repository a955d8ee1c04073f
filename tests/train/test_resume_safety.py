"""A resume never mixes two jobs, and never loses work."""

import json
import shutil
from functools import partial

import pytest
import tiny
import torch
from faults import KILL, at_step, on_call, send
from ranks import infer, metrics, read_lines, train
from runs import checkpoints
from safetensors.torch import load_file, save_file

from stagerun.spec.job import flatten
from stagerun.spec.load import load_command
from stagerun.spec.resuming import with_kept_keys


def stop_at(step):
    return at_step(step, send(), rank=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _fail():
    raise RuntimeError("planted")


def _with_bf16(has_it):
    from stagerun.runtime import hardware

    hardware.has_bf16 = lambda _: has_it


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rows = [{"prompt": it["prompt"], "chosen": it["completion"], "rejected": "zz"} for it in tiny.rows(40)]
    return tiny.save_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        ("train.lr=1 checkpoint.keep=9", "", {"train.lr": 1, "checkpoint.keep": 9}),
        ("train.lr=1", "train.lr=", {"train.lr": None}),
        ("parallel.pp=2 time.budget_minutes=1", "", {"parallel.pp": None, "time.budget_minutes": None}),
        ("train.steps=4", "train.epochs=2", {"train.steps": None, "train.epochs": 2}),
        ("data.eval_path=e train.eval_every=2", "data.eval_split=test", {"train.eval_every": 2}),
        ("model.revision=v1", "model.name=other", {"model.revision": None}),
        ("model.revision=v1 data.chat_template_kwargs.a=1", "", {"model.revision": "v1"}),
        (
            "data.chat_template_kwargs.a=1",
            "data.chat_template_kwargs.b=2",
            {"data.chat_template_kwargs": {"b": 2}},
        ),
    ],
)
def test_which_keys_a_run_keeps(first, second, wanted):
    earlier, command = (load_command("train", it.split(), model="m", data="d") for it in (first, second))
    assert wanted.items() <= flatten(with_kept_keys(*command, flatten(earlier.job))).items()


def test_a_resume_that_fails_before_a_step_changes_nothing(job, out):
    job.run(out, at_step(6, KILL), checkpoint__background=False).killed()
    (out / ".lock").unlink()
    before = contents(out)
    failed = job.run(out, at_step(4, _fail), train__lr=0.5)
    assert set(failed.statuses) == {1} and "planted" in failed.output
    assert {path: it for path, it in contents(out).items() if path.name != ".lock"} == before


def test_a_command_is_checked_with_the_keys_that_its_run_keeps(job, out):
    job.run(out, stop_at(1), count=1).stopped()
    train(1, job.model, job.data, out, train__steps=2, train__best="eval_loss").succeeded()
    assert "eval_loss" in metrics(out)[-1]


@pytest.mark.parametrize("kind", ["train", "infer"])
def test_a_former_default_that_a_run_keeps_is_not_taken_for_an_unused_key(kind, capsys):
    former = {
        "data.control_tokens": "parse",
        "model.lora.dropout": 0.0,
        "infer.generation_config_ignore": "*",
    }
    words = ["code.model=a:b", "code.task=a:c"]
    load_command(kind, words, data="d", as_resumed=lambda command: with_kept_keys(*command, former))
    assert not capsys.readouterr().err


def test_a_trials_limit_is_not_kept_for_the_real_job(llama, data, out):
    infer(1, llama, data, out, data__limit=3).succeeded()
    infer(1, llama, data, out).refused("data.limit was 3")


def test_failed_inference_changes_nothing(llama, data, out):
    keys = {"infer__task": "generate", "infer__max_new_tokens": 2, "infer__rows_in_flight": 1}
    infer(1, llama, data, out, time__budget_minutes=1e-5, **keys).stopped()
    before = contents(out)
    fault = on_call("stagerun.infer.loop.generation", _fail)
    assert infer(1, llama, data, out, before=fault, model__precision="bf16").statuses == [1]
    assert {path: it for path, it in contents(out).items() if path.name != ".lock"} == before


def test_with_every_checkpoint_damaged_the_run_is_left_alone(job, out):
    job.run(out, stop_at(5), count=1).stopped()
    for step in checkpoints(out):
        (out / "checkpoints" / step / "state.json").write_text("{}")
    before = contents(out)
    job.run(out, count=1).refused("no whole checkpoint", "step-5 is damaged", "step-3 is damaged")
    assert contents(out) == before


@pytest.mark.parametrize("change", ["typo", "unset", "rows"])
def test_the_best_checkpoint_outlives_a_change_of_measure(job, tmp_path, out, change):
    (tmp_path / "metric.py").write_text("def own(reply, row): return 0\n")
    keys = {"train__best": "max:eval_loss", "checkpoint__keep": 1, "count": 1, "infer__max_new_tokens": 1}
    keys["train__eval_metric"] = f"{tmp_path}/metric.py:own"
    job.run(out, stop_at(5), **keys).stopped()
    assert checkpoints(out) == ["step-2", "step-5"]
    if change == "typo":
        job.run(out, **keys | {"train__best": "max:eval_los"}).refused("no metric 'eval_los'")
        job.run(out, **keys).succeeded()
        assert json.loads((out / "run.json").read_text())["exported_step"] == 2
    elif change == "unset":
        job.run(out, **keys | {"train__best": ""}).succeeded()
    else:
        other = tiny.save_rows(tmp_path / "other.jsonl", tiny.rows(4, 7))
        assert "held-out rows differ" in job.run(out, data__eval_path=other, **keys).succeeded().output
        assert json.loads((out / "run.json").read_text())["exported_step"] > 5
        job.run(out, train__steps=13, **keys).succeeded()
        assert json.loads((out / "run.json").read_text())["exported_step"] == 2
    assert "step-2" in checkpoints(out)


def test_a_run_that_is_ended_where_it_stands_evaluates_that_step(job, out):
    job.run(out, stop_at(3), count=1, train__eval_first=True).stopped()
    job.run(out, count=1, train__steps=3).succeeded()
    assert [(it["step"], "eval_loss" in it) for it in metrics(out)] == [(0, 1), (1, 0), (2, 1), (3, 1)]


def test_replies_are_never_sampled_in_two_ways(llama, data, tmp_path, out):
    model = shutil.copytree(llama, tmp_path / "model")

    def publish(**fields):
        (model / "generation_config.json").write_text(
            json.dumps({"eos_token_id": 1, "do_sample": True} | fields)
        )

    keys = {"infer__task": "generate", "infer__max_new_tokens": 2, "infer__generation_config": True}
    run = partial(infer, 1, model, data, out, infer__rows_in_flight=1, **keys)
    publish()
    run(time__budget_minutes=1e-5).stopped()
    run(train__seed=5).refused("seed was 0 and is now 5")
    publish(top_p=0.5)
    run().refused("top_p was off and is now 0.5")
    publish(eos_token_id=[1, 7])
    run().refused("end_tokens was [1] and is now [1, 7]")
    publish(transformers_version="9")
    run().succeeded()
    assert len(read_lines(out / "results.jsonl")) == 13


def test_another_precision_and_changed_reward_code_get_a_notice(llama, data, tmp_path, out):
    file = tmp_path / "rewards.py"
    file.write_text("def size(completions): return [len(it) for it in completions]\n")
    keys = {"train__task": "grpo", "rl__rewards": f"{file}:size", "rl__prompts": 1, "rl__samples": 2}
    run = partial(train, 1, llama, data, out, infer__max_new_tokens=2, model__precision="auto", **keys)
    run(before=partial(_with_bf16, False), train__steps=1).succeeded()
    file.write_text("def size(completions): return [-len(it) for it in completions]\n")
    output = run(before=partial(_with_bf16, True), train__steps=2).succeeded().output
    assert "Notice: model.precision was 'fp32' and is now 'bf16'" in output
    assert "Notice: the file of size, in rl.rewards, has changed" in output


def test_a_reference_in_another_precision_is_not_reused(llama, pairs, out):
    run = partial(train, 1, llama, pairs, out, train__task="dpo", train__steps=1, data__micro_tokens=128)
    run(model__precision="bf16", time__budget_minutes=1e-5).stopped()
    run().succeeded()
    assert metrics(out)[0]["reward_margin"] == 0


def test_the_reference_of_a_resumed_run_is_quantized_as_its_model_was(llama, pairs, tmp_path, out):
    keys = {"train__task": "dpo", "model__lora__rank": 2, "model__quantize": "nf4", "train__microbatches": 1}
    keys |= {"model__unfreeze": "layers.3.mlp", "train__lr_schedule": "constant", "data__micro_tokens": 128}
    for folder, steps in ((tmp_path / "whole", 4), (out, 1), (out, 4)):
        train(1, llama, pairs, folder, train__steps=steps, **keys).succeeded()
    ours, theirs = ([it["reward_margin"] for it in metrics(run)] for run in (out, tmp_path / "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model__name", "train__reference"])
def test_a_reference_is_known_by_every_byte(pairs, tmp_path, out, key):
    """Its file is too large for the samples of it to see one changed number."""
    model = tiny.save_model(tmp_path / "model", vocab_size=40_000)
    other = shutil.copytree(model, tmp_path / "other")
    run = partial(train, 1, model, pairs, out, train__task="dpo", data__micro_tokens=128, **{key: other})
    run(train__steps=1).succeeded()
    tensors = load_file(other / "model.safetensors")
    tensors["lm_head.weight"][200, 0] += 1
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    run(train__steps=2).refused("differs")
