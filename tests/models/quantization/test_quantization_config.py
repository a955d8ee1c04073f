"""A quantization that cannot be read is refused from config.json."""

import json

import awq_files
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.common.errors import JobError
from stagerun.models.quantization.settings import quantization_of
from stagerun.preflight.checks import check_job
from stagerun.spec.job import unflatten


def compressed_settings(form="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"quant_method": "quark"}, "with quark"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "the NVFP4_AWQ algorithm"),
        ({"quant_method": "fp8", "moe_quant_algo": "W4A8_AWQ"}, "the W4A8_AWQ algorithm"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "the field rotation"),
        (compressed_settings(sub_block_structure=[1, 16]), "the field sub_block_structure"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"load_in_8bit": True}, "bitsandbytes, but with 8 bits"),
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "GPTQ", "checkpoint_format": "marlin"}, "the marlin format"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "malformed"),
        (awq_files.SETTINGS | {"version": "GEMV"}, "the gemv format"),
        (awq_files.SETTINGS | {"zero_point": False}, "no zero points"),
        (compressed_settings("marlin-24"), "the marlin-24 format"),
        (compressed_settings(num_bits=6), "6 bits"),
        (compressed_settings() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed_settings() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
    ],
)
@pytest.mark.parametrize("place", ["top", "text_config", "under an adapter"])
def test_what_cannot_be_read_is_refused_before_the_queue(tmp_path, data, described, message, place):
    config = {"quantization_config": described}
    (tmp_path / "config.json").write_text(
        json.dumps({"text_config": config} if place == "text_config" else config)
    )
    (tmp_path / "model.safetensors").touch()
    model = tmp_path
    if place == "under an adapter":
        (model := tmp_path / "adapter").mkdir()
        adapter = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path)}
        (model / "adapter_config.json").write_text(json.dumps(adapter))
    job = unflatten({"model.name": str(model), "data.path": str(data), "out": str(tmp_path / "run")})
    with pytest.raises(JobError, match=message):
        check_job(job, "infer", range(1, 2))


def test_modelopts_own_file_is_judged_before_the_queue(tmp_path, data):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    job = unflatten({"model.name": str(tmp_path), "data.path": str(data), "out": str(tmp_path / "run")})
    with pytest.raises(JobError, match="the W4A16_AWQ algorithm"):
        check_job(job, "infer", range(1, 2))


READABLE = [{"quant_method": method} for method in ("fp8", "gptq", "awq", "mxfp4", "bitsandbytes")]
READABLE += [compressed_settings(), {"quant_algo": "NVFP4"}, {"quantization": {"quant_algo": "FP8"}}]


@settings(derandomize=True)
@given(
    st.sampled_from(READABLE),
    st.from_regex("x[a-z_]{1,9}", fullmatch=True),
    st.sampled_from([True, 0, 2.5, "on", [1], {"a": 1}]),
)
def test_a_random_field_is_refused_unless_it_is_off(described, name, value):
    usual = quantization_of("m", {"quantization_config": described})
    assert quantization_of("m", {"quantization_config": described | {name: None}}).schemes == usual.schemes
    with pytest.raises(JobError, match=f"the field {name}"):
        quantization_of("m", {"quantization_config": described | {name: value}})
