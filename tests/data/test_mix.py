"""Several data sets in one job."""

import collections
import itertools
import json

import feeding
import pytest
import tiny
import torch
from faults import at_step, send
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_training import ONE_RANK, SGD, SHARDED, assert_figures, plain_steps, run_on
from ranks import metrics, train
from reference import Reference, assert_close, weights
from runs import figures

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Position
from stagerun.spec.load import load_job

PAIRS, TEXTS = tiny.rows(9), [{"text": row["completion"]} for row in tiny.rows(3, 2)]


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    tiny.save_rows(
        folder / "pairs.jsonl",
        [{"q": it["prompt"], "a": it["completion"], "g": n // 2} for n, it in enumerate(PAIRS)],
    )
    (folder / "texts.csv").write_text("".join(f"0,{row['text']}\n" for row in TEXTS))
    return {
        "data__mix__pairs__path": folder / "pairs.jsonl",
        "data__mix__pairs__prompt": "q",
        "data__mix__pairs__completion": "a",
        "data__mix__texts__path": folder / "texts.csv",
        "data__mix__texts__columns": "g,text",
    }


def weighted(pairs, texts):
    return {"data__mix__pairs__weight": pairs, "data__mix__texts__weight": texts}


def test_every_stretch_has_the_shares_and_a_large_set_is_seen_whole_over_the_epochs(llama, mix):
    rows = feeding.feed(llama, "", **mix | weighted(1, 3)).rows
    epochs = [[rows.place(it[0].row) for it in iter(rows.epoch(n, 7).read, None)] for n in range(3)]
    drawn = list(itertools.chain(*epochs))
    assert all(sum(file.endswith(".csv") for file, _ in drawn[n : n + 4]) == 3 for n in range(33))
    assert sorted(collections.Counter(drawn).values()) == [1] * 9 + [9] * 3
    assert epochs[0] != epochs[1]


@settings(max_examples=12)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([{}, {"data__streaming": True}, {"data__group": "g"}]),
)
def test_it_carries_on_from_any_step(llama, mix, pairs, texts, more):
    keys = {"data__micro_tokens": 72, "data__buffer_rows": 4, "data__shuffle_rows": 3, "train__steps": 9}
    feed = feeding.feed(llama, "", **mix | weighted(pairs, texts) | feeding.in_mode(keys, more))
    batches = list(itertools.islice(feed.batches(2, epochs=None), 9))
    for step, batch in enumerate(batches, 1):
        start = Position.from_json(json.loads(json.dumps(batch.position.to_json())))
        rest = itertools.islice(feed.batches(2, start, epochs=None), 9 - step)
        assert feeding.listed(rest) == feeding.listed(batches[step:])


@pytest.mark.parametrize("layout", [ONE_RANK, pytest.param(SHARDED, marks=pytest.mark.slow)])
def test_a_mix_trains_as_its_rows_do_and_each_set_has_its_own_evaluation(llama, mix, out, layout):
    # So an epoch of 12 rows has each text three times, and a third of the pairs.
    keys = SGD | mix | weighted(1, 3) | {"data__shuffle": False}
    keys |= {f"data__mix__{name}__eval_path": mix[f"data__mix__{name}__path"] for name in ("pairs", "texts")}
    reference, thirds = Reference(llama), iter([PAIRS[:3], PAIRS[3:6], PAIRS[6:]])
    rows = next(thirds) + 3 * TEXTS

    def take_the_next_third():
        rows[:3] = next(thirds, [])

    expected = plain_steps(reference, rows, before_update=take_the_next_third)
    run_on(layout, llama, "", out, **keys)
    assert_figures(out, expected)
    assert_close(weights(out / "model"), dict(reference.model.named_parameters()))
    for name, own in (("eval_loss_pairs", PAIRS), ("eval_loss_texts", TEXTS), ("eval_loss", PAIRS + TEXTS)):
        assert metrics(out)[-1][name] == pytest.approx(reference.loss(own).item(), rel=1e-4)
    assert load_job("train", config=str(out / "config.yaml")).data.mix["texts"]["weight"] == 3
    train(1, llama, "", out, **keys | weighted(1, 2), train__epochs=9).refused("the data's content differs")


@pytest.mark.slow
def test_mixed_streams_resume_to_the_bit(gpt2, mix, tmp_path, out):
    keys = mix | weighted(2, 1) | {"data__streaming": True, "train__steps": 6, "data__micro_tokens": 40}
    keys |= {"model__lora__rank": 2, "train__lr": 0.01, "train__microbatches": 2, "data__buffer_rows": 4}
    train(2, gpt2, "", tmp_path / "unbroken", **keys).succeeded()
    train(2, gpt2, "", out, at_step(3, send()), **keys).stopped()
    assert train(2, gpt2, "", out, **keys).succeeded().output.count("this job read") == 2
    assert figures(out) == figures(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_classifier_takes_the_classes_of_all_sets(llama, tmp_path, out):
    rows = [{"text": it["completion"], "label": "abc"[n % 2 + n // 6]} for n, it in enumerate(tiny.rows(10))]
    keys = SGD | {"train__task": "classify"}
    train(1, llama, tiny.save_rows(tmp_path / "all.jsonl", rows), tmp_path / "plain", **keys).succeeded()
    one = tiny.save_rows(tmp_path / "one.jsonl", rows[:6])
    two = tiny.save_rows(
        tmp_path / "two.jsonl", [{"text": it["text"], "kind": it["label"]} for it in rows[6:]]
    )
    keys |= {"data__mix__a__path": one, "data__mix__b__path": two, "data__mix__b__label": "kind"}
    train(2, llama, "", out, **keys, data__mix__b__eval_path=two).succeeded()
    torch.testing.assert_close(
        *([it["loss"] for it in metrics(run)] for run in (out, tmp_path / "plain")), rtol=1e-4, atol=0
    )
    assert metrics(out)[-1]["eval_accuracy_b"] == metrics(out)[-1]["eval_accuracy"]


def test_stagerun_data_shows_each_set_of_a_job_file(llama, mix, tmp_path, capsys):
    pairs = f"{{path: {mix['data__mix__pairs__path']}, prompt: q, completion: a}}"
    texts = f"{{path: {mix['data__mix__texts__path']}, columns: [g, text]}}"
    (tmp_path / "job.yaml").write_text(f"data:\n  mix:\n    pairs: {pairs}\n    texts: {texts}")
    stagerun(["data", "--config", str(tmp_path / "job.yaml"), "--model", str(llama)])
    shown = capsys.readouterr().out
    assert "pairs 75.0% (1 passes an epoch), texts 25.0%" in shown and "The set texts:" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.mix=a.jsonl,b.jsonl"], "Write each set's keys under its name"),
        (["data.mix.a.path=a.jsonl", "data.mix.a.wieght=1"], "Did you mean 'weight'"),
        (["data.mix.a.path=a.jsonl", "data.mix.a.weight=0"], "data.mix.a.weight cannot be '0'"),
        (["data.mix.a.path=a.jsonl", "data.mix.b.weight=1"], "needs a weight|has no rows"),
        (["data.mix.a.path=a.jsonl", "data.path=b.jsonl"], "data.path is set beside data.mix"),
        (["data.mix.a.path=az://bucket/a.jsonl"], "URLs are not supported"),
        (
            [
                "data.mix.a.path=a.jsonl",
                "data.mix.a.eval_fraction=0.1",
                "train.eval_every=1",
                "train.best=eval_loss_b",
            ],
            "It has eval_loss, eval_loss_a",
        ),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(words, message):
    with pytest.raises(JobError, match=message):
        load_job("train", words, model="m")
