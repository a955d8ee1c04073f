"""The example tasks that read fields, against plain transformers."""

import pytest
import shell
import tiny
import torch
import torch.nn.functional as F
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, weights
from steps import LR, ONE_STEP, assert_reference_scores
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stagerun.cli.main import main as stagerun

EXAMPLE = shell.ROOT / "apps/weighted.py"
ROWS = [row | {"weight": number % 4 / 2, "pair": number // 2} for number, row in enumerate(tiny.rows(12))]


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("rated") / "rows.jsonl", ROWS)


def test_a_weight_for_each_row_gives_the_plain_models_step(llama, rated, out):
    keys = {"code__task": f"{EXAMPLE}:Weighted", "data__fields": "weight", "data__group": "pair"}
    train(4, llama, rated, out, parallel__pp=2, **ONE_STEP, **keys).succeeded()
    reference = Reference(llama)
    logprobs = [reference.logprobs(row, end=True) for row in ROWS]
    loss = -sum(row["weight"] * own.sum() for row, own in zip(ROWS, logprobs, strict=True))
    loss = loss / sum(row["weight"] * len(own) for row, own in zip(ROWS, logprobs, strict=True))
    loss.backward()
    assert metrics(out)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    before, after = weights(llama), weights(out / "model")
    gradients = {name: parameter.grad for name, parameter in reference.model.named_parameters()}
    assert_close({name: (before[name] - after[name]) / LR for name in before}, gradients)


def test_a_field_that_the_job_does_not_carry_names_the_key(llama, rated, out):
    outcome = train(1, llama, rated, out, code__task=f"{EXAMPLE}:Weighted", data__ignore="weight", **ONE_STEP)
    outcome.refused("no field 'weight'. Add that column to data.fields")


def test_the_preview_shows_fields_and_groups(llama, rated, capsys):
    stagerun(
        ["data", f"--model={llama}", f"--data={rated}", "--rows=2", "data.fields=weight", "data.group=pair"]
    )
    shown = capsys.readouterr().out
    assert shown.count("Field 'weight'") == shown.count("In the group that begins at line 1\n") == 2


def test_a_regression_exports_a_model_that_transformers_runs_alike(llama, tmp_path, out):
    rows = [{"text": row["completion"], "weight": row["weight"]} for row in ROWS]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    keys = {"code__task": f"{EXAMPLE}:Regression", "data__fields": "weight", "data__eval_path": data}
    keys |= {"train__task": "classify", "train__labels": "quality", "train__lr": 0.01}
    train(2, llama, data, out, **ONE_STEP | keys).succeeded()
    model = AutoModelForSequenceClassification.from_pretrained(out / "model")
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    with torch.no_grad():
        values = torch.cat(
            [model(torch.tensor([tokenizer(row["text"]).input_ids])).logits[0] for row in rows]
        )
    [line] = metrics(out)
    error = F.mse_loss(values, torch.tensor([row["weight"] for row in rows])).item()
    assert line["eval_loss"] == pytest.approx(error, rel=1e-4) and error < line["loss"]
    infer(1, out / "model", data, tmp_path / "values", infer__task="classify").succeeded()
    predicted = [result["predicted"] for result in read_lines(tmp_path / "values/results.jsonl")]
    assert predicted == pytest.approx(values.tolist(), abs=1e-5)


def test_inference_in_groups_resumes_inside_one_and_warns_of_unread_fields(llama, rated, out):
    keys = {"data__fields": "weight", "data__group": "pair", "data__micro_tokens": 70}
    assert "change nothing by themselves" in infer(2, llama, rated, out, **keys).succeeded().output
    results = out / "results.jsonl"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:3]))
    assert "Resuming after 3 of 12" in infer(1, llama, rated, out, **keys).succeeded().output
    assert_reference_scores(llama, ROWS, out)
