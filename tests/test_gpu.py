"""These download nothing, and need a GPU. Ranks that outnumber the GPUs talk through host memory."""

import faults
import pytest
import runs
import torch
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, weights

from stagerun.models import flash

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
ONE_STEP = {"device": "cuda", "train__steps": 1, "train__optimizer": "sgd", "train__lr": 1, "train__clip": 0}
ONE_STEP |= {"data__micro_tokens": 96, "train__microbatches": 4}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_a_step_equals_the_reference(llama, data, rows, out, ranks, precision, tolerance):
    outcome = train(ranks, llama, data, out, model__precision=precision, **ONE_STEP).succeeded()
    loss, gradients = Reference(llama).gradients(rows)
    before, after = weights(llama), weights(out / "model")
    assert_close({name: before[name] - after[name] for name in before}, gradients, tolerance)
    assert metrics(out)[0]["loss"] == pytest.approx(loss, rel=tolerance / 10)
    assert "failed its trial" not in outcome.output


def test_compiled_layers_give_the_reference_step(llama, data, rows, out):
    keys = {"model__compile": "always", "data__micro_tokens": 32, "train__microbatches": 14}
    assert "Compiling" in train(2, llama, data, out, timeout=400, **ONE_STEP | keys).succeeded().output
    before, after = weights(llama), weights(out / "model")
    gradients = Reference(llama).gradients(rows)[1]
    assert_close({name: before[name] - after[name] for name in before}, gradients, 1e-3)


@pytest.mark.parametrize(("heads", "shared_heads", "width"), [(9, 3, 64), (32, 8, 128), (4, 4, 8)])
def test_flash_attention_passes_its_trial(heads, shared_heads, width):
    assert flash.proves_right(torch.device("cuda", 0), torch.bfloat16, heads, shared_heads, width)


def test_a_stopped_run_resumes_bit_for_bit(job, tmp_path, out):
    keys = {"device": "cuda", "train__deterministic": True, "model__precision": "bf16"}
    job.run(tmp_path / "whole", **keys).succeeded()
    job.run(out, faults.at_step(5, faults.send()), **keys).stopped()
    job.run(out, **keys).succeeded()
    assert runs.figures(out) == runs.figures(tmp_path / "whole")


def test_scores_embeddings_and_replies_equal_the_reference(llama, data, rows, tmp_path):
    for task in ("score", "embed", "generate"):
        keys = {"infer__max_new_tokens": 6} if task == "generate" else {}
        infer(2, llama, data, tmp_path / task, device="cuda", infer__task=task, **keys).succeeded()
    reference = Reference(llama)
    results = (read_lines(tmp_path / task / "results.jsonl") for task in ("score", "embed", "generate"))
    for row, score, embedding, reply in zip(rows, *results, strict=True):
        assert score["logprob"] == pytest.approx(reference.logprobs(row).sum().item(), rel=1e-3)
        wanted = reference.embed(row["prompt"] + row["completion"], "mean")
        assert embedding["embedding"] == pytest.approx(wanted.tolist(), abs=1e-3)
        assert reply["generated"] == reference.generate(reference.tokenizer(row["prompt"]).input_ids, 6)[0]
