"""DeepSeek-V4: hyper-connections, compressed attention and its indexer, against transformers' on one row."""

import faults
import numpy as np
import pytest
import runs
import slow_indexer
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, load, relative_error, weights
from safetensors.torch import load_file
from steps import LR, ONE_STEP, assert_reference_step
from transformers import AutoModel

from stagerun.data.samples import Sample, join
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.weights.loading.fill import filled_units, from_source
from stagerun.models.weights.source import ModelSource

SHARDED = {"parallel__pp": 2, "parallel__shard": True}
LAYOUTS = [
    (1, {}),
    (2, {"parallel__schedule": "zero_bubble_v"}),
    (3, {"parallel__recompute": True}),
    (4, SHARDED | {"train__microbatches": 6}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("mhc"), "deepseek_v4")


@pytest.fixture(scope="module")
def stage(model):
    source = ModelSource(str(model))
    whole = TransformersRankModel(
        Skeleton(source.config, torch.float32, Route()), [range(4)], [0], torch.device("cpu"), 900
    )
    list(filled_units(whole, from_source(source), None))
    return whole.eval()


def logits_of(stage, documents):
    pack = join([Sample(tokens, np.zeros(len(tokens), bool), 0) for tokens in documents])
    with torch.no_grad():
        return stage(0, Work(pack, predictors=np.arange(len(pack)))).split(list(pack.lengths))


@settings(max_examples=12)
@given(st.lists(st.one_of(st.integers(1, 12), st.integers(120, 290)), min_size=1, max_size=3))
def test_packed_logits_are_those_of_each_document_alone(model, stage, lengths):
    draw, plain = np.random.RandomState(0), load(model)
    documents = [draw.randint(2, 250, length) for length in lengths]
    packed = logits_of(stage, documents)
    for tokens, logits in zip(documents, packed, strict=True):
        assert relative_error(logits, plain(torch.tensor(tokens)[None], use_cache=False).logits[0]) < 1e-5
    changed = logits_of(stage, [documents[0] + 1, *documents[1:]])
    assert not torch.allclose(changed[0], packed[0])
    torch.testing.assert_close(changed[1:], packed[1:], rtol=0, atol=2e-6)


def test_the_tiny_model_exercises_the_selection_and_the_hash_table(model, rows):
    reference = Reference(model)
    sparse, dense = (slow_indexer.loss_and_share(reference, rows, dense)[1] for dense in (False, True))
    assert abs(sparse - dense) > 1e-4
    assert reference.model.model.layers[0].mlp.gate.tid2eid.unique().tolist() == [0, 1, 2, 3]


def test_without_the_indexers_loss_a_step_is_transformers_own(model, rows, data, out):
    train(2, model, data, out, **ONE_STEP, train__indexer_loss=0).succeeded()
    assert_reference_step(model, rows, out)


@pytest.mark.parametrize("warming", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("ranks", "keys"), LAYOUTS)
def test_both_losses_and_their_gradients_equal_the_plain_ones(model, rows, data, out, ranks, keys, warming):
    keys = ONE_STEP | keys | {"train__indexer_loss": 0.5}
    if warming:
        keys |= {"train__indexer_warmup_steps": 1, "train__indexer_warmup_lr": LR}
    assert "a document at a time" not in train(ranks, model, data, out, **keys).succeeded().output
    reference, [line] = Reference(model), metrics(out)
    indexer_loss, language_loss, share = slow_indexer.loss_and_share(reference, rows, dense=warming)
    assert line["loss"] == pytest.approx(language_loss.item(), rel=1e-5)
    assert line["indexer_loss"] == pytest.approx(indexer_loss.item(), rel=1e-4)
    assert line.get("indexer_share") == (pytest.approx(share, rel=1e-4) if warming else None)
    (0.5 * indexer_loss + (not warming) * language_loss).backward()
    before, after = weights(model), weights(out / "model")
    for in_indexer in (True, False):
        own = {n: p for n, p in reference.model.named_parameters() if (".indexer." in n) == in_indexer}
        if warming and not in_indexer:
            assert all(torch.equal(before[name], after[name]) for name in own)
        else:
            moved = {name: (before[name] - after[name]) / LR for name in own}
            assert_close(moved, {name: parameter.grad for name, parameter in own.items()})


@pytest.mark.slow
def test_from_scratch_it_is_balanced_and_resumes_in_the_right_phase(model, data, tmp_path, out):
    keys = {"model__init": "random", "data__micro_tokens": 64, "train__microbatches": 2, "train__lr": 1e-2}
    keys |= {"train__steps": 4, "train__indexer_warmup_steps": 2, "train__weight_decay": 0.1}
    train(2, model, data, tmp_path / "whole", **keys).succeeded()
    for step in (1, 2):
        train(2, model, data, out, before=faults.at_step(step, faults.send()), **keys).stopped()
    train(2, model, data, out, **keys).succeeded()
    assert runs.figures(out) == runs.figures(tmp_path / "whole")
    assert ["indexer_share" in line for line in metrics(out)] == [True, True, False, False]
    table = load(out / "model").model.layers[0].mlp.gate.tid2eid
    assert table.flatten().bincount().tolist() == [130] * 4 and (table[:, 0] != table[:, 1]).all()


@pytest.mark.slow
def test_lora_trains_the_indexer_too_and_plain_peft_agrees(model, rows, data, tmp_path, out):
    keys = SHARDED | {"data__micro_tokens": 96, "train__steps": 3, "train__lr": 3e-2, "data__eval_path": data}
    keys |= {"model__lora__rank": 2, "train__indexer_warmup_steps": 1, "parallel__recompute": True}
    train(4, model, data, out, **keys).succeeded()
    reference = Reference(model)
    reference.model = PeftModel.from_pretrained(reference.model, out / "model")
    assert reference.loss(rows).item() == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)
    adapter = load_file(out / "model/adapter_model.safetensors")
    assert all(tensor.any() for tensor in adapter.values()) and any(".indexer." in name for name in adapter)
    train(
        1, model, data, tmp_path / "b", **keys | {"parallel__pp": 1, "model__lora__targets": "o_b_proj"}
    ).refused("no indexer trains")


