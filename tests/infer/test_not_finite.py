"""A NaN fails its own row and no other, and never makes a file invalid JSON."""

import json
import math
from functools import partial

import faults
import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from ranks import infer, train
from reference import Reference
from transformers import AutoModelForSequenceClassification

from stagerun.models.kernels import tiled
from stagerun.store.results.lines import ResultsFile
from stagerun.tasks.causal_lm import CausalLM

POISON = "#"
TEXTS = [row["completion"] for row in tiny.rows(14)]
BAD = [2, 9]
TEXTS[2], TEXTS[9] = f"abcdefgh abcdefgh {POISON} ab", f"a{POISON}bcd"


def _refuse(word):
    raise AssertionError(f"{word} is not JSON.")


def strict_lines(path):
    return [json.loads(line, parse_constant=_refuse) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """The embedding of one token is NaN. The model never writes that token itself."""
    folder = tiny.save_model(tmp_path_factory.mktemp("poisoned"), num_hidden_layers=2)
    model, token = Reference(folder).model, tiny.tokenizer().convert_tokens_to_ids(POISON)
    model.get_input_embeddings().weight.data[token] = torch.nan
    model.get_output_embeddings().weight.data[token] = 0
    model.save_pretrained(folder)
    return folder


def run(ranks, model, out, texts=TEXTS, **keys):
    """The results of the good rows, once just the bad ones are seen to have failed."""
    data = tiny.save_rows(out.with_suffix(".jsonl"), [{"text": text} for text in texts])
    outcome = infer(ranks, model, data, out, **keys).succeeded()
    lines = strict_lines(out / "results.jsonl")
    failed = [line for line in lines if "error" in line]
    assert [line["row"] for line in failed] == BAD and "2 with an error" in outcome.output
    assert all(line.keys() == {"row", "input", "error"} and "not finite" in line["error"] for line in failed)
    return [line for line in lines if "error" not in line]


@pytest.mark.parametrize(("ranks", "pp"), [(1, 1), (2, 2)])
def test_generation_fails_the_row_and_not_those_that_take_its_slot(poisoned, out, ranks, pp):
    keys = {"infer__rows_in_flight": 4, "infer__max_new_tokens": 5, "parallel__pp": pp}
    reference = Reference(poisoned)
    for line in run(ranks, poisoned, out, infer__task="generate", **keys):
        wanted = reference.generate(reference.tokenizer(line["input"]["text"]).input_ids, 5)
        assert (line["generated"], line["finish"], line["tokens"]) == wanted


@pytest.mark.parametrize("before", [None, faults.with_no_c_compiler])
@pytest.mark.parametrize("task", ["generate", "score"])
def test_a_row_that_fails_spoils_none_that_share_its_prefix(poisoned, tmp_path, out, task, before):
    """In plain torch's attention, the NaN reaches the prompt's earlier tokens too."""
    ends = [POISON, "a", "b" + POISON, "c", "d"]
    rows = [{"prompt": "abcdefgh " * 3 + end + "e", "completion": "fg"} for end in ends]
    keys = {"infer__task": task, "infer__rows_in_flight": 2}
    if task == "generate":
        keys["infer__max_new_tokens"] = 3
    outcome = infer(
        1, poisoned, tiny.save_rows(tmp_path / "rows.jsonl", rows), out, before, **keys
    ).succeeded()
    assert "Shared prefixes" in outcome.output
    assert [line["row"] for line in strict_lines(out / "results.jsonl") if "error" in line] == [0, 2]


def _attend_to_whole_packs():
    """As FlexAttention does on a GPU: other documents' values get a weight of zero, and 0 * NaN is NaN."""
    attend = tiled.attend
    tiled.attend = lambda query, key, value, *rest: attend(query, key, value, *rest) + 0 * value.sum()


@pytest.mark.parametrize(("ranks", "before"), [(1, None), (2, _attend_to_whole_packs)])
def test_scoring_fails_the_row_and_not_those_in_its_pack(poisoned, out, ranks, before):
    reference = Reference(poisoned)
    for line in run(ranks, poisoned, out, before=before, infer__token_logprobs=True):
        assert line["logprob"] == pytest.approx(reference.logprobs(line["input"]).sum().item(), rel=1e-5)


def test_a_split_row_fails_whichever_piece_is_not_finite(poisoned, out):
    texts = [*TEXTS[:9], POISON + "a" * 30, *TEXTS[10:]]
    run(1, poisoned, out, texts, data__overlong="split", data__micro_tokens=12)


def test_embedding_and_classifying_fail_the_row_and_not_those_in_its_pack(poisoned, tmp_path, out):
    reference = Reference(poisoned)
    for line in run(1, poisoned, out, before=_attend_to_whole_packs, infer__task="embed"):
        torch.testing.assert_close(
            torch.tensor(line["embedding"]), reference.embed(line["input"]["text"], "mean")
        )
    classifier, folder = AutoModelForSequenceClassification.from_pretrained(poisoned), tmp_path / "classifier"
    classifier.save_pretrained(folder)
    reference.tokenizer.save_pretrained(folder)
    for line in run(1, folder, tmp_path / "classes", before=_attend_to_whole_packs, infer__task="classify"):
        tokens = torch.tensor([reference.tokenizer(line["input"]["text"]).input_ids])
        assert list(line["probs"].values()) == pytest.approx(
            classifier(tokens).logits[0].softmax(0).tolist(), abs=1e-5
        )


def test_an_unused_column_that_is_not_finite_becomes_null(llama, tmp_path, out):
    cells = [(math.nan, [1.5, -math.inf]), (0.5, [math.inf])]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "NaN", "x": x, "y": {"z": z}} for x, z in cells])
    assert "0 with an error" in infer(1, llama, data, out, infer__parquet=True).succeeded().output
    lines = strict_lines(out / "results.jsonl")
    assert [line["input"] for line in lines] == [
        {"text": "NaN", "x": None, "y": {"z": [1.5, None]}},
        {"text": "NaN", "x": 0.5, "y": {"z": [None]}},
    ]
    assert pq.read_table(out / "results.parquet").to_pylist() == lines


