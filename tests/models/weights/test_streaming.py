"""Weights that are read, drawn, quantized or saved a slice at a time equal those that are handled whole."""

import pytest
import tiny
import torch
import transformers.initialization as initialization
from bitsandbytes.functional import quantize_4bit
from hypothesis import given
from hypothesis import strategies as st
from largest import Largest
from reference import load

from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.quantization import bnb
from stagerun.models.weights import files
from stagerun.models.weights.loading import fill as loading
from stagerun.models.weights.source import ModelSource

CPU = torch.device("cpu")


def filled(config, dtype, fill, wide=None, watching=None):
    stage = TransformersRankModel(Skeleton(config, dtype, Route("eager")), [range(3)], [0], CPU, 8)
    with Largest(watching) as largest:
        list(loading.filled_units(stage, fill, wide))
    return stage.model.state_dict(), largest.values


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_reading_in_slices_gives_transformers_weights(tmp_path, monkeypatch, family):
    folder = tiny.save_model(tmp_path, family, dtype=torch.bfloat16)
    monkeypatch.setattr(files, "VALUES_AT_ONCE", 200)
    model = ModelSource(str(folder))
    found, largest = filled(model.config, torch.float32, loading.from_source(model), watching=torch.bfloat16)
    torch.testing.assert_close(found, load(folder).state_dict(), rtol=0, atol=0)
    # No more than one expert's matrices, where the table has 8,320 values.
    assert largest <= 1024


def test_stored_stacks_become_nf4_an_expert_at_a_time(tmp_path, monkeypatch):
    model = ModelSource(str(tiny.save_model(tmp_path, "gpt_oss", intermediate_size=64)))
    whole = bnb.to_nf4(load(tmp_path).model.layers[1].mlp.experts.down_proj.mT, CPU)
    monkeypatch.setattr(files, "VALUES_AT_ONCE", 200)
    found, _ = filled(
        model.config,
        torch.float32,
        loading.packed_from_source(model, loading.packing.Quantizer("nf4", torch.device("cpu"))),
    )
    assert torch.equal(found["model.layers.1.mlp.experts.down_proj_values"], whole.values)


@pytest.mark.parametrize("is_normal", [True, False])
def test_a_frozen_table_is_drawn_in_slices_to_the_same_numbers(monkeypatch, is_normal):
    config = tiny.config("llama")
    if not is_normal:
        monkeypatch.setattr(initialization, "normal_", lambda it, **_: it.uniform_().mul_(3))
    whole, _ = filled(config, torch.bfloat16, loading.from_seed(3), torch.float32)
    monkeypatch.setattr(files, "VALUES_AT_ONCE", 2048)
    found, largest = filled(config, torch.bfloat16, loading.from_seed(3, True), torch.float32, torch.float32)
    assert all(torch.equal(found[name].bfloat16(), whole[name].bfloat16()) for name in whole)
    assert (largest <= 2048) == is_normal


@given(st.integers(1, 700), st.sampled_from([64, 192]), st.integers(-42, 8), st.booleans())
def test_nf4_on_a_cpu_has_the_bytes_of_bitsandbytes(rows, columns, exponent, is_bf16):
    torch.manual_seed(rows)
    weight = (torch.randn(columns, rows) * 10.0**exponent).to(torch.bfloat16 if is_bf16 else torch.float32).T
    weight[0, :64] = 0
    values, state = quantize_4bit(weight.float().contiguous(), blocksize=64, quant_type="nf4")
    ours = bnb.to_nf4(weight, CPU)
    assert torch.equal(ours.values.flatten(), values.flatten())
    assert torch.equal(ours.parts["scales"].flatten(), state.absmax)
