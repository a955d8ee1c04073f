"""Keeping the best, stopping early, and replies at each evaluation."""

import json
import signal

import families
import faults
import pytest
import tiny
import torch
from faults import at_step, on_call, send
from plain_training import ONE_RANK, REPLICAS, SHARDED, with_peft
from ranks import metrics, train
from reference import Reference, weights
from runs import checkpoints, figures
from steps import ONE_BATCH

from stagerun.cli.main import main as stagerun

slow = pytest.mark.slow
METRIC = """
def length(reply, row):
    return {"letters": len(reply), "known": None if row["completion"] < "d" else True}

def broken(reply, row):
    return row["answer"]

def wordy(reply, row):
    return "yes"
"""


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    (folder / "metric.py").write_text(METRIC)
    return tiny.save_rows(folder / "held.jsonl", tiny.rows(7, 1))


@pytest.fixture(scope="module")
def overfitting(held):
    keys = {"train__steps": 30, "train__lr": 0.03, "train__eval_every": 2, "data__eval_path": held}
    return ONE_BATCH | keys | {"checkpoint__keep": 1, "checkpoint__every": 5}


def best_of(out):
    return min(
        (it for it in metrics(out) if it["step"] and "eval_loss" in it), key=lambda it: it["eval_loss"]
    )


def test_the_best_step_is_kept_and_exported_and_the_run_ends_early(llama, data, overfitting, tmp_path, out):
    keys = overfitting | {"train__best": "eval_loss", "train__patience": 3, "train__eval_first": True}
    output = train(1, llama, data, out, **keys).succeeded().output
    lines, best = metrics(out), best_of(out)
    assert lines[0]["step"] == 0 and "loss" not in lines[0]
    assert lines[0]["eval_loss"] == pytest.approx(Reference(llama).loss(tiny.rows(7, 1)).item(), rel=1e-5)
    assert lines[-1]["step"] == best["step"] + 6 < 30 and "Finishing early" in output
    assert set(checkpoints(out)) == {f"step-{best['step']}", f"step-{lines[-1]['step']}"}
    assert Reference(out / "model").loss(tiny.rows(7, 1)).item() == pytest.approx(best["eval_loss"], rel=1e-5)
    stagerun(["export", str(out), str(tmp_path / "exported")])
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(out / "model"), rtol=0, atol=0)
    assert "Raise train.patience" in train(1, llama, data, out, **keys).succeeded().output
    train(1, llama, data, out, **keys | {"train__patience": 4}).succeeded()
    assert metrics(out)[-1]["step"] == best["step"] + 8
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(out / "model"), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(("layout", "more"), [(REPLICAS, {}), (SHARDED, {"model__lora__rank": 4})])
def test_the_best_survives_stops_and_kills_around_its_evaluation(
    llama, data, overfitting, tmp_path, out, layout, more
):
    keys = (
        overfitting
        | layout[1]
        | more
        | {"train__best": "eval_loss", "train__patience": 2, "train__eval_first": True}
    )
    train(4, llama, data, unbroken := tmp_path / "unbroken", **keys).succeeded()
    step = best_of(unbroken)["step"]
    assert metrics(unbroken)[-1]["step"] == step + 4
    # Stopped with its checkpoint but before its evaluation, and then killed with nothing newer saved.
    train(4, llama, data, out, at_step(step, send()), **keys).stopped()
    assert metrics(out)[-1]["step"] == step - 1
    train(4, llama, data, out, at_step(step + 1, faults.KILL), **keys).killed()
    train(4, llama, data, out, on_call("stagerun.train.loop.Trainer._export", faults.KILL), **keys).killed()
    train(4, llama, data, out, **keys).succeeded()
    assert figures(out) == figures(unbroken) and checkpoints(out) == checkpoints(unbroken)
    [made_up] = [line for line in metrics(out) if line["step"] == step]
    assert made_up["peak_mb"] >= metrics(out)[step - 1]["peak_mb"]
    exported = with_peft(llama, out / "model") if more else Reference(out / "model")
    assert exported.loss(tiny.rows(7, 1)).item() == pytest.approx(best_of(out)["eval_loss"], rel=1e-5)


@slow
def test_a_run_that_exports_a_worse_step_says_so_and_a_metric_can_be_maximized(
    llama, data, overfitting, tmp_path, out
):
    output = train(1, llama, data, out, **overfitting).succeeded().output
    assert f"eval_loss was lowest at step {best_of(out)['step']}," in output
    worst = max((it for it in metrics(out) if "eval_loss" in it), key=lambda it: it["eval_loss"])
    output = (
        train(2, llama, data, tmp_path / "max", **overfitting, train__best="max:eval_loss").succeeded().output
    )
    assert f"Exporting step {worst['step']}," in output