def test_a_field_of_the_users_task_that_is_not_finite_is_null_with_an_error(tmp_path):
    results = ResultsFile(tmp_path / "results.jsonl", iter([np.float32("nan"), "b", "c"]))
    vector = np.float32([0.5, 2])
    found = [{"embedding": vector}, {"embedding": vector * np.float32([1, np.inf])}, {"a": 1, "b": math.nan}]
    results.add(dict(enumerate(found)))
    assert strict_lines(tmp_path / "results.jsonl") == [
        {"row": 0, "input": None, "embedding": [0.5, 2]},
        {"row": 1, "input": "b", "embedding": [0.5, None], "error": "The task's 'embedding' is not finite."},
        {"row": 2, "input": "c", "a": 1, "b": None, "error": "The task's 'b' is not finite."},
    ]
    assert results.summary.errors == 2


def _add_odd_figures(restored):
    CausalLM.loss = lambda _, outputs, batch: (outputs.sum(), {"ratio": math.nan, "best": -math.inf})
    CausalLM.state_dict = lambda _: {"best": [math.inf, 0.5], "name": "NaN"}
    CausalLM.load_state_dict = lambda _, state: restored.write_text(repr(state))


def test_training_writes_valid_json_and_restores_a_state_that_is_not_finite(llama, data, tmp_path, out):
    before = partial(_add_odd_figures, tmp_path / "restored")
    for steps in (1, 2):
        train(1, llama, data, out, before=before, train__steps=steps).succeeded()
    assert [(line["ratio"], line["best"]) for line in strict_lines(out / "metrics.jsonl")] == [
        (None, None)
    ] * 2
    for file in out.rglob("*.json"):
        json.loads(file.read_bytes(), parse_constant=_refuse)
    assert (tmp_path / "restored").read_text() == repr({"best": [math.inf, 0.5], "name": "NaN"})
