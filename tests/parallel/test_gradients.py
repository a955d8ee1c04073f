"""The layout never changes the loss, the gradients or the update."""

import pytest
import shell
import tiny
import torch
from ranks import metrics, overrides, train
from reference import Reference, assert_close, load, relative_error, weights
from steps import ONE_BATCH, ONE_STEP, assert_reference_step


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (4, {}),
        (3, {"parallel__schedule": "gpipe"}),
        (4, {"parallel__pp": 2}),
        (3, {"parallel__pp": 1}),
        (3, {"train__microbatches": 1, "data__micro_tokens": 400}),
    ],
)
def test_every_gradient_equals_the_reference(llama, rows, data, out, ranks, keys):
    train(ranks, llama, data, out, **ONE_STEP | keys).succeeded()
    assert_reference_step(llama, rows, out)


@pytest.mark.slow
@pytest.mark.parametrize("j", ["1x1", "1x3", "2x1"])
def test_the_clipped_update_equals_the_reference_through_torchx(llama, rows, data, out, j):
    keys = ONE_STEP | {"train__clip": 1e-3, "train__lr": 1e6, "model__precision": "fp32", "device": "cpu"}
    shell.torchx_run(
        "pipeline_train", "--model", llama, "--data", data, *overrides(keys), "-j", j, f"--out={out}"
    )
    assert_reference_step(llama, rows, out, lr=1e6, clip=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_equals_the_reference(tmp_path, rows, data, out, family):
    model = tiny.save_model(tmp_path / "model", family)
    train(3, model, data, out, **ONE_STEP).succeeded()
    assert_reference_step(model, rows, out)


@pytest.mark.parametrize("pp", [1, 2])
def test_short_packs_weigh_no_more_than_their_labels(llama, tmp_path, out, pp):
    rows = [{"prompt": "p" * 290, "completion": "ab"}, {"prompt": "q", "completion": "abc" * 100}]
    data = tiny.save_rows(tmp_path / "uneven.jsonl", rows)
    keys = {"data__micro_tokens": 320, "train__microbatches": 2, "parallel__pp": pp}
    train(2, llama, data, out, **ONE_STEP | keys).succeeded()
    assert_reference_step(llama, rows, out)


@pytest.mark.slow
def test_five_adamw_steps_keep_tied_embeddings_one_parameter(llama, rows, data, tmp_path, out):
    keys = {
        "train__steps": 5,
        "parallel__schedule": "1f1b",
        "train__lr": 1e-2,
        "train__weight_decay": 0.1,
        "train__clip": 0.5,
    }
    keys |= {
        "data__eval_path": tiny.save_rows(tmp_path / "held.jsonl", tiny.rows(150, 1)),
        "train__eval_every": 2,
    }
    train(3, llama, data, out, **ONE_BATCH | keys).succeeded()

    reference = Reference(llama)
    parameters = list(reference.model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    for step, line in enumerate(metrics(out), 1):
        assert line["loss"] == pytest.approx(reference.gradients(rows)[0], rel=1e-4)
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        assert ("eval_loss" in line) == (step in (2, 4, 5))
    assert line["eval_loss"] == pytest.approx(reference.loss(tiny.rows(150, 1)).item(), rel=1e-4)
    assert line["tokens"] == sum(len(reference.encode(row, end=True)[0]) for row in rows)
    assert_close(weights(out / "model"), dict(reference.model.named_parameters()), tolerance=1e-3)
    exported = load(out / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.parametrize("init", [pytest.param("pretrained", marks=pytest.mark.slow), "random"])
def test_dropout_and_random_weights_do_not_depend_on_the_layout(tmp_path, data, init):
    model = tiny.save_model(tmp_path / "model", "gpt2", **tiny.DROPOUT)
    keys = ONE_STEP | {"train__steps": 2, "train__lr": 0.1, "model__init": init}
    train(1, model, data, tmp_path / "one", **keys).succeeded()
    train(3, model, data, tmp_path / "three", **keys).succeeded()
    train(2, model, data, tmp_path / "replicas", **keys, parallel__pp=1).succeeded()
    train(1, model, data, tmp_path / "reseeded", **keys, train__seed=1, data__shuffle=False).succeeded()
    train(1, model, data, tmp_path / "unshuffled", **keys, data__shuffle=False).succeeded()
    for other in ("three", "replicas"):
        assert_close(weights(tmp_path / other / "model"), weights(tmp_path / "one/model"), tolerance=1e-5)
    assert abs(metrics(tmp_path / "reseeded")[0]["loss"] - metrics(tmp_path / "unshuffled")[0]["loss"]) > 1e-4


def test_bf16_keeps_updates_that_bf16_weights_would_round_away(llama, rows, data, out):
    train(2, llama, data, out, **ONE_STEP | {"model__precision": "bf16", "train__lr": 1e-2}).succeeded()
    loss, gradients = Reference(llama).gradients(rows)
    assert metrics(out)[0]["loss"] == pytest.approx(loss, rel=1e-2)
    before, after = weights(llama), weights(out / "model")
    name = "model.norm.weight"
    assert torch.equal(before[name].bfloat16(), (before[name] - 1e-4 * gradients[name]).bfloat16())
    assert relative_error((before[name] - after[name]) / 1e-2, gradients[name]) < 0.05
