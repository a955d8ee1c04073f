"""Quantized checkpoints stay small, and give the answers of the weights that they stand for."""

import functools
import json
import shutil

import awq_files
import families
import published
import pytest
import quantized_files as files
import tiny
import torch
from families import rewrite
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, load, relative_error, weights
from safetensors.torch import load_file
from steps import ONE_STEP, assert_reference_scores, assert_reference_step

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.quantization import holding
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.loading.fill import filled_units, packed_from_source
from stagerun.models.weights.loading.own_experts import OwnExperts
from stagerun.models.weights.names import Origin
from stagerun.models.weights.source import ModelSource

SHARDED = {"parallel__pp": 2, "parallel__shard": True}
INT4 = {"form": "pack-quantized", "num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FLOAT8 = {"form": "float-quantized", "num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}
ODD = {"intermediate_size": 40}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
# A family, its changes, what packs it, and the settings for that.
CHECKPOINTS = {
    "fp8 blocks": ("deepseek_v3", {}, files.fp8, {"block": (8, 16)}),
    "fp8 uneven blocks": ("deepseek_v3", ODD, files.fp8, {"block": (24, 24), "by_hand": True}),
    "fp8 per tensor": ("mistral3", {}, files.fp8, {"block": None, "activation_scheme": "static"}),
    "fp8 stacked": ("qwen3_vl_moe", {}, files.fp8, {"block": (16, 24), "by_hand": True}),
    "fp8 sparse attention": ("deepseek_v32", {}, files.fp8, {"block": (8, 16)}),
    "fp8 hybrid": ("qwen3_next", {}, files.fp8, {"block": (16, 16), "by_hand": True}),
    "fp8 with fp4 experts": ("deepseek_v4", {"moe_intermediate_size": 32}, files.deepseek_v4, {}),
    "fbgemm": (
        "qwen3",
        {},
        files.fp8,
        {"block": (1, -1), "ending": "_scale", "by_hand": True, "quant_method": "fbgemm_fp8"},
    ),
    "modelopt fp8": ("qwen3", {}, files.modelopt, {"algorithm": "FP8", "in_config": False}),
    "modelopt nvfp4": ("qwen3_moe", {}, files.modelopt, {"algorithm": "NVFP4"}),
    "fp8 with nvfp4 experts": (
        "deepseek_v4",
        {"moe_intermediate_size": 32},
        files.modelopt,
        {"algorithm": "NVFP4", "experts_only": True},
    ),
    "mxfp4": ("gpt_oss", {}, files.mxfp4, {}),
    "gptq": ("qwen3_moe", {}, files.gptq, {}),
    "gptq act order": ("qwen3_moe", {}, files.gptq, {"desc_act": True}),
    "gptq uneven groups": (
        "qwen3",
        {"intermediate_size": 96},
        files.gptq,
        {"group": 64, "bits": 8, "desc_act": True},
    ),
    "gptq v2": ("qwen3", {}, files.gptq, {"version": 2, "bits": 2, "group": -1}),
    "compressed int4": ("kimi_k25", {}, files.compressed, INT4 | {"only": ".experts."}),
    "compressed zero points": ("qwen3", {}, files.compressed, INT4 | {"symmetric": False}),
    "compressed packed int8": (
        "qwen3",
        {"intermediate_size": 42},
        files.compressed,
        {"form": "pack-quantized", "num_bits": 8, "strategy": "channel"},
    ),
    "compressed int8": ("qwen3", {}, files.compressed, {"form": "int-quantized", "strategy": "channel"}),
    "compressed fp8 channels": ("qwen3_moe", {}, files.compressed, FLOAT8 | {"strategy": "channel"}),
    "compressed fp8 tensor": ("qwen3", {}, files.compressed, FLOAT8 | {"strategy": "tensor"}),
    "compressed fp8 uneven blocks": (
        "qwen3",
        ODD,
        files.compressed,
        FLOAT8 | {"strategy": "block", "block_structure": [24, 24]},
    ),
    "compressed nvfp4": (
        "qwen3",
        {},
        files.compressed,
        FLOAT4
        | {
            "form": "nvfp4-pack-quantized",
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": files.FP8,
        },
    ),
    "compressed mxfp4": (
        "qwen3",
        {},
        files.compressed,
        FLOAT4
        | {"form": "mxfp4-pack-quantized", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    ),
    "compressed mxfp8": (
        "qwen3",
        {},
        files.compressed,
        FLOAT8
        | {"form": "mxfp8-quantized", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    ),
    "compressed int2": ("qwen3", {}, files.compressed, INT4 | {"num_bits": 2}),
    "compressed llama4": ("llama4", {}, files.llama4_fp8, {}),
    "bitsandbytes": ("qwen3", {"hidden_size": 64, "intermediate_size": 80}, files.bitsandbytes, {}),
    "bitsandbytes fp4": ("gpt2", {}, files.bitsandbytes, {"kind": "fp4", "nested": False}),
    "awq": ("qwen3", {"num_key_value_heads": 4}, awq_files.save, {"group": 32}),
    "awq experts": ("qwen3_moe", {}, awq_files.save, {"group": 16}),
    "awq scaled activation": (
        "gpt_neox",
        {"intermediate_size": 64},
        awq_files.save,
        {"group": -1, "act_scales": {"dense_4h_to_h": "act"}},
    ),
}
CHECKS = ("scores", "greedy_text", "lora_step")
ONE_OF_EACH = ("fp8 blocks", "mxfp4", "gptq act order", "compressed zero points", "bitsandbytes", "awq")
ONE_OF_EACH += ("fp8 with nvfp4 experts",)
QUICK = {("fp8 uneven blocks", "scores"), ("mxfp4", "lora_step"), ("gptq act order", "greedy_text")}


def make(folder, family, changes, pack, options):
    known = family in families.TEXT_MODELS or family in families.WRAPPERS
    return pack(
        (families.save if known else tiny.save_model)(folder / "full", family, **changes), folder, **options
    )


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: make(tmp_path_factory.mktemp("quantized"), *CHECKPOINTS[name]))


def rank_model(folder, dtype=torch.float32, cut=None, own=0):
    source = ModelSource(str(folder))
    skeleton = Skeleton(source.config, dtype, Route())
    stage = TransformersRankModel(
        skeleton, cut or [range(len(skeleton.layers))], [own], torch.device("cpu"), 8
    )
    for _ in filled_units(stage, packed_from_source(source, None), None):
        pass
    return stage


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ONE_OF_EACH else pytest.mark.slow) for name in CHECKPOINTS],
)
def test_each_quantized_weight_stays_packed_and_unpacks_to_the_reference(checkpoint, name):
    folder, plain = checkpoint(name)
    stage, before = rank_model(folder), weights(folder.parent / "full")
    layers = stage.skeleton.layers_name
    changed = {
        key.partition(".layers." if ".layers." in key else ".h.")[2]: weight
        for key, weight in weights(plain).items()
        if not torch.equal(weight, before[key])
    }
    held = {
        f"{path}.{leaf}": getattr(module, leaf)
        for path, module in stage.model.get_submodule(layers).named_modules()
        for leaf in getattr(module, "held", ())
    }
    assert held
    assert_close(held, changed, 1e-6)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        pytest.param(name, check, marks=() if (name, check) in QUICK else pytest.mark.slow)
        for number, name in enumerate(CHECKPOINTS)
        for check in CHECKS
        # The test above unpacks every form, so the variants of a format take the checks in turn.
        if name in ONE_OF_EACH or (name, check) in QUICK or check == CHECKS[number % len(CHECKS)]
    ],
)
def test_on_two_stages_it_equals_its_dequantized_model(checkpoint, rows, data, out, name, check):
    getattr(published, f"assert_{check}")(*checkpoint(name), rows, data, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fp8 blocks", "fp8 stacked", "mxfp4", "gptq act order", "compressed llama4"]
)
def test_its_experts_can_be_divided(checkpoint, rows, data, tmp_path, out, name):
    folder, plain = checkpoint(name)
    infer(2, folder, data, out, parallel__ep=2, parallel__pp=1).succeeded()
    assert_reference_scores(plain, rows, out)
    if name == "mxfp4":
        train(2, folder, data, tmp_path / "tuned", **ONE_STEP, parallel__ep=2).succeeded()
        assert_reference_step(plain, rows, tmp_path / "tuned")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "claimed"), [("mxfp4", 8), ("compressed llama4", 2)])
