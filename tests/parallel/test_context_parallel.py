"""Context parallelism against the plain model."""

import families
import faults
import preferences
import pytest
import tiny
import torch
from distillation import KEYS, save_teacher
from ranks import infer, read_lines, train
from runs import figures
from steps import ONE_BATCH, ONE_STEP, assert_reference_scores, assert_reference_step

slow = pytest.mark.slow
CP = {"parallel__cp": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 4.0}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "keys"),
    [
        # Three ranks get 3, 3 and 2 heads, of which every four share their keys.
        ("llama", {"num_attention_heads": 8, "rope_parameters": LONGROPE}, 3, {"parallel__cp": 3}),
        pytest.param(
            "gpt2",
            {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "n_positions": 256},
            2,
            CP,
            marks=slow,
        ),
        pytest.param("gemma2", {}, 4, CP | {"parallel__recompute": True}, marks=slow),
        pytest.param("gpt_oss", {}, 4, {"parallel__cp": 4, "parallel__shard": True}, marks=slow),
    ],
)
def test_a_step_is_the_plain_one(rows, tmp_path, out, family, changes, ranks, keys):
    model = tiny.save_model(tmp_path / "model", family, **changes)
    # The last is longer than a pack.
    rows = [*rows[:9], {"prompt": "abc " * 25, "completion": "de " * 30}]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    train(ranks, model, data, out, faults.in_small_pieces, **ONE_STEP | keys).succeeded()
    assert_reference_step(model, rows, out)


@slow
def test_llama_4_has_the_temperature_of_each_tokens_own_position(rows, data, tmp_path, out):
    model = families.save(tmp_path / "model", "llama4")
    train(2, model, data, out, **ONE_STEP | CP, parallel__ep=2).succeeded()
    assert_reference_step(model, rows, out)


@slow
@pytest.mark.parametrize("task", ["dpo", "kto", "reward", "distill"])
def test_other_tasks_train_as_on_one_rank(llama, tmp_path, out, task):
    rows, keys = (
        preferences.pairs(7),
        ONE_BATCH | {"train__task": task, "train__steps": 2, "train__optimizer": "sgd", "train__lr": 0.1},
    )
    if task == "distill":
        rows, keys = tiny.rows(7), keys | KEYS | {"distill__teacher": save_teacher(tmp_path / "teacher")}
    keys["data__eval_path"] = data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    train(1, llama, data, tmp_path / "plain", **keys).succeeded()
    train(4 if task == "dpo" else 2, llama, data, out, **keys | CP, parallel__pp=1).succeeded()
    torch.testing.assert_close(figures(out), figures(tmp_path / "plain"), rtol=2e-4, atol=1e-5)


@slow
def test_scores_and_embeddings_are_the_plain_ones(llama, rows, data, tmp_path, out):
    infer(4, llama, data, out, **CP, parallel__pp=2, data__micro_tokens=40).succeeded()
    assert_reference_scores(llama, rows, out)
    found = []
    for ranks in (1, 2):
        keys = {"infer__task": "embed", "infer__pooling": "mean", "parallel__cp": ranks, "parallel__pp": 1}
        infer(ranks, llama, data, tmp_path / str(ranks), **keys).succeeded()
        found.append([it["embedding"] for it in read_lines(tmp_path / str(ranks) / "results.jsonl")])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@slow
def test_what_it_cannot_divide_is_refused(gpt2, data, tmp_path, out):
    train(2, families.save(tmp_path / "model", "lfm2"), data, out, **CP).refused(
        "mixes tokens outside attention"
    )
    train(2, gpt2, data, out, **CP).refused("does not go with dropout")
