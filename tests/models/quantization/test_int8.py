"""model.quantize=int8, against the plain model with the same rounding written out, and with none."""

import os
import subprocess
import sys

import pytest
import scipy.linalg
import tiny
import torch
from ranks import infer, metrics, read_lines, train
from reference import Reference, relative_error, weights
from steps import ONE_STEP
from torch import nn

from stagerun.models.kernels.inference import native, prepacked
from stagerun.models.quantization import holding, int8

slow = pytest.mark.slow
INT8 = {"model__quantize": "int8"}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 264}


def rounded(rows):
    """With a gradient that passes straight through."""
    size = min(64, rows.shape[-1] & -rows.shape[-1])
    matrix = torch.tensor(scipy.linalg.hadamard(size) / size**0.5, dtype=torch.float32)
    blocks = rows.unflatten(-1, (-1, size)) @ matrix
    scale = blocks.abs().amax((-2, -1), keepdim=True) / 127
    return rows + (((blocks / scale).round() * scale @ matrix).flatten(-2) - rows).detach()


def layer(inputs, outputs, dtype, packs):
    torch.manual_seed(0)
    module = nn.Linear(inputs, outputs).to(dtype).requires_grad_(False)
    weight = module.weight.float()
    holding.hold(module, "weight", int8.to_int8(weight, weight.device, rotates=True), dtype)
    if packs:
        prepacked.lay_out_int8(module)
    return module, weight


def with_outliers(*shape):
    rows = torch.randn(*shape, generator=torch.Generator().manual_seed(1))
    rows[..., 5] *= 40
    return rows


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 40), (96, 24), (35, 7)])
def test_a_product_is_near_the_plain_one_and_ignores_its_batch(
    monkeypatch, inputs, outputs, dtype, packs, has_compiler
):
    if not has_compiler:
        monkeypatch.setattr(native, "library", lambda: None)
    module, weight = layer(inputs, outputs, dtype, packs)
    rows = with_outliers(1, 19, inputs).to(dtype)
    output = module(rows)
    assert output.dtype == dtype and relative_error(output, rows.float() @ weight.T + module.bias) < 0.04
    assert relative_error(module.weight + 0, rounded(weight)) < 0.005
    rows[0, 1, 2], rows[0, 2] = torch.nan, 0
    again = module(rows)
    torch.testing.assert_close(again[0, 3:], output[0, 3:], rtol=0, atol=0)
    assert again[0, 1].isnan().all() and relative_error(again[0, 2], module.bias) < 1e-6
    assert module(rows[:, :0]).shape == (1, 0, outputs)


def test_the_rotation_is_what_keeps_outliers_harmless():
    module, weight = layer(576, 40, torch.float32, packs=True)
    rows = with_outliers(19, 576)
    scale = rows.abs().amax(1, keepdim=True) / 127
    unrotated = relative_error((rows / scale).round() * scale @ weight.T, rows @ weight.T)
    assert relative_error(module(rows) - module.bias, rows @ weight.T) < 0.6 * unrotated


@pytest.mark.parametrize("inputs", [64, 576])
def test_the_kernel_rounds_as_torch_does(monkeypatch, inputs):
    rows = with_outliers(40, inputs)
    ours = int8.quantized_rows(rows, 127, 128)
    monkeypatch.setattr(native, "library", lambda: None)
    plain = int8.quantized_rows(rows, 127, 128)
    assert (ours[0] != plain[0]).float().mean() < 1e-3 and (ours[0].int() - plain[0]).abs().max() <= 1
    torch.testing.assert_close(ours[1], plain[1])


@pytest.mark.parametrize("has_product", [True, False])
def test_the_gradient_passes_through_the_rounding(monkeypatch, has_product):
    monkeypatch.setattr(int8, "_has_product", lambda *_: has_product)
    module, weight = layer(128, 40, torch.float32, packs=False)
    rows, gradient = with_outliers(9, 128).requires_grad_(), torch.randn(9, 40)
    (output := module(rows)).backward(gradient)
    assert relative_error(rows.grad, gradient @ rounded(weight)) < 1e-3
    expected = (rounded(rows) if has_product else rows) @ rounded(weight).T + module.bias
    assert relative_error(output, expected) < 1e-3


@slow
def test_a_cpu_without_vnni_does_not_overflow():
    test = f"{__file__}::test_a_product_is_near_the_plain_one_and_ignores_its_batch"
    words = [sys.executable, "-m", "pytest", "-q", test, "-k", "dtype0-True-True"]
    subprocess.run(words, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 2, {}),
        pytest.param("llama", 2, {"parallel__pp": 1, "parallel__shard": True}, marks=slow),
        pytest.param("gemma3_text", 1, {"model__precision": "bf16"}, marks=slow),
        pytest.param("gpt2", 1, {}, marks=slow),
        pytest.param("qwen3_moe", 1, {}, marks=slow),
    ],
)
def test_scores_and_completions_stay_near_the_plain_models(tmp_path, rows, data, out, family, ranks, keys):
    model = tiny.save_model(tmp_path / "model", family, torch.bfloat16, **SIZES)
    reference, keys = Reference(model), INT8 | keys | {"infer__token_logprobs": True}
    infer(ranks, model, data, out, **keys).succeeded()
    ours = torch.tensor([it for line in read_lines(out / "results.jsonl") for it in line["token_logprobs"]])
    assert 1e-4 < (ours - torch.cat([reference.logprobs(row) for row in rows])).abs().mean() < 0.03
    infer(
        ranks, model, data, tmp_path / "new", **keys, infer__task="generate", infer__max_new_tokens=5
    ).succeeded()
    for row, line in zip(rows, read_lines(tmp_path / "new/results.jsonl"), strict=True):
        wanted = reference.reply_logprobs(reference.tokenizer(row["prompt"]).input_ids, line["token_ids"])
        assert line["token_logprobs"] == pytest.approx(wanted, abs=0.1)


def test_lora_follows_the_plain_gradient_and_merges_into_the_rounded_weights(tmp_path, rows, data, out):
    model = tiny.save_model(tmp_path / "model", **SIZES)
    keys = ONE_STEP | {"train__lr": 1, "model__lora__rank": 4, "model__lora__merge": True}
    train(1, model, data, tmp_path / "plain", **keys).succeeded()
    train(2, model, data, out, **keys | INT8).succeeded()
    [plain], [ours] = metrics(tmp_path / "plain"), metrics(out)
    assert plain["loss"] != ours["loss"] == pytest.approx(plain["loss"], rel=2e-3)
    start, wanted, merged = (weights(it) for it in (model, tmp_path / "plain/merged", out / "merged"))
    for name in (it for it in start if it.endswith("proj.weight")):
        assert relative_error(merged[name] - rounded(start[name]), wanted[name] - start[name]) < 0.1
    assert 'model.quantize="int8"' in infer(1, out / "model", data, tmp_path / "scores").succeeded().output


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="This CPU has no bf16 units.")
def test_a_prepacked_bf16_layer_equals_the_plain_one():
    from stagerun.models.kernels.fast_linear import use_fast_linears

    module, rows = nn.Linear(96, 72).bfloat16().requires_grad_(False), torch.randn(1, 5, 96).bfloat16()
    weight, wanted = module.weight.data.clone(), module(rows)
    use_fast_linears(module)
    prepacked.lay_out_bf16(module)
    assert isinstance(module, prepacked.Bf16Linear) and torch.equal(module.weight, weight)
    torch.testing.assert_close(module(rows), wanted)
