"""Some steps of a plain model with torch's optimizer, which a job on any layout must equal."""

import warnings

import pytest
import torch
from faults import at_step, send
from peft import AutoPeftModelForCausalLM, PeftModel
from ranks import metrics, train
from reference import Reference, assert_close, weights
from steps import ONE_BATCH
from transformers import AutoTokenizer

STEPS = 3
# Adam would turn the rounding noise of a gradient that is truly zero into whole steps.
SGD = ONE_BATCH | {"train__steps": STEPS, "train__optimizer": "sgd", "train__momentum": 0.5, "train__lr": 0.5}
ONE_RANK = 1, {}
REPLICAS = 4, {"parallel__pp": 2}
SHARDED = 4, {"parallel__pp": 2, "parallel__shard": True}


def with_peft(base, adapter):
    reference = Reference(base)
    with warnings.catch_warnings(action="ignore"):
        reference.model = AutoPeftModelForCausalLM.from_pretrained(
            adapter, is_trainable=True, dtype=torch.float32, attn_implementation="eager"
        )
    if (adapter / "tokenizer.json").exists():
        reference.tokenizer = AutoTokenizer.from_pretrained(adapter)
    return reference


def trainable(reference):
    return {name: it for name, it in reference.model.named_parameters() if it.requires_grad}


def plain_steps(reference, rows, optimizers=None, before_update=None):
    """Each step's loss and gradient norm."""
    parameters = list(trainable(reference).values())
    optimizers, figures = optimizers or [torch.optim.SGD(parameters, lr=0.5, momentum=0.5)], []
    for _ in range(STEPS):
        reference.model.zero_grad()
        loss = reference.loss(rows)
        loss.backward()
        if before_update:
            before_update()
        figures.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()))
        for optimizer in optimizers:
            optimizer.step()
    return figures


def run_on(layout, model, data, out, **keys):
    """On several ranks it is stopped after its second step, and resumed."""
    count, placing = layout
    if count > 1:
        train(count, model, data, out, before=at_step(2, send()), **keys | placing).stopped()
    return train(count, model, data, out, **keys | placing).succeeded().output


def assert_figures(out, expected):
    lines = [line for line in metrics(out) if line["step"]]
    assert [line["loss"] for line in lines] == pytest.approx([it[0] for it in expected], rel=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx([it[1] for it in expected], rel=1e-3)


def assert_same_adapter(base, adapter, reference):
    assert_close(trainable(with_peft(base, adapter)), trainable(reference), tolerance=1e-3)


def assert_lines(out, expected):
    for line, wanted in zip(metrics(out), expected, strict=True):
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)


def with_adapter(reference, folder):
    reference.model = PeftModel.from_pretrained(reference.model, folder, is_trainable=True)
    return reference


def assert_trained(model, out, reference):
    if isinstance(reference.model, PeftModel):
        assert_close(trainable(with_adapter(Reference(model), out / "model")), trainable(reference), 1e-3)
    else:
        assert_close(weights(out / "model"), dict(reference.model.named_parameters()), 1e-4)
