"""LoRA and NF4: what is saved, what is exported, and who can open it."""

import importlib
import re
import shutil
import sys
from unittest import mock

import families
import published
import pytest
import tiny
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from faults import at_step, on_call, send
from peft import LoraConfig, PeftModel, get_peft_model
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, load, weights
from runs import figures
from safetensors.torch import load_file
from steps import ONE_BATCH
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from stagerun.cli.main import main as stagerun
from stagerun.store.checkpoints.format import Checkpoint

LORA = ONE_BATCH | {"model__lora__rank": 3, "train__steps": 3, "train__lr": 3e-2}
SHARDED = {"parallel__pp": 2, "parallel__shard": True}


def with_adapter(model, adapter, reference=None):
    reference = reference or Reference(model)
    reference.model = PeftModel.from_pretrained(reference.model, adapter)
    return reference


def assert_scores(reference, rows, out):
    expected = [reference.logprobs(row).sum().item() for row in rows]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", "q_proj, down_proj"), ("gpt2", ""), ("qwen3_moe", "")]
)
def test_plain_peft_opens_a_sharded_runs_adapter_and_the_merged_model_agrees(
    tmp_path, rows, data, out, family, targets
):
    model = tiny.save_model(tmp_path / "model", family)
    keys = (
        LORA
        | SHARDED
        | {"model__lora__targets": targets, "model__lora__alpha": 5, "model__lora__merge": True}
    )
    train(4, model, data, out, **keys, data__eval_path=data).succeeded()
    adapted = with_adapter(model, out / "model")
    assert adapted.loss(rows).item() == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)
    assert metrics(out)[-1]["eval_loss"] < metrics(out)[0]["loss"] - 0.01
    assert all(".lora_" in name for name in Checkpoint(out / "checkpoints/step-3").meta_tensors(""))
    infer(3, out / "model", data, tmp_path / "scores").succeeded()
    assert_scores(adapted, rows, tmp_path / "scores")

    merged = {
        name: parameter.detach() for name, parameter in adapted.model.merge_and_unload().named_parameters()
    }
    assert_close(weights(out / "merged"), merged, tolerance=1e-6)
    stagerun(["export", str(out), str(tmp_path / "merged"), "--merge"])
    assert_close(weights(tmp_path / "merged"), merged, tolerance=1e-6)
    stagerun(["export", str(out), str(tmp_path / "adapter")])
    opened = Reference(model)
    opened.model = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert opened.loss(rows).item() == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_an_adapter_with_dropout_resumes_exactly_and_on_another_layout(job, tmp_path, out):
    keys = {"model__lora__rank": 2, "model__lora__dropout": 0.3, "train__steps": 6}
    job.run(tmp_path / "unbroken", **keys).succeeded()
    job.run(out, at_step(1, send()), **keys).stopped()
    job.run(out, at_step(3, send()), **keys).stopped()
    assert figures(out) == figures(tmp_path / "unbroken")[:3]
    job.run(out, **keys | {"model__lora__rank": 4}).refused("model.lora.rank was 2")
    job.run(out, count=4, parallel__recompute=True, **keys | SHARDED).succeeded()
    ours, theirs = (
        load_file(run / "model/adapter_model.safetensors") for run in (out, tmp_path / "unbroken")
    )
    assert_close(ours, theirs, tolerance=1e-3)


def round_to_nf4(weight):
    weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")))