def test_divided_experts_must_be_as_many_as_the_config_says(checkpoint, name, claimed):
    stacks = ModelSource(str(checkpoint(name)[0])).tensors
    key = next(it for it in stacks if it.endswith("experts.down_proj"))
    with pytest.raises(JobError, match=f"as {claimed} experts|4 experts, not {claimed}"):
        OwnExperts(tensors := dict(stacks)).narrow(
            key, Origin(keys={None: [key]}), slice(0, claimed // 2), claimed
        )
        tensors[key].packed()


@pytest.mark.slow
def test_its_adapter_merges_into_the_original_unless_that_has_another_config(checkpoint, data, tmp_path, out):
    folder, plain = checkpoint("awq")
    train(1, folder, data, out, train__steps=1, model__lora__rank=2).succeeded()
    base = shutil.copytree(plain, tmp_path / "base")
    merge = ["export", "--merge", "--model", str(base), str(out / "model")]
    stagerun([*merge, str(tmp_path / "merged")])
    assert weights(tmp_path / "merged").keys() == weights(base).keys()
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    with pytest.raises(SystemExit, match="its config has hidden_act=relu"):
        stagerun([*merge, str(tmp_path / "other")])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mxfp4", "gptq act order", "fp8 with fp4 experts", "awq scaled activation"])
def test_sharded_it_trains_an_adapter_that_merges_into_the_dequantized_model(
    checkpoint, rows, data, out, name
):
    folder, plain = checkpoint(name)
    keys = SHARDED | {"parallel__recompute": name == "mxfp4", "model__lora__merge": True}
    published.assert_lora_step(folder, plain, rows, data, out, 4, **keys)
    merged = published.with_adapter(plain, out / "model").model.merge_and_unload()
    assert_close(weights(out / "merged"), {name: it.detach() for name, it in merged.named_parameters()}, 1e-5)


@pytest.mark.parametrize(
    "name",
    ["mxfp4", *(pytest.param(it, marks=pytest.mark.slow) for it in ("compressed int4", "compressed llama4"))],
)
def test_a_full_fine_tune_dequantizes_and_exports_a_plain_model(checkpoint, rows, data, out, name):
    folder, plain = checkpoint(name)
    assert "dequantized to train" in train(2, folder, data, out, **ONE_STEP).succeeded().output
    assert "quantization_config" not in (out / "model/config.json").read_text()
    assert_reference_step(plain, rows, out)


@pytest.mark.parametrize(
    ("family", "check", "ranks", "keys"),
    [
        ("qwen3", "lora_step", 1, {}),
        pytest.param("qwen3", "lora_step", 4, SHARDED, marks=pytest.mark.slow),
        pytest.param("llama4", "greedy_text", 2, {}, marks=pytest.mark.slow),
        pytest.param("nemotron_h", "scores", 2, {}, marks=pytest.mark.slow),
    ],
)
def test_in_fp32_its_plain_matrices_stay_in_16_bits_and_lose_nothing(
    tmp_path, rows, data, out, family, check, ranks, keys
):
    changes = {"dtype": torch.bfloat16, "tie_word_embeddings": family == "qwen3"}
    folder, plain = make(
        tmp_path, family, changes, files.compressed, INT4 | {"only": ".o_proj", "by_hand": True}
    )
    assert not any(
        it.ndim == 2 and it.is_floating_point() and len(it) > 8 for it in rank_model(folder).parameters()
    )
    getattr(published, f"assert_{check}")(folder, plain, rows, data, out, ranks, **keys)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mxfp4", "fp8 per tensor"])
def test_nf4_takes_what_is_plain_or_in_8_bits(checkpoint, rows, data, tmp_path, out, name):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def rounded(key, weight):
        is_linear = key.endswith("_proj.weight") and "vision" not in key
        return {key: dequantize_4bit(*quantize_4bit(weight, quant_type="nf4")) if is_linear else weight}

    folder, plain = checkpoint(name)
    rewrite(plain := shutil.copytree(plain, tmp_path / "plain"), rounded)
    published.assert_scores(folder, plain, rows, data, out, model__quantize="nf4")


@pytest.mark.parametrize("name", ["awq", "fp8 blocks"])
def test_a_rank_reads_only_its_own_layers_and_the_backward_pass_keeps_no_weight(
    checkpoint, monkeypatch, name
):
    read, usual = [], StoredTensor.__getitem__
    folder = checkpoint(name)[0]
    monkeypatch.setattr(
        StoredTensor, "__getitem__", lambda it, index: read.append(it.key) or usual(it, index)
    )
    layer = (
        rank_model(folder, cut=[range(1), range(1, 2), range(2, 4)], own=1).layers[1].requires_grad_(False)
    )
    assert read and all(".layers.1." in key for key in read) and len(read) == len(set(read))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it.numel()) or it, lambda it: it):
        layer.mlp(torch.ones(1, 3, 32, requires_grad=True))
    assert 0 < max(kept) < 32 * 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pack", "options"),
    [
        ("qwen3_moe", files.fp8, {"block": (128, 128), "by_hand": True}),
        ("gpt_oss", files.mxfp4, {}),
        ("qwen3", files.gptq, {"group": 128}),
        ("qwen3", files.compressed, INT4 | {"by_hand": True}),
        ("qwen3", files.bitsandbytes, {}),
        ("qwen3_moe", files.bitsandbytes, {}),
    ],
)
def test_it_is_held_in_about_its_size_on_disk_and_plan_knows_that(
    tmp_path, capsys, monkeypatch, family, pack, options
):
    sizes = WIDE | ({"moe_intermediate_size": 128} if family == "qwen3_moe" else {})
    folder = make(tmp_path, family, sizes | {"dtype": torch.bfloat16}, pack, options)[0]
    stored = load_file(folder / "model.safetensors")
    held = sum(it.nbytes for it in rank_model(folder, torch.bfloat16).parameters())
    assert held < 1.1 * sum(it.nbytes for it in stored.values())
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("stagerun.cli.plan.GB", 2**10)
    stagerun(["plan", "--infer", "-j", "1", "--model", str(folder), "model.precision=bf16"])
    [line] = [line for line in capsys.readouterr().out.splitlines() if "embedding" in line]
    assert float(line.split()[2]) * 2**10 == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize("name", ["awq", "compressed zero points"])
