"""An adapter, or a checkpoint, as the model that a job starts from."""

import shutil
import warnings

import pytest
import tiny
import torch
from faults import at_step, send
from peft import IA3Config, LoraConfig, get_peft_model
from plain_training import (
    ONE_RANK,
    REPLICAS,
    SGD,
    SHARDED,
    assert_figures,
    assert_same_adapter,
    plain_steps,
    run_on,
    with_peft,
)
from ranks import infer, metrics, read_lines, train
from reference import Reference, load
from safetensors.torch import load_file
from steps import assert_reference_scores

from stagerun.cli.main import main as stagerun

slow = pytest.mark.slow
MADE_BY_PEFT = {
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"layers.1.mlp.up_proj": 2},
        "layers_to_transform": [1, 2],
    },
    "dora and biases": {"use_dora": True, "bias": "all"},
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "tied saved tables": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "matrices on both ends": {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
    "new tokens": {"trainable_token_indices": [70, 261]},
}


def made_by_peft(base, folder, options):
    model = load(base)
    if "trainable_token_indices" in options:
        model.resize_token_embeddings(262)
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<a>", "<b>", "<c>", "<d>"])
        tokenizer.save_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(
            model, LoraConfig(**{"target_modules": ["v_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options)
        )
        for parameter in adapted.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        adapted.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("case", "tied", "layout"),
    [
        ("patterns", False, ONE_RANK),
        *(pytest.param(case, True, REPLICAS, marks=slow) for case in MADE_BY_PEFT),
        *(pytest.param(case, False, SHARDED, marks=slow) for case in ("matrices on both ends", "new tokens")),
    ],
)
def test_an_adapter_that_peft_made_is_merged_scored_and_trained_further(
    tmp_path, rows, data, out, capfd, case, tied, layout
):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=tied, attention_bias=True)
    adapter = made_by_peft(base, tmp_path / "adapter", MADE_BY_PEFT[case])
    reference = with_peft(base, adapter)
    capfd.readouterr()
    stagerun(["export", str(adapter), str(tmp_path / "merged"), "--merge"])
    dtype, where = "".join(capfd.readouterr()).splitlines()
    assert "exported in fp32" in dtype and where == f"The merged model is in {tmp_path / 'merged'}"
    assert Reference(tmp_path / "merged").loss(rows).item() == pytest.approx(
        reference.loss(rows).item(), rel=1e-5
    )
    infer(2, adapter, data, tmp_path / "scores").succeeded()
    assert_reference_scores(tmp_path / "merged", rows, tmp_path / "scores")

    expected = plain_steps(reference, rows)
    run_on(layout, adapter, data, out, **SGD)
    assert_figures(out, expected)
    assert_same_adapter(base, out / "model", reference)
    stagerun(["export", str(out), str(tmp_path / "later"), "--merge"])
    assert Reference(tmp_path / "later").loss(rows).item() == pytest.approx(
        reference.loss(rows).item(), rel=1e-4
    )


@slow
def test_an_adapter_keeps_its_form_and_may_gain_tokens_and_modules(llama, rows, data, tmp_path, out):
    keys = SGD | {"model__lora__rank": 2, "model__lora__targets": "v_proj", "model__new_tokens": "<a>"}
    train(1, llama, data, tmp_path / "first", **keys).succeeded()
    first = tmp_path / "first/model"
    train(1, first, data, out, model__lora__rank=4).refused("is an adapter with model.lora.rank=2")
    train(1, first, data, out, model__lora__targets="q_proj").refused("of other layers")
    train(1, first, data, out, model__unfreeze="v_proj").refused("which " + str(first) + " adapts")
    more = {"model__new_tokens": "<b>,<c>,<d>", "model__unfreeze": "norms", "model__freeze": "layers.0"}
    train(2, first, data, out, **keys | more, data__eval_path=data).succeeded()
    assert with_peft(llama, out / "model").loss(rows).item() == pytest.approx(
        metrics(out)[-1]["eval_loss"], rel=1e-5
    )
    before, after = (load_file(it / "adapter_model.safetensors") for it in (first, out / "model"))
    same = [name for name in before if ".lora_" in name and torch.equal(before[name], after[name])]
    assert len(same) == 2 and all(".layers.0." in name for name in same)


def test_an_adapter_that_is_no_plain_lora_is_refused(llama, data, tmp_path, out):
    config = IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    get_peft_model(load(llama), config).save_pretrained(tmp_path / "ia3")
    infer(1, tmp_path / "ia3", data, out).refused("it is IA3, and not LoRA")
    made_by_peft(llama, tmp_path / "pissa", {"init_lora_weights": "pissa"})
    with pytest.raises(SystemExit, match="changed the base's weights"):
        stagerun(["export", str(tmp_path / "pissa"), str(out / "merged"), "--merge"])
    with pytest.raises(SystemExit, match="add --merge"):
        stagerun(["export", str(tmp_path / "pissa"), str(out / "merged")])


@slow
@pytest.mark.parametrize("first_keys", [{}, {"model__freeze": "layers.0-1"}, {"model__lora__rank": 2}])
def test_a_checkpoint_is_a_model_and_the_run_outlives_it(tmp_path, rows, data, out, capsys, first_keys):
    base, first = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "first"
    train(
        2,
        base,
        data,
        first,
        **SGD | first_keys,
        checkpoint__every=1,
        checkpoint__keep=3,
        model__export_dtype="",
    ).succeeded()
    checkpoint, exact = first / "checkpoints/step-2", tmp_path / "exact"
    stagerun(["export", str(checkpoint), str(exact), "--merge", "--dtype=fp32"])
    infer(2, checkpoint, data, tmp_path / "scores").succeeded()
    assert_reference_scores(exact, rows, tmp_path / "scores")
    stagerun(["plan", "--model", str(checkpoint), "--data", str(data)])
    assert ("LoRA has" in capsys.readouterr().out) == ("model__lora__rank" in first_keys)

    keys = SGD | {"model__lora__rank": 2, "model__export_dtype": "", "data__eval_path": data}
    train(3, checkpoint, data, out, at_step(1, send()), **keys).stopped()
    assert metrics(out)[0]["loss"] == pytest.approx(metrics(first)[2]["loss"], rel=1e-5)
    train(2, first / "checkpoints/step-1", data, out, **keys).refused("began from another checkpoint")
    shutil.rmtree(first)
    train(2, checkpoint, data, tmp_path / "other", **keys).refused("There is no checkpoint")
    train(2, checkpoint, data, out, **keys).succeeded()
    assert with_peft(base, out / "model").loss(rows).item() == pytest.approx(
        metrics(out)[-1]["eval_loss"], rel=1e-5
    )
    stagerun(["export", str(out), str(tmp_path / "merged"), "--merge"])
    assert {it.dtype for it in load_file(tmp_path / "merged/model.safetensors").values()} == {torch.bfloat16}
    train(1, out / "checkpoints/step-3", data, tmp_path / "third", **SGD).succeeded()
    assert metrics(tmp_path / "third")[0]["loss"] == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)


@slow
def test_a_classifier_trains_on_from_a_language_adapter_and_from_its_own(llama, data, tmp_path, out):
    train(1, llama, data, tmp_path / "language", **SGD, model__lora__rank=2).succeeded()
    labelled = [{"text": row["completion"], "label": "ab"[n % 2]} for n, row in enumerate(tiny.rows(12))]
    file = tiny.save_rows(tmp_path / "labelled.jsonl", labelled)
    keys = SGD | {"train__task": "classify", "data__eval_path": file}
    train(2, tmp_path / "language/model", file, out, **keys).succeeded()
    train(2, out / "model", file, tmp_path / "further", **keys).succeeded()
    assert metrics(tmp_path / "further")[0]["loss"] == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-5)
    train(1, out / "model", data, tmp_path / "wrong").refused("is a classifier's adapter")
    stagerun(["export", str(out / "model"), str(tmp_path / "merged"), "--merge"])
    for name, model in (("a", out / "model"), ("b", tmp_path / "merged")):
        infer(2, model, file, tmp_path / name, infer__task="classify").succeeded()
    one, other = ([line["probs"]["a"] for line in read_lines(tmp_path / it / "results.jsonl")] for it in "ab")
    assert one == pytest.approx(other, abs=1e-5)
