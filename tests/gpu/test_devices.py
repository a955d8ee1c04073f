"""No tensor is on the wrong device. `test_nccl_jobs.py` adds the schedules, scoring and generation."""

import functools

import families
import faults
import pytest
import quantized_files
import runs
import stand_in_device
import tiny
import torch
from ranks import metrics, on_ranks, read_lines
from reference import Reference
from stand_in_device import MIXED
from stand_in_jobs import checked, run
from steps import ONE_STEP, assert_reference_step

SHARDED = {"parallel__pp": 1, "parallel__shard": True}


@pytest.fixture(scope="module")
def rows():
    """Few, since each operation on the stand-in device goes through Python."""
    return tiny.rows(5)


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("small"), num_hidden_layers=2, tie_word_embeddings=True)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v4"])
def test_windows_caps_sinks_and_experts_give_the_reference_step(tmp_path, rows, data, out, family):
    model = tiny.save_model(tmp_path / "model", family)
    # The reference has no indexer's loss.
    keys = {"train__indexer_loss": 0} if family == "deepseek_v4" else {}
    checked("train", 1, model, data, out, **ONE_STEP | keys)
    assert_reference_step(model, rows, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pack"),
    [
        ("gpt_oss", quantized_files.mxfp4),
        ("glm_moe_dsa", functools.partial(quantized_files.fp8, block=(24, 24), by_hand=True)),
        ("qwen3_moe", functools.partial(quantized_files.gptq, desc_act=True)),
        ("qwen3_5", None),
        ("gemma4", None),
        ("llama4", None),
    ],
)
def test_published_models_train_an_adapter_and_generate_on_two_stages(
    tmp_path, rows, data, out, family, pack
):
    model = plain = families.save(tmp_path / "full", family)
    if pack:
        model, plain = pack(model, tmp_path)
    reference = Reference(plain)
    checked("train", 2, model, data, out, **ONE_STEP, model__lora__rank=2, model__lora__targets="all")
    assert metrics(out)[0]["loss"] == pytest.approx(reference.loss(rows).item(), rel=1e-5)
    checked("infer", 2, model, data, tmp_path / "text", infer__task="generate", infer__max_new_tokens=3)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 3)[0] for row in rows]
    assert [line["generated"] for line in read_lines(tmp_path / "text/results.jsonl")] == expected


@pytest.mark.slow
def test_a_sharded_adapter_trains_in_bf16_with_recomputation(small, rows, data, out):
    keys = {"model__lora__rank": 2, "model__precision": "bf16", "parallel__recompute": True}
    checked("train", 2, small, data, out, **ONE_STEP | SHARDED | keys | {"train__steps": 2, "train__lr": 1})
    first, second = (line["loss"] for line in metrics(out))
    assert first == pytest.approx(Reference(small).loss(rows).item(), rel=1e-2) and second < first


@pytest.mark.parametrize("keys", [{}, SHARDED], ids=["pipeline", "fsdp"])
def test_ranks_that_share_a_device_need_only_gloo(small, rows, data, out, keys):
    outcome, _ = run("train", 2, small, data, out, own_gpu=False, **ONE_STEP | keys)
    outcome.succeeded()
    assert_reference_step(small, rows, out)


@pytest.mark.slow
def test_a_pipeline_with_dropout_stops_and_resumes_as_shards(gpt2, tmp_path, out):
    job = runs.Job(gpt2, tmp_path)
    # Both attempts also save in the background.
    job.keys = {"data__micro_tokens": 48, "train__microbatches": 2, "train__steps": 4, "checkpoint__every": 1}
    run("train", 2, gpt2, job.data, out, faults.at_step(2, faults.send()), **job.keys)[0].stopped()
    checked("train", 2, gpt2, job.data, out, **job.keys | SHARDED)
    job.assert_equal_to_rounding(out)


def test_embeddings_equal_the_reference(small, rows, data, out):
    checked("infer", 1, small, data, out, infer__task="embed")
    reference = Reference(small)
    for row, result in zip(rows, read_lines(out / "results.jsonl"), strict=True):
        expected = reference.embed(row["prompt"] + row["completion"], "mean")
        assert result["embedding"] == pytest.approx(expected.tolist(), abs=1e-4)


def _ignore_the_device():
    """As if `.to(device)` were missing wherever integers go to the model."""
    to = torch.Tensor.to
    torch.Tensor.to = lambda it, *args, **kwargs: (
        it
        if it.dtype == torch.long and args and isinstance(args[0], torch.device)
        else to(it, *args, **kwargs)
    )


def test_tokens_that_are_left_on_the_cpu_fail_the_job(small, data, out):
    outcome, _ = run("train", 1, small, data, out, _ignore_the_device, train__steps=1)
    assert outcome.statuses == [1] and MIXED in outcome.output, outcome.output


def _mix_devices():
    there, here = torch.ones(2, 2, device=stand_in_device.install()), torch.ones(2, 2)
    index = torch.tensor([1])
    for refused in (
        lambda: there + here,
        lambda: here @ there,
        lambda: torch.cat([there, here]),
        lambda: torch.stack([there.sum(), here.sum()]),
        lambda: here[index.to(there.device)],
        lambda: there.index_select(0, index),
        lambda: torch.nn.functional.embedding(index, there),
        lambda: here.sum().add_(there.sum()),
    ):
        with pytest.raises(RuntimeError, match=MIXED):
            refused()
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()
    there[0].copy_(3 * here[0])
    assert (there * here.sum()).tolist() == [[12, 12], [4, 4]] and there[index].device == there.device
    there.cpu().zero_()
    assert there.sum().item() == 8


def test_the_device_mixes_with_the_cpu_only_where_cuda_does():
    on_ranks(1, _mix_devices).succeeded()