@pytest.mark.slow
def test_scores_embeddings_and_replies_equal_the_reference(model, rows, data, tmp_path):
    infer(4, model, data, tmp_path / "score", **SHARDED).succeeded()
    infer(3, model, data, tmp_path / "embed", infer__task="embed").succeeded()
    keys = {"infer__task": "generate", "infer__max_new_tokens": 14, "infer__rows_in_flight": 6}
    assert (
        "cannot use the cache" not in infer(2, model, data, tmp_path / "generate", **keys).succeeded().output
    )
    reference = Reference(model)
    results = (read_lines(tmp_path / task / "results.jsonl") for task in ("score", "embed", "generate"))
    for row, score, embedding, reply in zip(rows, *results, strict=True):
        assert score["logprob"] == pytest.approx(reference.logprobs(row).sum().item(), rel=1e-4)
        wanted = reference.embed(row["prompt"] + row["completion"], "mean")
        assert embedding["embedding"] == pytest.approx(wanted.tolist(), abs=1e-4)
        assert reply["generated"] == reference.generate(reference.tokenizer(row["prompt"]).input_ids, 14)[0]


@pytest.mark.slow
def test_a_classifier_trains_sharded_and_is_its_head_on_the_plain_model(model, rows, tmp_path, out):
    texts = [{"text": row["completion"], "label": "ab"[number % 2]} for number, row in enumerate(rows)]
    data = tiny.save_rows(tmp_path / "texts.jsonl", texts)
    keys = {"train__task": "classify", "train__steps": 2, "train__lr": 1e-2, "data__micro_tokens": 64}
    train(4, model, data, out, **keys | SHARDED).succeeded()
    infer(2, out / "model", data, tmp_path / "classes", infer__task="classify").succeeded()
    stored = {
        name: it for file in (out / "model").glob("*.safetensors") for name, it in load_file(file).items()
    }
    body, tokenizer = AutoModel.from_pretrained(out / "model"), tiny.tokenizer()
    for row, line in zip(texts, read_lines(tmp_path / "classes/results.jsonl"), strict=True):
        hidden = body(torch.tensor([tokenizer(row["text"]).input_ids])).last_hidden_state[0, -1]
        expected = (stored["score.weight"] @ hidden).softmax(0).tolist()
        assert list(line["probs"].values()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("ranks", "keys"), [(2, {}), (2, {"parallel__pp": 1, "parallel__shard": True})])
@pytest.mark.slow
def test_bf16_is_near_the_reference(model, rows, data, out, ranks, keys):
    train(ranks, model, data, out, **ONE_STEP | keys, model__precision="bf16").succeeded()
    assert metrics(out)[0]["loss"] == pytest.approx(Reference(model).loss(rows).item(), rel=0.01)
