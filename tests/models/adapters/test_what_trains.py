"""Freezing, new tokens, and what trains beside LoRA, against plain transformers and peft."""

import json

import families
import faults
import pytest
import tiny
import torch
from plain_training import (
    ONE_RANK,
    REPLICAS,
    SGD,
    SHARDED,
    assert_figures,
    assert_same_adapter,
    plain_steps,
    run_on,
    trainable,
    with_peft,
)
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, weights
from safetensors.torch import load_file

from stagerun.cli.main import main as stagerun
from stagerun.models.adapters.patterns import matching
from stagerun.models.cut.skeleton import meta_model
from stagerun.store.checkpoints.format import Checkpoint

slow = pytest.mark.slow
TOKEN_KEYS = {"model__new_tokens": "ab,<x>,fg,zz", "model__new_special_tokens": "<|end|>"}


def with_new_tokens(reference):
    reference.tokenizer.add_tokens(["ab", "<x>", "fg", "zz"])
    reference.tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    ends = [reference.model.get_input_embeddings, reference.model.get_output_embeddings]
    means = [end().weight.mean(0) for end in ends]
    reference.model.resize_token_embeddings(len(reference.tokenizer))
    for table, mean in zip([end() for end in ends], means, strict=True):
        # The first two take the table's spare rows, which transformers would leave as they are.
        torch.testing.assert_close(table.weight[260:], mean.expand(3, -1), atol=1e-4, rtol=0)
        table.weight.data[258:] = mean
    return reference


@pytest.fixture(scope="module")
def rows():
    """No new token lies across the join of a prompt and its completion."""
    return [row | {"prompt": row["prompt"] + ":"} for row in tiny.rows(12)]


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("layers.1-10.mlp.down_proj", {f"model.layers.{n}.mlp.down_proj.weight" for n in range(1, 11)}),
        ("layers.1.*.[qk]_proj", {f"model.layers.1.self_attn.{it}_proj.weight" for it in "qk"}),
        ("embeddings, model.norm", {"model.embed_tokens.weight", "model.norm.weight"}),
        ("head", {"lm_head.weight"}),
    ],
)
def test_a_pattern_stands_for_whole_parts_of_a_name(patterns, expected):
    model = meta_model(tiny.config("llama", num_hidden_layers=12), torch.float32)
    assert matching(model, "model.freeze", patterns) == expected
    assert len(matching(model, "model.freeze", "norms")) == 25


def _count_backward_passes():
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward

    def spy(layer, *args, **kwargs):
        output = forward(layer, *args, **kwargs)
        if output.requires_grad and layer.hidden_size == 32 and layer.mlp.intermediate_size == 48:
            print(f"<graph in layer {layer.self_attn.layer_idx}>", flush=True)
        return output

    LlamaDecoderLayer.forward = spy
    faults.in_small_pieces()


FROZEN_START = {"model__freeze": "embeddings,layers.0-4"}
TWO_STAGES_EACH = {"parallel__schedule": "interleaved_1f1b", "parallel__cut": "2,2,2,1"}


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        (ONE_RANK, FROZEN_START),
        pytest.param(
            REPLICAS, FROZEN_START | {"parallel__schedule": "1f1b", "parallel__cut": "3,4"}, marks=slow
        ),
        pytest.param((3, {}), FROZEN_START | {"parallel__recompute": True}, marks=slow),
        pytest.param((2, {}), FROZEN_START | {"parallel__schedule": "zero_bubble_v"}, marks=slow),
        pytest.param(SHARDED, FROZEN_START | TWO_STAGES_EACH | {"parallel__memory_gb": 4}, marks=slow),
        pytest.param(
            SHARDED, FROZEN_START | {"parallel__schedule": "1f1b", "parallel__cut": "3,4"}, marks=slow
        ),
    ],
)
def test_frozen_layers_have_no_state_and_no_backward_pass(llama, rows, data, tmp_path, out, layout, keys):
    reference = Reference(llama)
    for name, parameter in reference.model.named_parameters():
        parameter.requires_grad_(name.startswith(("model.layers.5", "model.layers.6", "model.norm")))
    expected = plain_steps(reference, rows)
    output = run_on(layout, llama, data, out, **SGD | keys)
    assert_figures(out, expected)
    assert_close(weights(out / "model"), dict(reference.model.named_parameters()), tolerance=1e-5)
    assert f"Trainable parameters: {sum(it.numel() for it in trainable(reference).values()):,}," in output
    saved = Checkpoint(out / "checkpoints/step-3").meta_tensors("")
    assert {name.split("/")[1] for name in saved} == trainable(reference).keys()
    stagerun(["export", str(out), str(tmp_path / "again")])
    torch.testing.assert_close(weights(tmp_path / "again"), weights(out / "model"), rtol=0, atol=0)
    spied = train(
        layout[0], llama, data, tmp_path / "spied", _count_backward_passes, **SGD | keys | layout[1]
    )
    assert [n for n in range(7) if f"<graph in layer {n}>" in spied.succeeded().output] == [5, 6]


