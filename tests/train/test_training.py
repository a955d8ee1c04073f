"""The loop around the step: learning rates, epochs, what the user sees, and failures."""

import gc
import os

import pytest
import shell
import tiny
import torch
from ranks import metrics, train
from safetensors.torch import load_file, save_file
from transformers import get_scheduler

from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.runtime import hardware
from stagerun.spec.job import Train
from stagerun.spec.load import load_job
from stagerun.train.optimizer import learning_rate


@pytest.mark.parametrize(
    ("ours", "theirs", "extra"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 4, "decay_type": "linear"}),
    ],
)
def test_learning_rates_follow_transformers_after_a_warm_up_that_never_gives_zero(ours, theirs, extra):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    share = get_scheduler(theirs, optimizer, 4, 24, scheduler_specific_kwargs=extra).lr_lambdas[0]
    rates = [
        learning_rate(Train(lr=2.0, lr_schedule=ours, warmup_steps=4), step, 24) for step in range(1, 25)
    ]
    assert rates == pytest.approx([0.5, 1.0, 1.5, 2.0] + [2.0 * share(done) for done in range(4, 24)])


def test_a_run_of_two_epochs_and_what_it_leaves(llama, rows, data, out):
    keys = {
        "data__micro_tokens": 40,
        "train__microbatches": 3,
        "train__epochs": 2,
        "train__lr": 1e-2,
        "parallel__schedule": "1f1b",
    }
    output = train(2, llama, data, out, **keys).succeeded().output
    lines = metrics(out)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert set(lines[0]) == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "idle_seconds",
        "seconds",
        "peak_mb",
    }
    epoch = sum(len(row["prompt"]) + len(row["completion"]) + 2 for row in rows)
    running = torch.tensor([line["tokens"] for line in lines]).cumsum(0).tolist()
    assert epoch in running and running[-1] == 2 * epoch
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert load_job("train", config=str(out / "config.yaml")).train.epochs == 2
    for part in (
        "rank 0: embedding + layers 0-3",
        "rank 1: layers 4-6 + head",
        "tokens/s",
        f"lr {lines[-1]['lr']:.3g}",
        f"grad_norm {lines[-1]['grad_norm']:.3g}",
        "Trainable parameters: 62,560.",
        str(out / "model"),
    ):
        assert part in output
    assert "\r" not in output and "\x1b" not in output


@pytest.mark.slow
def test_plain_python_trains_in_one_process(llama, data, tmp_path, out):
    (tmp_path / "job.yaml").write_text(f"model: {{name: {llama}}}\ndata: {{path: {data}}}")
    shell.run(
        "python",
        "-m",
        "stagerun.apps.train",
        "train.steps=2",
        "--config",
        tmp_path / "job.yaml",
        f"out={out}",
    )
    assert len(metrics(out)) == 2


def _note_collections():
    forward = TransformersRankModel.forward

    def spy(self, stage, work, *received):
        if work.key:
            gc.callbacks[:] = [lambda phase, _: os.write(1, f"<{phase} {work.key[1]}>".encode())]
        return forward(self, stage, work, *received)

    TransformersRankModel.forward = spy


def test_ranks_collect_garbage_at_the_same_steps(llama, data, out):
    output = (
        train(2, llama, data, out, before=_note_collections, train__steps=12, train__microbatches=2)
        .succeeded()
        .output
    )
    assert [output.count(f"<start {step}>") for step in range(1, 12)] == [0] * 9 + [2, 0]


def _lack_bf16():
    hardware.has_bf16 = lambda device: False


def test_without_bf16_units_auto_is_fp32_and_bf16_warns(llama, data, tmp_path):
    auto = (
        train(1, llama, data, tmp_path / "a", before=_lack_bf16, model__precision="auto").succeeded().output
    )
    assert "in fp32" in auto and "Warning" not in auto
    asked = (
        train(2, llama, data, tmp_path / "b", before=_lack_bf16, model__precision="bf16").succeeded().output
    )
    assert asked.count("no bf16 units") == 1


def _crash_in_the_middle_stage():
    forward = TransformersRankModel.forward

    def crash(self, stage, work, *received):
        if os.environ["RANK"] == "1" and work.key[1:2] == (2,):
            raise ZeroDivisionError("the real" + " cause")
        return forward(self, stage, work, *received)

    TransformersRankModel.forward = crash


def test_a_crashed_rank_fails_every_rank_and_its_cause_comes_last_and_once(llama, data, out):
    outcome = train(3, llama, data, out, before=_crash_in_the_middle_stage, train__steps=5)
    assert outcome.statuses == [1, 1, 1]
    assert outcome.output.count("the real cause") == outcome.output.count("Traceback") == 1
    assert outcome.output.endswith("ZeroDivisionError: the real cause\n")


@pytest.mark.slow
@pytest.mark.parametrize("j", ["1x2", "2x1"])
def test_through_torchx_a_failure_is_the_workers_last_word(tmp_path, data, out, j):
    model = tiny.save_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, model / "model.safetensors")
    output = shell.torchx_run(
        "pipeline_train", "-j", j, "--model", model, "--data", data, "--out", out, status=1
    )
    assert output.count("lack model.norm.weight") == 2 and "Traceback" not in output
    assert "The job failed. The weights of" in output.splitlines()[-1] and "AppStatus" not in output
    assert "lack model.norm.weight" in [line for line in output.splitlines() if line.startswith("train/")][-1]


def test_a_set_with_no_labels_is_an_error(llama, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * 40, "completion": "y"}] * 2)
    train(2, llama, data, out, data__micro_tokens=16, data__overlong="truncate").refused(
        "has no labelled token in its 2 rows (2 truncated"
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(llama, data, out):
    train(2, llama, data, out, device="cuda").refused("finds no GPU")