def replies(out, step):
    return json.loads((out / f"replies/step-{step}.json").read_text())["replies"]


TWO_EACH = {"parallel__schedule": "interleaved_1f1b"}


@pytest.mark.parametrize(
    ("count", "keys"),
    [
        ONE_RANK,
        pytest.param(*REPLICAS, marks=slow),
        pytest.param(3, {"parallel__schedule": "dualpipe_v"}, marks=slow),
        pytest.param(2, TWO_EACH | {"model__lora__rank": 2, "infer__rows_in_flight": 2}, marks=slow),
        pytest.param(4, SHARDED[1] | TWO_EACH | {"parallel__recompute": True}, marks=slow),
    ],
)
def test_replies_are_those_of_the_plain_model_at_that_step(llama, data, held, tmp_path, out, count, keys):
    keys = (
        ONE_BATCH
        | keys
        | {"train__steps": 4, "train__lr": 0.003, "train__eval_every": 2, "data__eval_path": held}
    )
    asking = {"train__eval_samples": 2, "train__eval_metric": f"{held.parent}/metric.py:length"}
    asking |= {"train__eval_first": True, "infer__max_new_tokens": 6}
    asking |= {key: keys.pop(key) for key in list(keys) if key.startswith("infer")}
    if count > 1:
        in_generation = on_call("stagerun.generation.engine.Engine.step", send(signal.SIGTERM))
        train(count, llama, data, out, at_step(2, in_generation), **keys | asking).stopped()
    output = train(count, llama, data, out, **keys | asking).succeeded().output
    assert output.count("A reply at step 4") == 2
    last = with_peft(llama, out / "model") if "model__lora__rank" in keys else Reference(out / "model")
    for step, reference in ((0, Reference(llama)), (4, last)):
        rows = tiny.rows(7, 1)
        expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 6)[0] for row in rows]
        found = [(it["prompt"], it["reference"], it["generated"]) for it in replies(out, step)]
        assert found == [
            (f"<s>{row['prompt']}", row["completion"], it) for row, it in zip(rows, expected, strict=True)
        ]
        assert metrics(out)[step]["eval_letters"] == pytest.approx(sum(map(len, expected)) / 7)
        assert metrics(out)[step]["eval_known"] == 1
    train(count, llama, data, tmp_path / "silent", **keys).succeeded()
    assert [it["loss"] for it in metrics(tmp_path / "silent")] == [it["loss"] for it in metrics(out)[1:]]


@slow
@pytest.mark.parametrize("family", ["qwen3_next", "bloom"])
def test_a_recurrent_model_and_one_with_no_cache_reply_too(tmp_path, data, held, out, family):
    model = (tiny.save_model if family == "bloom" else families.save)(tmp_path / "model", family)
    keys = ONE_BATCH | {
        "train__steps": 1,
        "data__eval_path": held,
        "train__eval_samples": 3,
        "data__micro_tokens": 40,
    }
    train(2, model, data, out, **keys, infer__max_new_tokens=40).succeeded()
    reference = Reference(out / "model")
    expected = [
        reference.generate(reference.tokenizer(it["prompt"]).input_ids, 40)[0] for it in tiny.rows(3, 1)
    ]
    assert [it["generated"] for it in replies(out, 1)] == expected


@slow
def test_a_metric_that_fails_or_is_missing_saves_the_step_and_names_the_cause(llama, data, held, out):
    keys = ONE_BATCH | {
        "train__steps": 4,
        "train__eval_every": 2,
        "data__eval_path": held,
        "infer__max_new_tokens": 2,
    }

    def run(name, **more):
        return train(2, llama, data, out, **keys | more, train__eval_metric=f"{held.parent}/metric.py:{name}")

    failed = run("broken")
    assert failed.statuses == [1, 1] and "held.jsonl, line 1, failed" in failed.output
    assert 'return row["answer"]' in failed.output and "KeyError: 'answer'" in failed.output
    assert checkpoints(out) == ["step-2"]
    run("wordy").refused("gave 'yes'")
    run("length", train__best="eval_leters").refused("no metric 'eval_leters'")
    run("length", train__best="eval_letters", train__eval_metric_rows=3).succeeded()
    assert [line["step"] for line in metrics(out)] == [1, 2, 3, 4] and len(replies(out, 4)) == 3