@slow
@pytest.mark.parametrize("layout", [ONE_RANK, REPLICAS, SHARDED])
@pytest.mark.parametrize("trains", ["lm_head", "embed_tokens"])
def test_one_end_alone_trains(tmp_path, rows, data, out, layout, trains):
    model = tiny.save_model(tmp_path / "model")
    reference = Reference(model)
    for name, parameter in reference.model.named_parameters():
        parameter.requires_grad_(trains in name)
    expected = plain_steps(reference, rows)
    keys = SGD | layout[1] | {"model__freeze": "*", "model__unfreeze": trains}
    train(layout[0], model, data, out, faults.in_small_pieces, **keys).succeeded()
    assert_figures(out, expected)
    assert_close(weights(out / "model"), dict(reference.model.named_parameters()), tolerance=1e-5)


@slow
@pytest.mark.parametrize(
    ("family", "layout", "freezes"),
    [
        ("llama", ONE_RANK, False),
        ("gpt2", REPLICAS, False),
        ("llama", SHARDED, True),
        ("gemma3_text", REPLICAS, True),
    ],
)
def test_new_tokens_train_as_in_a_resized_model(tmp_path, rows, data, out, family, layout, freezes):
    model = tiny.save_model(tmp_path / "model", family)
    reference = with_new_tokens(Reference(model))
    assert any(258 in reference.encode(row, True)[0] for row in rows)

    def hold_the_old_rows():
        for table in (reference.model.get_input_embeddings(), reference.model.get_output_embeddings()):
            table.weight.grad[:258] = 0

    expected = plain_steps(reference, rows, before_update=hold_the_old_rows if freezes else None)
    run_on(layout, model, data, out, **SGD | TOKEN_KEYS | {"model__freeze": "embeddings,head" * freezes})
    assert_figures(out, expected)
    assert_close(weights(out / "model"), dict(reference.model.named_parameters()), tolerance=1e-4)
    tokenizer = Reference(out / "model").tokenizer
    assert tokenizer.decode([258, 262], skip_special_tokens=True) == "ab" and len(tokenizer) == 263
    stagerun(["export", str(out), str(tmp_path / "again")])
    torch.testing.assert_close(weights(tmp_path / "again"), weights(out / "model"), rtol=0, atol=0)


BESIDE_LORA = {
    "rslora": {
        "model__lora__rslora": True,
        "model__lora__targets": "all-linear",
        "model__freeze": "layers.0",
    },
    "dora": {"model__lora__dora": True},
    "tables and norms": {"model__unfreeze": "embeddings,head,norms"},
    "a layer in full": {"model__unfreeze": "1.mlp"},
    "new rows": TOKEN_KEYS,
    "new rows in a trained table": TOKEN_KEYS | {"model__unfreeze": "embeddings"},
}


@pytest.mark.parametrize(
    ("case", "family", "layout"),
    [
        *(pytest.param(case, "llama", ONE_RANK, marks=slow) for case in BESIDE_LORA),
        *(pytest.param(case, "gpt2", REPLICAS, marks=slow) for case in BESIDE_LORA),
        *(
            pytest.param(case, "gemma3_text", SHARDED, marks=slow)
            for case in BESIDE_LORA
            if "row" in case or case == "dora"
        ),
        pytest.param("tables and norms", "qwen3", SHARDED, marks=slow),
    ],
)
def test_an_adapter_trains_as_in_peft_and_peft_opens_it(tmp_path, rows, data, out, case, family, layout):
    model = tiny.save_model(tmp_path / "model", family)
    keys = SGD | BESIDE_LORA[case] | {"model__lora__rank": 3}
    train(1, model, data, tmp_path / "start", **keys | {"train__lr": 0, "train__steps": 1}).succeeded()
    plain = with_new_tokens(Reference(model)) if "new rows" in case else Reference(model)
    reference = with_peft(model, tmp_path / "start/model")
    assert reference.loss(rows).item() == pytest.approx(plain.loss(rows).item(), rel=1e-5)
    if case == "rslora":
        config = reference.model.peft_config["default"]
        assert config.use_rslora and not any(".0." in name for name in trainable(reference))

    expected = plain_steps(reference, rows)
    output = run_on(layout, model, data, out, **keys, model__lora__merge=True)
    assert_figures(out, expected)
    assert f"Trainable parameters: {sum(it.numel() for it in trainable(reference).values()):,}," in output
    assert_same_adapter(model, out / "model", reference)
    loss = pytest.approx(reference.loss(rows).item(), rel=1e-4)
    assert Reference(out / "merged").loss(rows).item() == loss
    for name, source in (("of-checkpoint", out), ("of-folder", out / "model")):
        stagerun(["export", str(source), str(tmp_path / name), "--merge"])
        assert_close(weights(tmp_path / name), weights(out / "merged"), tolerance=1e-6)
    infer(2, out / "model", data, tmp_path / "scores").succeeded()
    scores = [line["logprob"] for line in read_lines(tmp_path / "scores/results.jsonl")]
    assert scores == pytest.approx([reference.logprobs(row).sum().item() for row in rows], rel=1e-4)


