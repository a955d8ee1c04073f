"""Every stored tensor is used, is known to be harmless, or stops the job."""

import json
import shutil

import families
import pytest
import quantized_files
import tiny
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ranks import infer
from safetensors.torch import load_file, save_file
from steps import assert_reference_scores

from stagerun.common.errors import JobError
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.weights.loading.fill import filled_units, from_source
from stagerun.models.weights.source import ModelSource


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """In one file."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


def with_tensors(model, folder, extra, file="model.safetensors"):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    save_file(load_file(model / file) | extra, folder / file, {"format": "pt"})
    return folder


def loaded(folder):
    source = ModelSource(str(folder))
    skeleton = Skeleton(source.config, torch.float32, Route("eager"))
    stage = TransformersRankModel(skeleton, [range(len(skeleton.layers))], [0], torch.device("cpu"), 8)
    list(filled_units(stage, from_source(source), None))
    return stage.model.state_dict()


def test_a_job_stops_before_any_result(llama, data, out, tmp_path):
    model = with_tensors(llama, tmp_path / "model", {"model.layers.2.mlp.gain": torch.tensor(2.0)})
    infer(2, model, data, out).refused("model.layers.2.mlp.gain")
    assert not (out / "results.jsonl").exists() or not (out / "results.jsonl").read_text()


OWNERS = ["", "model.", "model.norm.", "lm_head.", "model.layers.1.", "model.layers.3.mlp.up_proj."]
OWNERS += ["model.layers.0.self_attn.q_proj.", "model.layers.2.self_attn."]
LEAVES = ["bias", "weight", "scale", "weight_scale_2", "pre_quant_scale", "sinks", "q_norm.weight"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(OWNERS), st.sampled_from(LEAVES) | st.from_regex("[a-h_]{1,9}", fullmatch=True))
def test_a_random_extra_tensor_is_refused_by_name(llama, tmp_path_factory, owner, leaf):
    assume(owner + leaf not in load_file(llama / "model.safetensors"))
    model = with_tensors(llama, tmp_path_factory.mktemp("extra"), {owner + leaf: torch.ones(32)})
    with pytest.raises(JobError, match=owner + leaf):
        from_source(ModelSource(str(model)))


def test_harmless_tensors_change_nothing(llama, rows, data, out, tmp_path):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.position_ids", "mtp.0.norm.weight"]
    names += ["score.weight", "v_head.summary.bias", "model.layers.1.self_attn.k_scale"]
    names += ["model.layers.3.eh_proj.weight"]
    model = with_tensors(llama, tmp_path / "model", {name: torch.rand(4) for name in names})
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    infer(1, model, data, out).succeeded()
    assert_reference_scores(llama, rows, out)


def test_two_tensors_for_one_place_must_agree(llama, tmp_path):
    norm = load_file(llama / "model.safetensors")["model.norm.weight"]
    assert loaded(with_tensors(llama, tmp_path, {"norm.weight": norm}))["model.norm.weight"].equal(norm)
    with pytest.raises(JobError, match="stores both"):
        loaded(with_tensors(llama, tmp_path, {"norm.weight": norm + 1}))


def test_a_tensor_that_the_index_leaves_out_is_refused(tmp_path):
    model = tiny.save_model(tmp_path / "sharded", shard="40KB")
    last = max(model.glob("model-*")).name
    with pytest.raises(JobError, match=f"model.gain in {last}"):
        loaded(with_tensors(model, tmp_path / "model", {"model.gain": torch.ones(1)}, last))


@pytest.mark.slow
def test_a_bias_beside_a_quantized_weight_must_be_zero(tmp_path):
    model, plain = quantized_files.gptq(tiny.save_model(tmp_path / "full", intermediate_size=64), tmp_path)
    bias, weight = (f"model.layers.1.self_attn.q_proj.{leaf}" for leaf in ("bias", "weight"))
    found = loaded(with_tensors(model, tmp_path / "zero", {bias: torch.zeros(32)}))
    torch.testing.assert_close(found[weight], load_file(plain / "model.safetensors")[weight])
    with pytest.raises(JobError, match=bias):
        loaded(with_tensors(model, tmp_path / "one", {bias: torch.ones(32)}))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "mistral3"])
def test_a_wrappers_towers_are_harmless_and_an_extra_in_its_text_model_is_not(tmp_path, family):
    model = families.save(tmp_path / "wrapper", family)
    assert loaded(model)
    norm = next(key for key in load_file(model / "model.safetensors") if "layers.0.input_layernorm" in key)
    with pytest.raises(JobError, match=r"input_layernorm\.gain"):
        loaded(with_tensors(model, tmp_path / "model", {norm.replace("weight", "gain"): torch.ones(1)}))
