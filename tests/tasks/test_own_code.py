"""Models, data and tasks of the user's own."""

import json
import runpy
from functools import partial

import pytest
import shell
import tiny
import torch
import torch.nn.functional as F
from faults import at_step, send
from ranks import metrics, on_ranks, overrides, read_lines
from reference import Reference, assert_close
from runs import figures, plant
from safetensors.torch import load_file
from steps import ONE_STEP

from stagerun.apps import infer as infer_app
from stagerun.apps import train as train_app

EXAMPLE = shell.ROOT / "apps/spirals.py"
SPIRALS = runpy.run_path(str(EXAMPLE))
BY_PATH = {
    "code__model": f"{EXAMPLE}:Stage",
    "code__data": f"{EXAMPLE}:rows",
    "code__task": f"{EXAMPLE}:Classify",
}


def _main(app, words, faults, code):
    plant(faults)
    {"train": train_app, "infer": infer_app}[app].main(words, **code)


def run(ranks, out, *faults, app="train", code=None, **keys):
    return on_ranks(ranks, _main, app, overrides({"out": out, "device": "cpu"} | keys), faults, code or {})


def exported(out):
    return {name: tensor for file in (out / "model").iterdir() for name, tensor in load_file(file).items()}


def without_dropout(index, count):
    stage = SPIRALS["Stage"](index, count)
    for block in stage.blocks.values():
        block[2].p = 0
    return stage


def _trained(folder, index, count):
    return SPIRALS["Trained"](index, count, folder)


def few_rows(split):
    return list(SPIRALS["rows"](split))[:21]


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {}),
        (3, {}),
        (2, {"parallel__schedule": "zero_bubble_v"}),
        (4, {"parallel__pp": 2, "parallel__shard": True, "parallel__recompute": True}),
    ],
)
def test_a_model_of_ones_own_gives_the_plain_step_on_any_layout(out, ranks, keys):
    step = {
        "train__optimizer": "sgd",
        "train__lr": 1,
        "train__clip": 0,
        "train__microbatches": 5,
        "data__micro_rows": 6,
    }
    code = {"model": without_dropout, "data": few_rows}
    run(ranks, out, code=code, code__task=BY_PATH["code__task"], **step | keys).succeeded()
    torch.manual_seed(0)
    model, rows = without_dropout(0, 1), few_rows("train")
    logits, spirals = (
        model(torch.tensor([row["point"] for row in rows])),
        torch.tensor([row["spiral"] for row in rows]),
    )
    (loss := F.cross_entropy(logits, spirals)).backward()
    [line] = metrics(out)
    assert (line["loss"], line["right"]) == pytest.approx(
        (loss.item(), (logits.argmax(1) == spirals).sum().item()), rel=1e-5
    )
    after = exported(out)
    assert_close(
        {n: p.detach() - after[n] for n, p in model.named_parameters()},
        {n: p.grad for n, p in model.named_parameters()},
    )


@pytest.mark.slow
def test_the_example_learns_and_resumes_on_another_layout_with_its_tasks_state(tmp_path, out):
    shell.torchx_run("pipeline_train", "--config", "apps/spirals.yaml", "--out", tmp_path / "example")
    assert metrics(tmp_path / "example")[-1]["eval_right"] > 0.95 * 200
    code = {"model": partial(_trained, tmp_path / "example/model")}
    run(3, tmp_path / "guesses", app="infer", code=code, **BY_PATH).succeeded()
    guesses = read_lines(tmp_path / "guesses/results.jsonl")
    assert sum(line["predicted"] == line["input"]["spiral"] for line in guesses) > 0.95 * 200
    keys = BY_PATH | {"train__steps": 6, "data__micro_rows": 7, "train__lr": 1e-3}
    run(1, tmp_path / "unbroken", **keys).succeeded()
    run(2, out, at_step(2, send()), **keys).stopped()
    run(3, out, **keys).succeeded()
    torch.testing.assert_close(figures(out), figures(tmp_path / "unbroken"), rtol=1e-4, atol=0)
    assert json.loads((out / "summary.json").read_text()) == {"seen": 6 * 8 * 7}


def test_inference_with_a_model_of_ones_own_on_a_file(tmp_path, out):
    data = tiny.save_rows(tmp_path / "points.jsonl", few_rows("infer"))
    run(
        2, out, app="infer", **BY_PATH | {"code__data": "", "data__path": data, "data__micro_rows": 4}
    ).succeeded()
    torch.manual_seed(0)
    expected = (
        SPIRALS["Stage"](0, 1).eval()(torch.tensor([row["point"] for row in few_rows("infer")])).argmax(1)
    )
    assert [(line["input"], line["predicted"]) for line in read_lines(out / "results.jsonl")] == list(
        zip(few_rows("infer"), expected.tolist(), strict=True)
    )


def clashing(index, count):
    return torch.nn.Sequential(torch.nn.Linear(2, 2))


def test_faults_in_own_code_are_named(out):
    run(2, out, code={"model": clashing}, **BY_PATH).refused("both have a tensor named 0.weight")
    run(2, out, code={"task": dict}, **BY_PATH).refused("code.task has no method loss")
    run(2, out, **BY_PATH | {"code__task": "absent.py:Task"}).refused("code.task: cannot import")
    run(2, out, **BY_PATH, model__lora__rank=2).refused("model.lora.rank has no meaning with code.model")


class Squared:
    def loss(self, logits, pack):
        targets = torch.as_tensor(pack.tokens[pack.labelled])
        return F.cross_entropy(logits, targets, reduction="none").square().sum(), {
            "documents": len(pack.rows)
        }


def provided(count, split):
    return iter(tiny.rows(count)) if split == "train" else None


def test_a_language_model_takes_a_task_and_rows_of_ones_own(llama, rows, out):
    code = {"task": Squared(), "data": partial(provided, len(rows))}
    run(4, out, code=code, model__name=llama, model__precision="fp32", parallel__pp=2, **ONE_STEP).succeeded()
    reference = Reference(llama)
    expected = torch.cat([reference.logprobs(row, end=True) for row in rows]).square().mean().item()
    assert (metrics(out)[0]["loss"], metrics(out)[0]["documents"]) == pytest.approx(
        (expected, len(rows)), rel=1e-5
    )


def _with_frozen_bias(value, index, count):
    stage = SPIRALS["Stage"](index, count)
    if stage.head:
        stage.head.bias.requires_grad_(False).fill_(value)
    return stage


@pytest.mark.parametrize("app", ["train", "infer"])
def test_other_weights_from_the_same_code_are_another_run(out, app):
    def start(ranks, value):
        code = {"model": partial(_with_frozen_bias, value), "data": few_rows}
        return run(ranks, out, app=app, code=code, code__task=BY_PATH["code__task"])

    start(2, 0.0).succeeded()
    assert "already finished" in start(1, 0.0).succeeded().output
    start(1, 0.5).refused("the model differs")
