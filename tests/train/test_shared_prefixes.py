"""Rows that begin alike share those tokens, and give the gradients of separate rows."""

import random
import re

import faults
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import infer, metrics, read_lines, train
from reference import Reference, weights
from steps import ONE_STEP, assert_reference_step
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stagerun.data.prefixes import REPEAT_COST, regrouped
from stagerun.data.samples import Sample, join, split
from stagerun.models.shared_prefixes import take

slow = pytest.mark.slow
ONCE = "A pack computes such a prefix once."
KEYS = ONE_STEP | {"data__micro_tokens": 192, "train__microbatches": 8}


@pytest.fixture(scope="module")
def rows():
    """Two system messages, which begin alike too. Some rows are equal, and one is the start of another."""
    draw = random.Random(0)
    stems = ["Be brief. " + "".join(draw.choices("abcdefgh ", k=50)) for _ in range(2)]
    found = [it | {"prompt": draw.choice(stems) + it["prompt"]} for it in tiny.rows(10)]
    return [*found, found[0], {"prompt": stems[0][:30], "completion": stems[0][30:40]}]


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("alike") / "rows.jsonl", rows)


def _count_tokens():
    from stagerun.models.cut.layer_runner import LayerRunner

    run = LayerRunner.run

    def spy(runner, call, carrier, index, *args):
        if not index and len(call.work.inputs):
            print(f"<{'train' if torch.is_grad_enabled() else 'eval'} {len(call.tokens)}>", flush=True)
        return run(runner, call, carrier, index, *args)

    LayerRunner.run = spy
    faults.in_small_pieces()


def computed(output, phase):
    return sum(map(int, re.findall(rf"<{phase} (\d+)>", output.partition("Loading the weights")[2])))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (2, {"parallel__schedule": "zero_bubble_v"}),
        pytest.param(3, {"parallel__schedule": "1f1b", "parallel__recompute": True}, marks=slow),
        pytest.param(2, {"parallel__pp": 1}, marks=slow),
        pytest.param(4, {"parallel__pp": 2, "parallel__shard": True}, marks=slow),
        pytest.param(2, {"data__streaming": True}, marks=slow),
    ],
)
def test_a_step_and_its_evaluation_equal_those_of_separate_rows(llama, rows, data, out, ranks, layout):
    keys = KEYS | layout | {"data__eval_path": data}
    output = train(ranks, llama, data, out, _count_tokens, **keys).succeeded().output
    assert_reference_step(llama, rows, out)
    [line], reference = metrics(out), Reference(out / "model")
    assert line["eval_loss"] == pytest.approx(reference.loss(rows).item(), rel=1e-4)
    assert line["tokens"] == sum(len(reference.encode(row, end=True)[0]) for row in rows)
    assert ONCE in output and 0 < computed(output, "eval") < 0.9 * line["tokens"]
    assert 0 < computed(output, "train") < 0.8 * line["tokens"]


@slow
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "qwen3_moe", "gpt2", "opt"])
def test_windows_caps_sinks_and_learnt_positions(tmp_path, rows, data, out, family):
    model = tiny.save_model(tmp_path / "model", family, summary_first_dropout=0.0)
    output = train(2, model, data, out, _count_tokens, **KEYS).succeeded().output
    assert ONCE in output and computed(output, "train") < 0.8 * metrics(out)[0]["tokens"]
    assert_reference_step(model, rows, out)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=slow)])
def test_with_dropout_only_evaluation_shares(gpt2, llama, data, out, lora):
    keys = (
        KEYS
        | {"data__eval_path": data}
        | ({"model__lora__rank": 2, "model__lora__dropout": 0.1} if lora else {})
    )
    output = train(1, llama if lora else gpt2, data, out, _count_tokens, **keys).succeeded().output
    assert "because of dropout" in output
    assert computed(output, "eval") < metrics(out)[0]["tokens"] <= computed(output, "train")


@slow
def test_a_stored_adapters_dropout_counts_too(llama, data, tmp_path, out):
    train(
        1, llama, data, tmp_path / "first", **KEYS, model__lora__rank=2, model__lora__dropout=0.1
    ).succeeded()
    assert "because of dropout" in train(1, tmp_path / "first/model", data, out, **KEYS).succeeded().output


def test_the_gradients_of_many_repeats_add_up_in_bf16():
    values = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    take(values, 0, torch.zeros(2048, dtype=torch.long)).sum().backward()
    assert values.grad.tolist() == [[2048] * 3, [0] * 3]