def rounded_to_nf4(model):
    reference = Reference(model)
    for name, module in reference.model.named_modules():
        if (
            type(module) in (torch.nn.Linear, Conv1D)
            and re.search(r"\.(layers|h)\.", name)
            and "vis" not in name
        ):
            round_to_nf4(module.weight.data.T if isinstance(module, Conv1D) else module.weight.data)
    return reference


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 2, {}),
        pytest.param("gpt2", 4, SHARDED | {"parallel__recompute": True}, marks=pytest.mark.slow),
    ],
)
def test_nf4_trains_and_scores_as_its_dequantized_model(tmp_path, rows, data, out, family, ranks, keys):
    model = tiny.save_model(tmp_path / "model", family)
    keys = LORA | keys | {"model__quantize": "nf4", "train__steps": 1, "model__lora__merge": True}
    train(ranks, model, data, out, **keys, data__eval_path=data).succeeded()
    stagerun(["export", "--merge", str(out), str(tmp_path / "of-checkpoint")])
    stagerun(["export", "--merge", str(out / "model"), str(tmp_path / "of-folder")])
    for merged in (out / "merged", tmp_path / "of-checkpoint", tmp_path / "of-folder"):
        assert Reference(merged).loss(rows).item() == pytest.approx(metrics(out)[0]["eval_loss"], rel=1e-5)
    start = rounded_to_nf4(model)
    assert metrics(out)[0]["loss"] == pytest.approx(start.loss(rows).item(), rel=1e-5)
    assert metrics(out)[0]["loss"] != pytest.approx(Reference(model).loss(rows).item(), rel=1e-5)

    adapted = with_adapter(model, out / "model", start)
    assert metrics(out)[0]["eval_loss"] == pytest.approx(adapted.loss(rows).item(), rel=1e-5)
    infer(2, out / "model", data, tmp_path / "scores", model__quantize="nf4").succeeded()
    assert_scores(adapted, rows, tmp_path / "scores")

    # The first step leaves A as it was drawn, so zeroing B gives the adapter that it started from.
    second = [p.requires_grad_() for name, p in adapted.model.named_parameters() if ".lora_B." in name]
    torch._foreach_zero_([parameter.data for parameter in second])
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(adapted.loss(rows), second)]).norm().item()
    assert metrics(out)[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def _import_bitsandbytes_as_with_bf16_units():
    """The ranks start with it imported, so its CPU module runs again. That warns only on such a CPU."""
    from bitsandbytes.backends.cpu import ops

    with (
        mock.patch("bitsandbytes.functional.has_avx512bf16", lambda: True),
        mock.patch("bitsandbytes._ops.register_kernel", lambda *_: lambda kernel: kernel),
        mock.patch.dict(sys.modules, kernels=None),
    ):
        importlib.reload(ops)
    assert ops.gemm_4bit_forward_kernel is None
    ops.logger.warning("Any other warning.")


def test_plain_lora_prints_no_warning_about_4_bit_kernels(llama, data, out):
    before = on_call("stagerun.store.model.save_adapter", _import_bitsandbytes_as_with_bf16_units)
    output = train(1, llama, data, out, before=before, model__lora__rank=2, train__steps=1).succeeded().output
    assert "gemm_4bit" not in output and "Any other warning." in output


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "stacks", [["down_proj"], pytest.param(["down_proj", "gate_up_proj"], marks=pytest.mark.slow)]
)
def test_an_adapter_of_experts_that_peft_made_is_scored(tmp_path, rows, data, out, family, stacks):
    model = tiny.save_model(tmp_path / "model", family)
    options = {"target_modules": ["v_proj"], "target_parameters": [f"mlp.experts.{it}" for it in stacks]}
    options |= {"rank_pattern": {"experts.down_proj": 3}, "use_rslora": True, "init_lora_weights": False}
    get_peft_model(load(model), LoraConfig(**options)).save_pretrained(tmp_path / "adapter")
    infer(2, tmp_path / "adapter", data, out).succeeded()
    assert_scores(with_adapter(model, tmp_path / "adapter"), rows, out)


@pytest.mark.slow
@pytest.mark.parametrize(("targets", "stacks"), [("", 0), ("experts", 6), ("experts.down_proj,o_proj", 3)])
def test_experts_are_adapted_only_when_named_and_peft_finds_no_more(
    tmp_path, rows, data, out, targets, stacks
):
    model = families.save(tmp_path / "model", "deepseek_v3")
    keys = LORA | {"model__lora__targets": targets, "model__lora__dropout": 0.1, "data__eval_path": data}
    output = train(2, model, data, out, **keys).succeeded().output
    assert (f"{stacks} stacks of experts" if stacks else "model.lora.targets=all adds those") in output
    adapted = published.with_adapter(model, out / "model")
    assert adapted.loss(rows).item() == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "check", "ranks", "keys"),
    [
        ("qwen3_moe", "scores", 2, {}),
        ("qwen3_moe", "greedy_text", 2, {}),
        ("gpt_oss", "lora_step", 4, SHARDED),
        ("qwen3_vl_moe", "lora_step", 2, {}),
        ("llama4", "lora_step", 2, {}),
    ],
)
def test_nf4_holds_stacked_experts_too(tmp_path, rows, data, out, family, check, ranks, keys):
    model = families.save(tmp_path / "model", family)
    rounded = rounded_to_nf4(model).model
    for name, stack in rounded.named_parameters():
        for matrix in stack.data if stack.ndim == 3 and ".experts." in name else ():
            round_to_nf4(matrix.T if family in ("gpt_oss", "llama4") else matrix)
    rounded.save_pretrained(plain := shutil.copytree(model, tmp_path / "plain"))
    getattr(published, f"assert_{check}")(model, plain, rows, data, out, ranks, model__quantize="nf4", **keys)


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("qwen3_moe", "q_proj,gate_proj", "name experts in its place"),
        ("qwen3_moe", "expert", "Did you mean 'experts'"),
        ("llama", "experts", "has no stacked experts"),
    ],
)
def test_an_unknown_target_gets_a_hint(tmp_path, family, targets, message):
    tiny.config(family).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=message):
        stagerun(["plan", "--model", str(tmp_path), "model.lora.rank=2", f"model.lora.targets={targets}"])
