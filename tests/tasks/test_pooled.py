"""Embeddings and classifiers."""

import json

import pytest
import shell
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stagerun.cli.data import describe
from stagerun.common.errors import JobError
from stagerun.data.encode.labels import Labels
from stagerun.data.read.shapes import open_rows
from stagerun.spec.job import Data
from stagerun.spec.load import load_job

ROWS = [
    {"text": row["completion"], "label": ["no", "yes", "maybe"][n % 3]} for n, row in enumerate(tiny.rows(13))
]
ONE_STEP = {"train__task": "classify", "train__steps": 1, "train__optimizer": "sgd", "train__clip": 0}
ONE_STEP |= {"data__micro_tokens": 64, "train__microbatches": 4, "train__lr": 0.5}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("labelled") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def classifier(llama, tmp_path_factory):
    """As plain transformers saves one."""
    torch.manual_seed(0)
    names = dict(enumerate(["yes", "no", "maybe"]))
    model = AutoModelForSequenceClassification.from_pretrained(llama, id2label=names, pad_token_id=1)
    model.score.weight.data *= 20
    model.save_pretrained(folder := tmp_path_factory.mktemp("classifier"))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def logits_of(model, folder, pooling="last"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([tokenizer(row["text"]).input_ids]) for row in ROWS]
    if pooling == "last":
        return torch.cat([model(tokens).logits for tokens in rows])
    return torch.cat([model.score(model.base_model(tokens).last_hidden_state.mean(1)) for tokens in rows])


def assert_predicts_as(model, folder, out, pooling="last"):
    names = list(model.config.id2label.values())
    wanted = logits_of(model, folder, pooling).softmax(1).tolist()
    for result, probs in zip(read_lines(out / "results.jsonl"), wanted, strict=True):
        assert result["probs"] == pytest.approx(dict(zip(names, probs, strict=True)), abs=1e-5)
        assert str(result["predicted"]) == names[probs.index(max(probs))]


@pytest.mark.parametrize(
    ("family", "ranks", "pp", "pooling"),
    [("llama", 1, 1, "first"), ("gpt2", 2, 2, "last"), ("opt", 3, 3, "mean"), ("mamba", 4, 2, "mean")],
)
def test_embeddings_equal_the_plain_models(tmp_path, labelled, out, family, ranks, pp, pooling):
    model = tiny.save_model(tmp_path / "model", family)
    reference = Reference(model)
    # The head is never read.
    tensors = load_file(model / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "lm_head" not in k}, model / "model.safetensors")
    keys = {"parallel__pp": pp, "parallel__shard": ranks > pp, "infer__normalize": pooling == "last"}
    infer(
        ranks,
        model,
        labelled,
        out,
        infer__task="embed",
        infer__pooling=pooling,
        data__micro_tokens=40,
        **keys,
    ).succeeded()
    for row, result in zip(ROWS, read_lines(out / "results.jsonl"), strict=True):
        wanted = reference.embed(row["text"], pooling)
        wanted = F.normalize(wanted, dim=0) if pooling == "last" else wanted
        torch.testing.assert_close(torch.tensor(result["embedding"]), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("ranks", "pp", "shard"), [(1, 1, False), (3, 3, False), pytest.param(4, 2, True, marks=pytest.mark.slow)]
)
def test_a_step_and_its_probabilities_equal_transformers_classifier(
    classifier, labelled, tmp_path, out, ranks, pp, shard
):
    layout = {"parallel__pp": pp, "parallel__shard": shard}
    train(ranks, classifier, labelled, out, data__eval_path=labelled, **ONE_STEP, **layout).succeeded()
    model = AutoModelForSequenceClassification.from_pretrained(classifier)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    classes = torch.tensor([["yes", "no", "maybe"].index(row["label"]) for row in ROWS])
    loss = F.cross_entropy(logits_of(model, classifier), classes)
    loss.backward()
    ours, report = AutoModelForSequenceClassification.from_pretrained(out / "model", output_loading_info=True)
    assert not any(report.values()) and ours.config.label2id == {"yes": 0, "no": 1, "maybe": 2}
    gradients = {
        name: (before[name] - parameter.detach()) / 0.5 for name, parameter in ours.named_parameters()
    }
    assert_close(gradients, {name: parameter.grad for name, parameter in model.named_parameters()}, 1e-3)
    [line] = metrics(out)
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert line["eval_accuracy"] == pytest.approx(
        (logits_of(ours, classifier).argmax(1) == classes).sum().item() / 13
    )
    infer(ranks, out / "model", labelled, tmp_path / "scores", infer__task="classify", **layout).succeeded()
    assert_predicts_as(ours, out / "model", tmp_path / "scores")


