"""The optimizers' settings and the length of a run, against torch and transformers."""

import itertools
import math

import pytest
import tiny
import torch
from faults import at_step, send
from plain_training import (
    ONE_RANK,
    REPLICAS,
    SGD,
    SHARDED,
    assert_figures,
    plain_steps,
    run_on,
    trainable,
    with_peft,
)
from ranks import metrics, train
from reference import Reference, assert_close, relative_error, weights
from runs import figures
from transformers import get_scheduler

from stagerun.spec.job import Train
from stagerun.train import muon
from stagerun.train.optimizer import learning_rate

slow = pytest.mark.slow
LAYOUTS = [ONE_RANK, pytest.param(REPLICAS, marks=slow), pytest.param(SHARDED, marks=slow)]
ADAM = {"lr": 0.01, "betas": (0.7, 0.8), "eps": 1e-3}
KEYS = SGD | {"train__momentum": "", "train__lr": 0.01, "train__betas": "0.7,0.8", "train__epsilon": 1e-3}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_adamw_takes_betas_and_epsilon(llama, rows, data, out, layout):
    reference = Reference(llama)
    expected = plain_steps(
        reference, rows, [torch.optim.AdamW(reference.model.parameters(), weight_decay=0, **ADAM)]
    )
    run_on(layout, llama, data, out, **KEYS | {"train__optimizer": "adamw"})
    assert_figures(out, expected)
    assert_close(weights(out / "model"), trainable(reference), tolerance=1e-4)


def torchs_muon(reference, monkeypatch):
    """In fp32, and with a stack of experts as so many matrices."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda it: it.clone())
    named = trainable(reference)
    hidden = [it for name, it in named.items() if ".layers." in name and it.ndim > 1]
    rest = [it for it in named.values() if not any(it is other for other in hidden)]
    matrices = [[it.data] if it.ndim == 2 else list(it.data) for it in hidden]

    def share_the_gradients():
        for whole, parts in zip(hidden, matrices, strict=True):
            for part, gradient in zip(parts, whole.grad.view(-1, *whole.shape[-2:]), strict=True):
                part.grad = gradient

    settings = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = [torch.optim.Muon(list(itertools.chain(*matrices)), **settings)]
    groups = [{"params": [it], "weight_decay": 0.1 * (it.ndim > 1)} for it in rest]
    return optimizers + ([torch.optim.AdamW(groups, **ADAM)] if rest else []), share_the_gradients


MUON = KEYS | {"train__optimizer": "muon", "train__momentum": 0.9, "train__weight_decay": 0.1}


@pytest.mark.parametrize(
    "layout", [*LAYOUTS, pytest.param((3, {"parallel__pp": 1, "parallel__shard": True}), marks=slow)]
)
def test_muon_is_torchs(tmp_path, rows, data, out, monkeypatch, layout):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe")
    reference = Reference(model)
    expected = plain_steps(reference, rows, *torchs_muon(reference, monkeypatch))
    run_on(layout, model, data, out, **MUON)
    assert_figures(out, expected)
    before, after = weights(model), weights(out / "model")
    changes = {name: it - before[name] for name, it in trainable(reference).items()}
    assert_close({name: after[name] - before[name] for name in before}, changes, tolerance=2e-3)


@slow
def test_muon_trains_an_adapter(llama, rows, data, tmp_path, out, monkeypatch):
    train(1, llama, data, tmp_path / "first", **SGD, model__lora__rank=4).succeeded()
    reference = with_peft(llama, tmp_path / "first/model")
    expected = plain_steps(reference, rows, *torchs_muon(reference, monkeypatch))
    run_on(SHARDED, tmp_path / "first/model", data, out, **MUON)
    assert_figures(out, expected)


def test_in_bf16_muons_direction_is_near_torchs_own():
    weight = torch.zeros(24, 40)
    weight.grad = torch.randn(24, 40, generator=torch.Generator().manual_seed(0))
    torch.optim.Muon([weight], lr=1, weight_decay=0).step()
    assert relative_error(-muon._orthogonalized(weight.grad.bfloat16()).float(), weight) < 0.05


def test_a_warm_up_ratio_and_a_floor_follow_transformers():
    optimizer, extra = torch.optim.SGD([torch.zeros(1)], lr=2.0), {"min_lr": 0.5}
    share = get_scheduler("cosine_with_min_lr", optimizer, 3, 25, scheduler_specific_kwargs=extra).lr_lambdas[
        0
    ]
    rates = [learning_rate(Train(lr=2.0, min_lr=0.5, warmup_ratio=0.1), step, 25) for step in range(1, 26)]
    assert rates == pytest.approx([2 / 3, 4 / 3, 2] + [2.0 * share(done) for done in range(3, 25)])
    assert learning_rate(Train(lr=7.0, warmup_ratio=0.07), 1, 100) == 1


@slow
def test_a_fraction_of_an_epoch_is_that_share_of_its_steps_also_across_resumes(job, tmp_path, out):
    keys = {"train__lr_schedule": "constant", "train__eval_every": 0, "data__eval_path": ""}
    job.run(tmp_path / "whole", count=1, **keys).succeeded()
    whole = figures(tmp_path / "whole")
    tokens = list(itertools.accumulate(line["tokens"] for line in whole))
    one, two = (tokens.index(tokens[-1] * epochs // 3) + 1 for epochs in (1, 2))
    job.run(out, **keys | {"train__epochs": 0.3}).succeeded()
    assert len(metrics(out)) == math.ceil(0.3 * one)
    job.run(out, at_step(one + 1, send()), **keys | {"train__epochs": 1.9}).stopped()
    job.run(out, **keys | {"train__epochs": 0.9}).refused("past the end")
    job.run(out, count=4, parallel__pp=2, **keys | {"train__epochs": 1.5}).succeeded()
    torch.testing.assert_close(figures(out), whole[: one + math.ceil((two - one) / 2)], rtol=1e-4, atol=0)