@slow
def test_dora_with_dropout_new_rows_and_muon_resume_to_the_bit(job, tmp_path, out):
    keys = TOKEN_KEYS | {"model__lora__rank": 2, "model__lora__dora": True, "model__lora__dropout": 0.2}
    keys |= {
        "model__unfreeze": "norms",
        "model__freeze": "h.0",
        "train__optimizer": "muon",
        "train__steps": 5,
    }
    job.run(tmp_path / "unbroken", **keys).succeeded()
    job.run(out, faults.at_step(2, faults.send()), **keys).stopped()
    job.run(out, **keys | {"model__freeze": "h.1"}).refused("model.freeze was 'h.0'")
    job.run(out, **keys).succeeded()
    ours, theirs = (load_file(it / "model/adapter_model.safetensors") for it in (out, tmp_path / "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@slow
def test_dora_and_an_unfrozen_layer_on_nf4_score_as_they_trained(tmp_path, data, out):
    model = tiny.save_model(tmp_path / "model")
    keys = SGD | {"model__lora__rank": 2, "model__quantize": "nf4", "data__eval_path": data}
    train(2, model, data, tmp_path / "plain", **keys, model__unfreeze="2.mlp").succeeded()
    train(2, model, data, out, **keys, model__unfreeze="2.mlp", model__lora__dora=True).succeeded()
    assert metrics(out)[0]["loss"] == pytest.approx(metrics(tmp_path / "plain")[0]["loss"], rel=1e-5)
    assert metrics(out)[-1]["loss"] < metrics(out)[0]["loss"]
    train(1, out / "model", data, tmp_path / "further", **keys).succeeded()
    assert metrics(tmp_path / "further")[0]["loss"] == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)


@slow
@pytest.mark.parametrize("family", ["mistral3", "llama4", "qwen3_5"])
@pytest.mark.parametrize(
    "keys", [{"model__freeze": "layers.0,embeddings"}, {"model__lora__rank": 2, "model__unfreeze": "norms"}]
)
def test_a_wrapper_takes_new_tokens_and_keeps_its_towers(tmp_path, rows, data, out, family, keys):
    model = families.save(tmp_path / "model", family)
    keys = (
        SGD
        | keys
        | {"model__new_tokens": "ab,fg," + ",".join(f"<{n}>" for n in range(60)), "data__eval_path": data}
    )
    train(2, model, data, out, **keys).succeeded()
    whole = out / "model"
    if "model__lora__rank" in keys:
        stagerun(["export", str(out / "model"), str(whole := tmp_path / "merged"), "--merge"])
        assert json.loads((out / "model/adapter_config.json").read_text())["trainable_token_indices"]
        from peft import PeftModel

        reference = Reference(model)
        reference.tokenizer = Reference(whole).tokenizer
        reference.model.resize_token_embeddings(len(reference.tokenizer))
        reference.model = PeftModel.from_pretrained(reference.model, out / "model")
        assert reference.loss(rows).item() == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-4)
    assert Reference(whole).loss(rows).item() == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-4)
    assert weights(whole).keys() == weights(model).keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.freeze=embed_token"], "Did you mean 'embed_tokens'"),
        (["model.freeze=*"], "leaves nothing to train"),
        (["model.unfreeze=head"], "nothing is frozen"),
        (["model.lora.rank=2", "model.freeze=layers"], "LoRA has no layer"),
        (["model.lora.rank=2", "model.unfreeze=q_proj.bias"], "only whole modules"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, words, message):
    tiny.config("llama", attention_bias=True).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=message):
        stagerun(["plan", "--model", str(tmp_path), *words])


def test_the_plan_counts_no_state_and_no_activations_for_frozen_layers(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8, "head_dim": 128}
    tiny.config("llama", **sizes).save_pretrained(tmp_path)

    def first_rank(*words):
        stagerun(["plan", "--model", str(tmp_path), "model.precision=bf16", "parallel.cut=4,4", *words])
        row = next(it for it in capsys.readouterr().out.splitlines() if "embedding + layers" in it)
        return [float(it) for it in row.split()[2:4]]

    (state, activations), (all_state, all_activations) = (
        first_rank("model.freeze=embeddings,layers.0-3"),
        first_rank(),
    )
    assert state == pytest.approx(all_state * 2 / 18, rel=0.02) and activations < all_activations / 2