@pytest.mark.slow
def test_a_new_head_with_integer_labels_and_a_mean_survives_a_resume_and_an_export(gpt2, tmp_path, out):
    data = tmp_path / "rows.csv"
    data.write_text(
        "Text;Stars\n" + "".join(f"{row['text']};{[10, 2, 1][n % 3]}\n" for n, row in enumerate(ROWS))
    )
    keys = ONE_STEP | {"data__label": "stars", "train__pooling": "mean", "train__lr_schedule": "constant"}
    assert "transformers pools the last token" in train(2, gpt2, data, out, **keys).succeeded().output
    train(1, gpt2, data, out, **keys | {"train__steps": 2, "train__pooling": "last"}).refused(
        "holds another run"
    )
    train(3, gpt2, data, out, **keys | {"train__steps": 2}).succeeded()
    train(1, gpt2, data, tmp_path / "whole", **keys | {"train__steps": 2}).succeeded()
    assert [line["loss"] for line in metrics(out)] == pytest.approx(
        [line["loss"] for line in metrics(tmp_path / "whole")], rel=1e-4
    )
    shell.run("stagerun", "export", out, tmp_path / "exported")
    model = AutoModelForSequenceClassification.from_pretrained(out / "model")
    assert model.config.id2label == {0: "1", 1: "2", 2: "10"}
    infer(2, tmp_path / "exported", data, tmp_path / "scores", infer__task="classify").succeeded()
    assert_predicts_as(model, out / "model", tmp_path / "scores", "mean")
    assert isinstance(read_lines(tmp_path / "scores/results.jsonl")[0]["predicted"], int)


def test_an_adapter_trains_with_its_head_and_opens_in_peft(llama, labelled, tmp_path, out):
    keys = ONE_STEP | {"model__lora__rank": 2, "model__lora__merge": True, "train__steps": 2}
    train(2, llama, labelled, out, **keys).succeeded()
    names = json.loads((out / "model/classifier.json").read_text())["labels"]
    base = AutoModelForSequenceClassification.from_pretrained(llama, id2label=dict(enumerate(names)))
    infer(2, out / "model", labelled, tmp_path / "scores", infer__task="classify").succeeded()
    assert_predicts_as(PeftModel.from_pretrained(base, out / "model"), llama, tmp_path / "scores")
    merged = AutoModelForSequenceClassification.from_pretrained(out / "merged")
    assert_predicts_as(merged, llama, tmp_path / "scores")
    tokenizer = AutoTokenizer.from_pretrained(out / "merged")
    batch = tokenizer([row["text"] for row in ROWS], padding=True, return_tensors="pt")
    torch.testing.assert_close(merged(**batch).logits, logits_of(merged, llama))


def test_the_data_command_shows_each_rows_class(llama, labelled, capsys):
    describe(load_job("train", ["train.task=classify"], model=str(llama), data=str(labelled)), True, 2)
    output = capsys.readouterr().out
    assert "maybe 4, no 5, yes 4" in output and "Class: yes" in output and "⟦" not in output


def test_a_language_model_and_a_classifier_are_not_taken_for_each_other(llama, classifier, labelled, out):
    infer(1, classifier, labelled, out).refused("Set infer.task=classify")
    infer(1, llama, labelled, out, infer__task="classify").refused("is no classifier")


def labels_of(folder, values):
    file = tiny.save_rows(folder / "rows.jsonl", [{"text": "a", "label": value} for value in values])
    return Labels.read(open_rows([str(file)], Data(), "text")[0], "label")


@given(st.lists(st.integers(-2, 12), min_size=2).filter(lambda it: len(set(it)) > 1))
def test_an_integer_label_is_the_same_however_it_was_saved(tmp_path_factory, values):
    for form in (int, float, " {} ".format, "{:.2E}".format):
        labels = labels_of(tmp_path_factory.getbasetemp(), map(form, values))
        assert [int(labels.names()[number]) for number in labels.classes(labels.names())] == values
        assert list(map(int, labels.names())) == sorted(set(values))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["good", "bad", "Good"], "line 3: the label 'Good' differs from 'good' only in letter case"),
        (["good", ""], "line 2: the label in the column 'label' is empty"),
        (["good", ["a"]], "must hold one label"),
        (["good", "good"], "Every row has the label 'good'"),
        ([0.5, 1], "no regression"),
    ],
)
def test_labels_that_cannot_be_classes_are_refused(tmp_path, values, message):
    with pytest.raises(JobError, match=message):
        labels_of(tmp_path, values).names()


def test_a_label_that_only_one_row_has_is_pointed_out(tmp_path):
    [lone] = labels_of(tmp_path, ["bad", "good", "good.", "bad", "good"]).lone()
    assert lone.startswith("'good.'") and lone.endswith("line 3)")


def test_listed_classes_take_any_letter_case_or_their_numbers(tmp_path):
    assert labels_of(tmp_path, ["GOOD", 0, "bad", 1]).classes(["bad", "good"]).tolist() == [1, 0, 0, 1]
    with pytest.raises(
        JobError, match=r"line 2: the label 'god' is none of the classes.*Did you mean 'good'"
    ):
        labels_of(tmp_path, ["bad", "god"]).classes(["bad", "good"])
