"""The rate, the size of a step and the length that a job gets where it sets none."""

import datetime
import json
import signal

import numpy as np
import pytest
import tiny
from faults import at_step, send
from ranks import metrics, train

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.models.weights.opening import open_source
from stagerun.runtime.default_keys import chosen_keys, with_keys
from stagerun.runtime.open_data import open_feeds
from stagerun.spec.load import load_command, load_job
from stagerun.spec.resuming import keys_with_values
from stagerun.telemetry.console import Console

SIZES = ("train.microbatches", "data.micro_tokens", "train.epochs")


def rows_of(path, lengths, **columns):
    generator = np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(3, 23, length).tolist()} for length in lengths]
    for name, values in columns.items():
        rows = [row | {name: value} for row, value in zip(rows, values, strict=True)]
    return tiny.save_rows(path, rows)


def feed_of(job):
    return open_feeds(job, open_source(job), True, Console(speaks=False), datetime.date.today(), {})[0]


def choose(model, data, words=""):
    job, given = load_command("train", words.split(), model=str(model), data=str(data))
    return job, chosen_keys(job, feed_of(job), keys_with_values(given))


@pytest.mark.parametrize(
    ("count", "words", "sizes"),
    [
        (40, "", (2, 128, 3)),
        (400, "", (2, 128, 1)),
        (6400, "", (4, 512, 1)),
        (40, "train.microbatches=2", (None, 128, 3)),
        (40, "data.micro_tokens=64", (4, None, 3)),
        (40, "data.micro_tokens=2048 train.microbatches=8", (None, None, None)),
        (40, "train.microbatches=2 train.microbatches= train.epochs=1", (2, 128, None)),
        (40, "train.steps=9", (2, 128, None)),
        (40, "train.steps=9 data.streaming=true", (None, None, None)),
        (40, "parallel.pp=2", (2, 128, 3)),
        pytest.param(60_000, "", (8, 2048, 1), marks=pytest.mark.slow),
    ],
)
def test_unset_keys_follow_the_data(llama, tmp_path, count, words, sizes):
    _, chosen = choose(llama, rows_of(tmp_path / "rows.jsonl", [32] * count), words)
    assert tuple(map(chosen.get, SIZES)) == sizes


@pytest.mark.parametrize("overlong", ["auto", "truncate", "split", "drop"])
@pytest.mark.parametrize("longest", [200, 2100])
def test_a_smaller_pack_cuts_and_drops_nothing_more(llama, tmp_path, overlong, longest):
    data = rows_of(tmp_path / "rows.jsonl", [4] * 300 + [longest])
    job, chosen = choose(llama, data, f"data.overlong={overlong}")
    # A resumed run opens its data with the chosen keys.
    usual, smaller = (feed_of(it).rows.lengths_over(0).tolist() for it in (job, with_keys(job, chosen)))
    assert usual == smaller and chosen["data.micro_tokens"] < 2048 + (longest > 2048)


@pytest.mark.parametrize(
    ("count", "words", "rate"),
    [
        (8, "train.task=dpo", 1e-5),
        (1600, "train.task=dpo", 1e-6),
        (8, "train.task=orpo model.lora.rank=2", 1.6e-4),
        (8, "train.task=dpo train.steps=900", 1e-6),
        (8, "train.task=dpo train.epochs=200", 1e-6),
        (8, "train.task=dpo train.lr=3e-7", None),
        (8, "train.task=reward", 1e-4),
    ],
)
def test_a_short_run_on_preferences_has_a_higher_rate(llama, tmp_path, count, words, rate):
    rows = [{"prompt": "abc " * 4, "chosen": "de", "rejected": "fg"}] * count
    assert choose(llama, tiny.save_rows(tmp_path / "pairs.jsonl", rows), words)[1].get("train.lr") == rate


def test_a_pack_holds_the_largest_group(llama, tmp_path):
    data = rows_of(tmp_path / "rows.jsonl", [10] * 60, topic=[0] * 30 + list(range(1, 31)))
    assert choose(llama, data, "data.group=topic")[1]["data.micro_tokens"] == 320


def test_a_mix_goes_by_all_its_sets(llama, tmp_path):
    words = [f"data.mix.{name}.path={rows_of(tmp_path / f'{name}.jsonl', [32] * 200)}" for name in "ab"]
    job, given = load_command("train", words, model=str(llama))
    assert tuple(map(chosen_keys(job, feed_of(job), given).get, SIZES)) == (2, 128, 1)


def test_stagerun_data_prints_what_the_job_would_choose(llama, tmp_path, capsys):
    data = rows_of(tmp_path / "rows.jsonl", [32] * 40)
    stagerun(["data", "--model", str(llama), "--data", str(data), "model.lora.rank=4"])
    output = capsys.readouterr().out
    assert "train.lr=0.0002 train.microbatches=2 data.micro_tokens=128 train.epochs=3" in output
    assert "Steps in an epoch: 5," in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.eval_every=often", "train.eval_every cannot be 'often'"),
        ("train.eval_every=-1", "train.eval_every cannot be '-1'"),
        ("train.epochs=many", "train.epochs cannot be 'many'"),
        ("train.task=dpo train.min_lr=2e-6", "above the peak, train.lr=1e-06"),
    ],
)
def test_refused(words, message):
    with pytest.raises(JobError, match=message):
        load_job("train", words.split(), model="m", data="d")


@pytest.mark.slow
def test_a_run_records_its_keys_and_evaluates_each_epoch_on_any_layout(llama, tmp_path):
    data, held = rows_of(tmp_path / "rows.jsonl", [32] * 36), rows_of(tmp_path / "held.jsonl", [9] * 3)
    keys = {"pinned": False, "data__eval_path": held, "train__eval_every": "epoch"}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert "data.micro_tokens=128" in train(1, llama, data, whole, **keys).succeeded().output
    recorded = json.loads((whole / "run.json").read_text())["keys"]
    assert [recorded[key] for key in ("train.lr", *SIZES)] == [2e-5, 2, 128, 3]
    assert [it["step"] for it in metrics(whole) if "eval_loss" in it] == [5, 10, 15]
    assert [it["tokens"] for it in metrics(whole)] == [256, 256, 256, 256, 128] * 3

    train(2, llama, data, broken, before=at_step(5, send(signal.SIGTERM)), **keys).stopped()
    output = train(1, llama, data, broken, **keys).succeeded().output
    assert "Chosen for" not in output and "will differ" not in output
    for ours, theirs in zip(metrics(broken), metrics(whole), strict=True):
        for name in ("loss", "lr", "eval_loss"):
            assert ours.get(name, -1) == pytest.approx(theirs.get(name, -1), rel=1e-5)


def test_the_best_is_chosen_among_about_ten_evaluations(llama, tmp_path, out):
    data = rows_of(tmp_path / "rows.jsonl", [32] * 80)
    keys = {"data__eval_path": rows_of(tmp_path / "held.jsonl", [9] * 3), "train__best": "eval_loss"}
    train(1, llama, data, out, pinned=False, model__lora__rank=2, **keys).succeeded()
    assert [it["step"] for it in metrics(out) if "eval_loss" in it] == list(range(3, 31, 3))
    assert metrics(out)[0]["lr"] == 2e-4
