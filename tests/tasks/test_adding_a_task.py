"""A built-in task takes one file and its line in the registry. This adds one to a copy of the package."""

import os
import shutil

import faults
import pytest
import shell
import torch
from ranks import metrics, overrides, train
from reference import Reference, assert_close, weights
from steps import LR, ONE_STEP

from stagerun.tasks.causal_lm import CausalLM
from stagerun.tasks.registry import TASKS

TASK = '''
from typing import Annotated

from stagerun.spec.key_rules import FIXED, Section
from stagerun.tasks.base import BuiltinTask


class CappedKeys(Section):
    cap: Annotated[float, FIXED] = 9.0
    """The most that one token may cost."""


class Capped(BuiltinTask):
    head = "token losses"
    keys = {"train": CappedKeys}

    def loss(self, outputs, batch):
        return outputs.clamp(max=self.job.train.cap).sum()
'''


class Squared(CausalLM):
    def loss(self, outputs, batch):
        return outputs.square().sum()


def _square_the_losses():
    faults.in_small_pieces()
    TASKS["train"]["causal_lm"] = Squared


def test_a_loss_that_is_no_plain_sum_has_its_own_gradient_where_the_head_would_run_in_chunks(
    llama, data, rows, out
):
    train(2, llama, data, out, before=_square_the_losses, **ONE_STEP).succeeded()
    reference = Reference(llama)
    torch.cat([reference.logprobs(row, end=True) for row in rows]).square().mean().backward()
    before, after = weights(llama), weights(out / "model")
    gradients = {name: parameter.grad for name, parameter in reference.model.named_parameters()}
    assert_close({name: (before[name] - after[name]) / LR for name in before}, gradients)


@pytest.mark.slow
def test_a_new_task_trains_and_its_key_is_documented_and_guarded(llama, data, rows, tmp_path, out):
    tasks = shutil.copytree(shell.ROOT / "stagerun", tmp_path / "stagerun") / "tasks"
    (tasks / "capped.py").write_text(TASK)
    registry = (tasks / "registry.py").read_text().replace("import causal_lm,", "import capped, causal_lm,")
    (tasks / "registry.py").write_text(registry.replace('"train": {', '"train": {"capped": capped.Capped,'))

    def run(module, *words, status=0):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return shell.run("python", "-m", module, *words, cwd=tmp_path, env=environment, status=status)

    keys = ONE_STEP | {"model__name": llama, "data__path": data, "out": out, "device": "cpu"}
    words = overrides(keys | {"model__precision": "fp32", "train__task": "capped"})
    run("stagerun.apps.train", *words, "train.cap=5.5")
    reference = Reference(llama)
    losses = -torch.cat([reference.logprobs(row, end=True) for row in rows])
    assert losses.min() < 5.5 < losses.max()
    assert metrics(out)[0]["loss"] == pytest.approx(losses.clamp(max=5.5).mean().item(), rel=1e-5)
    assert "train.cap" in run("stagerun.apps.train", *words, "train.cap=6", status=1)
    assert "| `train.cap` | 9.0 | The most that one token may cost" in run("stagerun.spec.key_docs")
