"""Cutting, loading, packing and export."""

import itertools
import json

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import infer, read_lines, train
from reference import Reference, load, weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagerun.data.samples import Sample, join
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.weights.export import exporter as export
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.loading.fill import filled_units, from_seed, from_source
from stagerun.models.weights.source import ModelSource
from stagerun.planner.partition import balance

CPU = torch.device("cpu")


def loaded_stage(folder, layers, dtype=torch.float32, seed=None):
    source = ModelSource(str(folder))
    spans = (range(layers.start), layers, range(layers.stop, source.config.num_hidden_layers))
    cut = [span for span in spans if span]
    stage = TransformersRankModel(
        Skeleton(source.config, dtype, Route()), cut, [cut.index(layers)], CPU, budget=128
    )
    list(filled_units(stage, from_source(source) if seed is None else from_seed(seed), None))
    return stage.eval()


def document(tokens):
    return Sample(np.array(tokens), np.arange(len(tokens)) > 0, row=0)


@pytest.mark.parametrize(
    ("layers", "ends"),
    [(range(2), {"embed_tokens"}), (range(2, 5), set()), (range(5, 7), {"embed_tokens", "norm"})],
)
def test_a_rank_reads_and_holds_only_its_share(llama, monkeypatch, layers, ends):
    read, original = [], StoredTensor.__getitem__
    monkeypatch.setattr(
        StoredTensor, "__getitem__", lambda self, at: read.append(self.key) or original(self, at)
    )
    stage = loaded_stage(llama, layers)
    prefixes = (*(f"model.layers.{index}." for index in layers), *(f"model.{end}." for end in ends))
    share = {name: p for name, p in load(llama).named_parameters() if name.startswith(prefixes)}
    assert sorted(read) == sorted(share)
    torch.testing.assert_close(dict(stage.model.named_parameters()), share, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_buffers_equal_those_of_an_ordinary_load(tmp_path, family, dtype):
    tiny.save_model(tmp_path, family)
    expected = dict(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).named_buffers())
    actual = dict(loaded_stage(tmp_path, range(3), dtype).model.named_buffers())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_changing_one_document_leaves_the_others_logits_alone(tmp_path, family):
    stage = loaded_stage(tiny.save_model(tmp_path, family), range(3))
    second = document(range(40, 60))
    one, other = (stage(0, Work(join([document(range(start, start + 10)), second]))) for start in (5, 100))
    assert len(one) == 9 + 19
    assert not torch.allclose(one[:9], other[:9], atol=1e-3)
    torch.testing.assert_close(one[9:], other[9:], rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_random_weights_depend_on_their_names_alone(tmp_path, family):
    tiny.save_model(tmp_path, family)
    whole = dict(loaded_stage(tmp_path, range(3), seed=7).model.named_parameters())
    for layers in (range(1), range(1, 3)):
        for name, parameter in loaded_stage(tmp_path, layers, seed=7).model.named_parameters():
            assert torch.equal(parameter, whole[name]), name
            assert parameter.ndim == 1 or "bias" in name or parameter.std() > 0, name


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "phi3",
            {
                "max_position_embeddings": 128,
                "original_max_position_embeddings": 16,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 4,
                    "long_factor": [9.0] * 4,
                },
            },
        ),
        (
            "llama",
            {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
        ),
    ],
)
def test_a_long_neighbour_does_not_rescale_rotary_positions(tmp_path, out, family, changes):
    model = tiny.save_model(
        tmp_path / "model", family, intermediate_size=48, initializer_range=0.3, **changes
    )
    rows = [{"text": "abcdefgh" * 8}, {"text": "short one"}, {"text": "hgfedcba" * 3}]
    infer(2, model, tiny.save_rows(tmp_path / "rows.jsonl", rows), out).succeeded()
    for row, result in zip(rows, read_lines(out / "results.jsonl"), strict=True):
        assert result["logprob"] == pytest.approx(Reference(model).logprobs(row).sum().item(), rel=1e-5)


def test_weights_that_are_missing_or_misshapen_are_refused(tmp_path, data, out):
    model = tiny.save_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"lm_head.weight": torch.zeros(3, 3)}, model / "model.safetensors")
    train(2, model, data, out).refused("lm_head.weight has the shape [3, 3]")
    del tensors["lm_head.weight"]
    save_file(tensors, model / "model.safetensors")
    train(2, model, data, out).refused("lack lm_head.weight")


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.data())
def test_the_cut_is_the_best_of_all_cuts(costs, draw):
    stages = draw.draw(st.integers(1, len(costs)))
    cut = balance(costs, stages)
    assert len(cut) == stages and all(cut)
    assert [index for layers in cut for index in layers] == list(range(len(costs)))
    best = min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *inner, len(costs))))
        for inner in itertools.combinations(range(1, len(costs)), stages - 1)
    )
    assert max(sum(costs[index] for index in layers) for layers in cut) == best


def _small_shards():
    export._MOST_SHARD_BYTES = 10_000


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_neox"])
def test_an_untrained_export_is_the_source_in_its_own_dtype_and_names(tmp_path, data, out, family):
    model = tiny.save_model(tmp_path / "model", family, dtype=torch.bfloat16)
    train(2, model, data, out, before=_small_shards, train__lr=0, model__export_dtype="source").succeeded()
    shards = list((out / "model").glob("*.safetensors"))
    assert len(shards) > 2
    exported = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.testing.assert_close(exported, load_file(model / "model.safetensors"), rtol=0, atol=0)
    assert json.loads((out / "model/config.json").read_text()) == json.loads(
        (model / "config.json").read_text()
    )
    assert AutoModelForCausalLM.from_pretrained(out / "model").dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained(out / "model")("hi").input_ids == tiny.tokenizer()("hi").input_ids


def test_a_large_tensor_is_read_in_slices_into_aligned_memory(llama, monkeypatch):
    monkeypatch.setattr("stagerun.models.weights.files.VALUES_AT_ONCE", 100)
    table = ModelSource(str(llama)).tensors["model.embed_tokens.weight"][...]
    assert torch.equal(table, weights(llama)["model.embed_tokens.weight"]) and not table.data_ptr() % 64
