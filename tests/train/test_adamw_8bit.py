"""train.optimizer=adamw_8bit is bitsandbytes' optimizer, whatever the layout."""

import faults
import pytest
import runs
import tiny
import torch
from bitsandbytes.optim import AdamW8bit
from ranks import metrics, train
from reference import Reference, assert_close, weights
from steps import ONE_BATCH

from stagerun.spec.job import Train
from stagerun.store.checkpoints.format import OPTIMIZER, Checkpoint
from stagerun.train import update_rules

KEYS = {"train__optimizer": "adamw_8bit"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its rows are not whole blocks, and its counts of rows do not divide by three."""
    return tiny.save_model(tmp_path_factory.mktemp("wide"), hidden_size=272, intermediate_size=301)


def test_its_updates_are_the_librarys_and_rows_share_nothing(monkeypatch):
    monkeypatch.setattr(update_rules, "_CPU_VALUES", 2000)
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(20, 512))
    ours, rule = (
        theirs.detach().clone(),
        update_rules.rule_for(Train(optimizer="adamw_8bit"), torch.device("cpu")),
    )
    state = {part: torch.zeros_like(it, device="cpu") for part, it in rule.state_like(ours).items()}
    optimizer = AdamW8bit([theirs], lr=0.01, weight_decay=0.1)
    for _ in range(4):
        theirs.grad = torch.randn_like(theirs)
        rule.update([update_rules.Slot(ours, theirs.grad.clone(), state, ours)], 0.01, 0.1)
        optimizer.step()
    assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_it_follows_plain_adamw_with_far_less_state(model, rows, data, out):
    train(2, model, data, out, **ONE_BATCH | KEYS, train__steps=5, train__lr=3e-4, train__clip=0).succeeded()
    reference, start = Reference(model), weights(model)
    optimizer = torch.optim.AdamW(reference.model.parameters(), lr=3e-4, weight_decay=0)
    for line in metrics(out):
        assert line["loss"] == pytest.approx(reference.gradients(rows)[0], rel=5e-3)
        optimizer.step()
    ours = {name: it - start[name] for name, it in weights(out / "model").items()}
    assert_close(ours, {name: it - start[name] for name, it in reference.model.named_parameters()}, 0.2)
    state = Checkpoint(out / "checkpoints/step-5").meta_tensors(OPTIMIZER)
    assert state["lm_head.weight/exp_avg_codes"].dtype == torch.uint8
    assert sum(it.nbytes for it in state.values()) < 0.6 * 8 * reference.model.num_parameters()


@pytest.mark.slow
def test_it_resumes_exactly_and_on_other_layouts(model, tmp_path, out):
    job = runs.Job(model, tmp_path)
    job.keys |= KEYS | {"train__steps": 6, "train__lr": 3e-4}
    job.run(out, faults.at_step(3, faults.send())).stopped()
    job.run(out).succeeded()
    job.assert_identical(out)
    moved, sharded = tmp_path / "moved", {"parallel__pp": 1, "parallel__shard": True}
    job.run(moved, faults.at_step(2, faults.send())).stopped()
    job.run(moved, faults.at_step(4, faults.send()), count=3, **sharded).stopped()
    job.run(moved, count=1).succeeded()
    job.assert_equal_to_rounding(moved)