def test_rows_with_little_in_common_share_nothing(llama, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(13))
    output = train(1, llama, data, out, _count_tokens, **KEYS).succeeded().output
    assert "repeat the start" not in output and computed(output, "train") >= metrics(out)[0]["tokens"]


def test_a_classifier_trains_and_predicts_as_on_separate_rows(llama, rows, tmp_path, out):
    texts = [{"text": row["prompt"], "label": number % 3} for number, row in enumerate(rows)]
    data, keys = tiny.save_rows(tmp_path / "texts.jsonl", texts), KEYS | {"train__task": "classify"}
    train(1, llama, data, tmp_path / "start", **keys | {"train__lr": 1e-9}).succeeded()
    assert ONCE in train(2, llama, data, out, **keys | {"train__lr": 1}).succeeded().output
    assert (
        ONCE in infer(1, out / "model", data, tmp_path / "results", infer__task="classify").succeeded().output
    )
    tokenizer = AutoTokenizer.from_pretrained(llama)
    start, end = (
        AutoModelForSequenceClassification.from_pretrained(it / "model") for it in (tmp_path / "start", out)
    )

    def logits(model):
        return torch.cat([model(torch.tensor([tokenizer(it["text"]).input_ids])).logits for it in texts])

    torch.nn.functional.cross_entropy(logits(start), torch.tensor([it["label"] for it in texts])).backward()
    for before, after in zip(start.parameters(), end.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, rtol=1e-3, atol=1e-5)
    found = torch.tensor(
        [list(it["probs"].values()) for it in read_lines(tmp_path / "results/results.jsonl")]
    )
    torch.testing.assert_close(found, logits(end).softmax(1), rtol=1e-3, atol=1e-5)


@slow
def test_default_keys_put_rows_with_a_long_prefix_together_on_any_layout(llama, tmp_path):
    stem = "".join(random.Random(1).choices("abcdefgh ", k=450))
    data = tiny.save_rows(
        tmp_path / "rows.jsonl", [it | {"prompt": stem + it["prompt"]} for it in tiny.rows(24)]
    )
    keys = {"train__optimizer": "sgd", "train__lr": 0.1, "train__epochs": 1}
    for ranks in (1, 2):
        job = train(ranks, llama, data, tmp_path / str(ranks), _count_tokens, pinned=False, **keys)
        assert computed(job.succeeded().output, "train") < 0.4 * sum(
            it["tokens"] for it in metrics(tmp_path / str(ranks))
        )
    torch.testing.assert_close(weights(tmp_path / "1/model"), weights(tmp_path / "2/model"))


documents = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=24)


def samples_of(lists):
    return [Sample(np.array(it), np.arange(len(it)) > 0, row // 2) for row, it in enumerate(lists)]


@given(documents)
def test_each_prefix_is_computed_once_but_for_a_documents_last_token(lists):
    pack, seen = join(samples_of(lists)), {}
    prefixes = [(tuple(it[:end]), end == len(it)) for it in lists for end in range(1, len(it) + 1)]
    for position, ((prefix, is_last), source) in enumerate(zip(prefixes, pack.sources, strict=True)):
        assert prefixes[source][0] == prefix and pack.sources[source] == source
        assert (source == position) == (is_last or prefix not in seen)
        seen[prefix] = position


@given(documents, st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_regrouping_keeps_every_document_and_every_pair_within_the_budget(lists, pairs, stages, replicas):
    samples = samples_of([[7] * 40 * it[0] + it for it in lists])
    packs = [join(samples[at : at + 2 * pairs]) for at in range(0, len(samples), 2 * pairs)]
    found = regrouped(packs, budget := max(map(len, packs)), stages, replicas)
    assert len(found) <= len(packs)
    assert all(len(it) - (1 - REPEAT_COST) * it.repeated_tokens <= budget for it in found)
    back = sorted(
        ((it.row, number, it.tokens.tolist()) for number, pack in enumerate(found) for it in split(pack)),
        key=lambda it: it[0],
    )
    assert [tokens for *_, tokens in back] == [it.tokens.tolist() for it in samples]
    assert len({(row, number) for row, number, _ in back}) == samples[-1].row + 1


def test_rows_that_begin_alike_meet():
    samples = [Sample(np.array([row % 2] * 90 + [row]), np.arange(91) > 0, row) for row in range(8)]
    packs = [join(samples[at : at + 2]) for at in range(0, 8, 2)]
    assert [it.rows for it in regrouped(packs, 182, 1, 1)] == [(0, 2, 4, 6), (1, 3, 5, 7)]
    assert [it.rows for it in regrouped(packs, 182, 4, 1)] == [(0, 2), (4, 6), (1, 3), (5, 7)]
