"""The architectures of large models: wrappers, hybrids, shared keys and sparse attention."""

import functools
import json
import shutil

import families
import numpy as np
import published
import pytest
import slow_indexer
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from ranks import infer, metrics, train
from reference import Reference, assert_close, own_class, relative_error, weights
from safetensors.torch import load_file
from steps import LR, ONE_STEP, assert_reference_scores, assert_reference_step
from transformers import AutoConfig

from stagerun.activations import load as load_activations
from stagerun.cli.main import main as stagerun
from stagerun.data.samples import Sample, join
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.selfcheck import find_route
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.weights.loading.fill import filled_units, from_source
from stagerun.models.weights.source import ModelSource
from stagerun.store.checkpoints.format import WEIGHTS, Checkpoint

ALL = [*families.TEXT_MODELS, *families.WRAPPERS]
CHECKS = ("scores", "greedy_text", "lora_step")
QUICK = {("qwen3_5", "greedy_text"), ("glm_moe_dsa", "greedy_text"), ("gemma4", "lora_step")}
SHARDED = {"parallel__pp": 2, "parallel__shard": True}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: families.save(tmp_path_factory.mktemp(family), family))


def stored(folder):
    return {key: it for file in folder.glob("model*.safetensors") for key, it in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "check"), [it if it in QUICK else slow(*it) for it in ((f, c) for f in ALL for c in CHECKS)]
)
def test_on_two_stages_it_equals_plain_transformers(model_of, rows, data, out, family, check):
    getattr(published, f"assert_{check}")(model_of(family), model_of(family), rows, data, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("gemma4", 3, {"parallel__schedule": "zero_bubble_v"}),
        ("gemma4", 4, SHARDED | {"parallel__recompute": True, "parallel__cut": "5,1"}),
        ("gemma3n", 3, {"parallel__recompute": True, "parallel__cut": "3,2,1"}),
        ("gemma3n", 4, {"parallel__pp": 2, "parallel__schedule": "interleaved_1f1b"}),
        ("glm_moe_dsa", 4, {"train__indexer_loss": 0}),
        ("nemotron_h", 2, {"parallel__schedule": "zero_bubble_v"}),
        ("qwen3_next", 4, SHARDED | {"parallel__recompute": True}),
        ("llama4", 4, SHARDED),
    ],
)
def test_a_full_step_is_the_references_on_any_layout(model_of, rows, data, out, family, ranks, keys):
    train(ranks, model_of(family), data, out, **ONE_STEP | keys).succeeded()
    assert_reference_step(model_of(family), rows, out)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cut"), [("gemma4", "3,2,1"), ("glm_moe_dsa", "1,1,2"), ("lfm2", "2,2")])
def test_generation_carries_all_that_crosses_each_boundary(model_of, rows, data, out, family, cut):
    keys = SHARDED if family == "lfm2" else {}
    model, ranks = model_of(family), 4 if keys else 3
    published.assert_greedy_text(model, model, rows, data, out, ranks, parallel__cut=cut, **keys)


@pytest.mark.slow
def test_documents_that_are_shorter_than_the_indexers_budget_run_densely(tmp_path, rows, data, out):
    model = families.save(tmp_path / "model", "glm_moe_dsa", index_topk=64)
    published.assert_lora_step(model, model, rows, data, out)


@pytest.mark.parametrize("family", ["mistral3", *(slow(it) for it in families.WRAPPERS if it != "mistral3")])
def test_a_wrappers_export_is_the_whole_source_under_its_own_names(
    model_of, rows, data, tmp_path, out, family
):
    model = shutil.copytree(model_of(family), tmp_path / "model")
    families.rewrite(model, lambda name, it: {name: it, "mtp.norm.weight": torch.arange(4.0)})
    (model / "preprocessor_config.json").write_text('{"do_resize": true}')
    train(2, model, data, out, **ONE_STEP).succeeded()
    assert_reference_step(model, rows, out)
    stagerun(["export", str(out), str(tmp_path / "later")])
    source, exported = stored(model), stored(out / "model")
    torch.testing.assert_close(stored(tmp_path / "later"), exported, rtol=0, atol=0)
    assert {key: it.shape for key, it in exported.items()} == {key: it.shape for key, it in source.items()}
    towers = [key for key in source if any(part in key for part in ("vis", "project", "audio", "mtp"))]
    towers = [key for key in towers if "language_model" not in key]
    assert len(towers) > 2 and all(torch.equal(source[key], exported[key]) for key in towers)
    assert not any("vis" in name for name in Checkpoint(out / "checkpoints/step-1").meta_tensors(WEIGHTS))
    assert (out / "model/preprocessor_config.json").read_text() == '{"do_resize": true}'
    configs = [json.loads((folder / "config.json").read_text()) for folder in (model, out / "model")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    assert configs[0]["vision_config"] == configs[1]["vision_config"]
    if family != "gemma3n":
        report = own_class(AutoConfig.from_pretrained(model)).from_pretrained(
            out / "model", output_loading_info=True
        )[1]
        assert not report["missing_keys"] and set(report["unexpected_keys"]) <= {"mtp.norm.weight"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4", "gemma4", "kimi_k25"])
def test_a_wrappers_adapter_is_scored_and_merges_into_the_whole_model(
    model_of, rows, data, tmp_path, out, family
):
    model = model_of(family)
    keys = ONE_STEP | {"model__lora__rank": 2, "model__lora__targets": "all", "model__lora__merge": True}
    train(2, model, data, out, before=published.start_from_noise, **keys | {"train__lr": 0.1}).succeeded()
    merged = published.with_adapter(model, out / "model").model.merge_and_unload()
    assert_close(weights(out / "merged"), {name: it.detach() for name, it in merged.named_parameters()}, 1e-5)
    opened = AutoPeftModelForCausalLM.from_pretrained(out / "model").merge_and_unload()
    torch.testing.assert_close(opened.state_dict(), merged.state_dict())
    assert stored(out / "merged").keys() == stored(model).keys()
    infer(2, out / "model", data, tmp_path / "scores").succeeded()
    assert_reference_scores(out / "merged", rows, tmp_path / "scores")


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "line 2: .*no column of images"),
        (
            {"messages": [{"role": "user", "content": "<image>What?"}], "images": ["cat.png"]},
            "no processor files",
        ),
    ],
)
def test_a_wrapper_refuses_an_image_that_it_cannot_read(model_of, tmp_path, row, why):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]}, row])
    template = "data.chat_template={% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(SystemExit, match=why):
        stagerun(["data", "--model", str(model_of("qwen2_5_vl")), "--data", str(data), template])