def test_the_cpu_kernel_computes_the_same(checkpoint, name):
    folder, plain = checkpoint(name)
    layer = rank_model(folder, torch.bfloat16).layers[0]
    holding.use_cpu_kernel(layer)
    assert not any(it.ndim > 1 for it in layer.parameters())
    for path in ("self_attn.k_proj", "mlp.down_proj"):
        ours, theirs = layer.get_submodule(path), load(plain).model.layers[0].get_submodule(path)
        input = torch.randn(1, 5, theirs.in_features)
        assert relative_error(ours(input.bfloat16()).float(), theirs(input)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "mxfp4", "fp8 sparse attention", "fp8 hybrid"])
def test_in_bf16_it_starts_near_the_reference_and_generates(checkpoint, rows, data, tmp_path, out, name):
    folder, plain = checkpoint(name)
    keys = {"model__precision": "bf16", "model__lora__rank": 2, "model__lora__targets": "all"}
    train(2, folder, data, out, **ONE_STEP | keys | {"train__lr": 0.01}).succeeded()
    assert metrics(out)[0]["loss"] == pytest.approx(Reference(plain).loss(rows).item(), rel=0.01)
    keys = {"model__precision": "bf16", "infer__task": "generate", "infer__max_new_tokens": 2}
    infer(2, out / "model", data, tmp_path / "text", **keys).succeeded()
    assert all("generated" in line for line in read_lines(tmp_path / "text/results.jsonl"))


@pytest.mark.parametrize(
    ("name", "described", "message"),
    [
        ("awq", awq_files.SETTINGS | {"group_size": 16}, "not stored as its config says"),
        (
            "fp8 uneven blocks",
            {"quant_method": "fp8", "weight_block_size": [7, 7]},
            "not stored as its config says",
        ),
        ("fp8 blocks", None, "has no quantization_config"),
        ("gptq", {"quant_method": "fp8"}, "stores .*qweight, but its config.json says fp8"),
        ("gptq", awq_files.SETTINGS, "weights are GPTQ's"),
    ],
)
def test_weights_that_differ_from_their_config_are_refused(checkpoint, tmp_path, name, described, message):
    folder = shutil.copytree(checkpoint(name)[0], tmp_path / "model")
    files.describe(folder, described)
    with pytest.raises(JobError, match=message):
        rank_model(folder)


def test_a_weight_whose_scales_are_missing_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("fp8 blocks")[0], tmp_path / "model")
    rewrite(
        folder, lambda name, it: {} if name.endswith("2.self_attn.o_proj.weight_scale_inv") else {name: it}
    )
    with pytest.raises(JobError, match=r"2\.self_attn\.o_proj\.weight .* no scales"):
        rank_model(folder)