@pytest.mark.slow
def test_kimi_k2_runs_as_the_deepseek_v3_that_it_is_without_its_own_code(model_of, rows, data, tmp_path, out):
    model = shutil.copytree(model_of("deepseek_v3"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"model_type": "kimi_k2"}
    config["auto_map"] = {"AutoConfig": "missing.Config", "AutoModelForCausalLM": "missing.Model"}
    (model / "config.json").write_text(json.dumps(config))
    train(2, model, data, out, **ONE_STEP).succeeded()
    assert_reference_step(model_of("deepseek_v3"), rows, out)


@pytest.fixture(scope="session")
def packed_and_plain(model_of):
    @functools.cache
    def both(family):
        source = ModelSource(str(model_of(family)))
        skeleton = Skeleton(source.config, torch.float32, Route(mixers=True))
        stage = TransformersRankModel(skeleton, [range(4)], [0], torch.device("cpu"), 1024)
        list(filled_units(stage, from_source(source), None))
        return stage.eval(), Reference(model_of(family)).model

    return both


@pytest.mark.parametrize("family", ["nemotron_h", slow("qwen3_next"), slow("lfm2"), slow("deepseek_v32")])
@given(lengths=st.lists(st.integers(1, 150), min_size=1, max_size=6))
@settings(max_examples=8)
@torch.no_grad()
def test_documents_of_any_lengths_get_the_logits_that_they_have_alone(packed_and_plain, family, lengths):
    stage, plain = packed_and_plain(family)
    draw = np.random.RandomState(sum(lengths))
    samples = [Sample(draw.randint(2, 250, length), np.zeros(length, bool), 0) for length in lengths]
    found = stage(0, Work(join(samples), predictors=np.arange(sum(lengths))))
    expected = [plain(torch.as_tensor(it.tokens)[None], use_cache=False).logits[0] for it in samples]
    assert relative_error(found, torch.cat(expected)) < 1e-4


@pytest.mark.slow
def test_a_module_inside_a_mixer_is_captured_for_each_row(model_of, rows, data, out):
    names = ["model.layers.2.conv", "model.layers.2.conv.in_proj"]
    infer(2, model_of("lfm2"), data, out, capture__modules=",".join(names)).succeeded()
    reference = Reference(model_of("lfm2"))
    for name in names:
        found = load_activations(out)[name]
        for row, tensor in zip(rows, found, strict=True):
            assert (
                relative_error(tensor, reference.outputs(reference.encode(row, False)[0], [name])[name])
                < 1e-4
            )


@pytest.mark.parametrize(
    ("family", "ranks", "keys", "warming"),
    [
        ("deepseek_v32", 2, {}, False),
        slow("deepseek_v32", 4, SHARDED, True),
        slow("glm_moe_dsa", 2, {"parallel__recompute": True}, False),
        slow("glm_moe_dsa", 2, {"parallel__schedule": "zero_bubble_v"}, True),
    ],
)
def test_the_indexers_loss_and_its_gradients_equal_the_plain_ones(
    model_of, rows, data, out, family, ranks, keys, warming
):
    model, keys = model_of(family), ONE_STEP | keys | {"train__indexer_loss": 0.5}
    if warming:
        keys |= {"train__indexer_warmup_steps": 1, "train__indexer_warmup_lr": LR}
    train(ranks, model, data, out, **keys).succeeded()
    reference, [line] = Reference(model), metrics(out)
    indexer_loss, language_loss = slow_indexer.over_tokens(reference, rows, dense=warming)
    assert line["loss"] == pytest.approx(language_loss.item(), rel=1e-5)
    assert line["indexer_loss"] == pytest.approx(indexer_loss.item(), rel=1e-4)
    (0.5 * indexer_loss + (not warming) * language_loss).backward()
    before, after = weights(model), weights(out / "model")
    for in_indexer in (True, False):
        own = {
            name: it for name, it in reference.model.named_parameters() if (".indexer." in name) == in_indexer
        }
        if warming and not in_indexer:
            assert all(torch.equal(before[name], after[name]) for name in own)
        else:
            moved = {name: (before[name] - after[name]) / LR for name in own}
            assert_close(moved, {name: parameter.grad for name, parameter in own.items()})


def test_the_self_check_shrinks_the_global_layers_of_a_large_gemma_4():
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=6, attention_k_eq_v=True, **sizes)
    route, _ = find_route(config, [range(3), range(3, 6)], torch.float32)
    assert route.packed
