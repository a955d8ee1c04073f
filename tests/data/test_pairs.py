"""Preference rows as people save them, and the tokens that they get."""

import csv
import datetime
import json

import feeding
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.data.samples import Sample, join, split
from stagerun.models.weights.opening import open_source
from stagerun.preflight.checks import check_job
from stagerun.runtime.open_data import open_feeds
from stagerun.spec.load import load_job
from stagerun.store.reference import append_logprobs, open_logprobs
from stagerun.tasks.preference.encoding import PairFit
from stagerun.tasks.preference.packing import Pairs, joined, sides
from stagerun.telemetry.console import Console

DPO = "train.task=dpo"


def said(role, content):
    return {"role": role, "content": content}


EARLIER = [
    said("system", "Be brief."),
    said("user", "Hello"),
    said("assistant", "Hi"),
    said("user", "2 + 2?"),
]
GOOD, BAD = said("assistant", "It is 4."), said("assistant", "It is 5.")
SHAREGPT = [
    {"from": who, "value": it["content"]}
    for who, it in zip(["system", "human", "gpt", "human"], EARLIER, strict=True)
]
OPENAI = {"input": {"messages": EARLIER}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}
OPENAI_SIDES = ["data.chosen=preferred_output", "data.rejected=non_preferred_output"]


def documents(model, path, *words):
    job = load_job("train", [*words, "data.shuffle=false"], model=str(model), data=str(path))
    feed, _ = open_feeds(job, open_source(job), True, Console(True), datetime.date.today(), {})
    found = [it for batch in feed.batches(1) for it in split(batch.packs[0])]
    return [(it.tokens.tolist(), it.labelled.tolist()) for it in sorted(found, key=lambda it: it.row)]


def fine_tuned(model, tmp_path, prompt, replies, *words):
    rows = [{"prompt": prompt, "completion": reply} for reply in replies]
    return documents(model, tiny.save_rows(tmp_path / "plain.jsonl", rows), *words)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD], "messages": [*EARLIER, GOOD]},
        {"prompt": "Hello", "chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
        {"Prompt": EARLIER, "Chosen": "It is 4.", "REJECTED": "It is 5."},
        {
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "It is 4."},
            "rejected": {"from": "gpt", "value": "It is 5."},
        },
    ],
)
def test_each_side_of_a_chat_is_as_in_fine_tuning(small_chat_model, tmp_path, row):
    expected = fine_tuned(small_chat_model, tmp_path, EARLIER, [[GOOD], [BAD]])
    assert documents(small_chat_model, tiny.save_rows(tmp_path / "pairs.jsonl", [row]), DPO) == expected
    with (tmp_path / "pairs.csv").open("w") as file:
        cells = [it if isinstance(it, str) else json.dumps(it) for it in row.values()]
        csv.writer(file, delimiter=";").writerows([["My pairs"], list(row), [], cells])
    assert documents(small_chat_model, tmp_path / "pairs.csv", DPO) == expected


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Q: 2 + 2? A:", "chosen": " four", "rejected": " five"}, []),
        ({"prompt": "Q: 2 + 2? A:", "chosen": " four", "rejected": " five"}, ["data.chat=true"]),
        ({"chosen": "Q: 2 + 2? A: four", "rejected": "Q: 2 + 2? A: five"}, []),
        (
            {"q": "2 + 2?", "a": ["four", "five"]},
            ["data.prompt=Q: {q} A:", "data.chosen= {a[0]}", "data.rejected= {a[1]}"],
        ),
    ],
)
def test_each_side_of_a_text_is_as_in_fine_tuning(small_chat_model, tmp_path, row, words):
    shared = [word for word in words if word.startswith("data.chat")]
    expected = fine_tuned(small_chat_model, tmp_path, "Q: 2 + 2? A:", [" four", " five"], *shared)
    assert (
        documents(small_chat_model, tiny.save_rows(tmp_path / "pairs.jsonl", [row]), DPO, *words) == expected
    )


UNUSABLE = [
    {"prompt": "p", "chosen": "same", "rejected": "same"},
    {"prompt": "p", "chosen": " ", "rejected": "b"},
    {"prompt": "p", "chosen": "a", "rejected": None},
    {"prompt": "p", "chosen": [], "rejected": "b"},
]


def test_unusable_pairs_are_counted_and_both_sides_are_shown(llama, tmp_path, capsys):
    rows = [
        {"prompt": "p", "chosen": "yes", "rejected": "no"},
        {"prompt": "p" * 30, "chosen": "a", "rejected": "b"},
        {"prompt": "p", "chosen": "a" * 50, "rejected": "b"},
        *UNUSABLE,
    ]
    data = tiny.save_rows(tmp_path / "pairs.jsonl", rows)
    words = [DPO, "data.micro_tokens=41", "data.overlong=truncate"]
    stagerun(["data", "--model", str(llama), "--data", str(data), *words])
    output = capsys.readouterr().out
    assert "Chosen:\n<s>p⟦yes</s>⟧\nRejected:\n<s>p⟦no</s>⟧" in output
    for count in (
        "1 truncated",
        "1 left out for having equal",
        "3 left out for having an empty",
        "1 left out since",
    ):
        assert count in output
    assert [len(tokens) for tokens, _ in documents(llama, data, *words)] == [6, 5, 36, 4]
    with pytest.raises(JobError, match="line 2: the pair's sides have 33 and 33 tokens"):
        documents(llama, data, DPO, "data.micro_tokens=41", "data.overlong=error")


@pytest.mark.parametrize(
    ("rows", "words", "message"),
    [
        (UNUSABLE, [DPO], "has no usable pair"),
        ([OPENAI], [DPO, *OPENAI_SIDES, "data.prompt=input"], "Set data.prompt=input.messages"),
        ([{"prompt": "p", "a": "x", "b": "y"}], [DPO], "Name yours with data.chosen"),
        ([{"question": "Why?", "chosen": "x", "rejected": "y"}], [DPO], "set data.prompt=question"),
        ([{"prompt": "p", "chosen": "x", "rejected": "y"}], [], "these rows are preference pairs"),
        (
            UNUSABLE,
            [DPO, "data.streaming=true", "train.steps=1", "train.reference=other"],
            "unset data.streaming",
        ),
        (UNUSABLE, [DPO, "data.completion=chosen"], "whose rows are pairs"),
        (UNUSABLE, ["data.chosen=a"], "Set train.task to dpo"),
        (
            [{"chosen": "x", "rejected": "y"}],
            [DPO, "train.reference=./nowhere"],
            "train.reference: There is no",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_queue(llama, tmp_path, out, rows, words, message):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", rows)
    with pytest.raises(JobError, match=message):
        check_job(
            load_job("train", words, model=str(llama), data=str(data), out=str(out)), "train", range(1, 2)
        )


replies = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 8), replies, replies, st.integers(2, 40), st.integers(2, 40))
def test_a_fitted_pair_fits_and_its_repeats_follow_the_same_tokens(prompt, chosen, rejected, limit, budget):
    whole = [np.array([9] * prompt + reply, np.int32) for reply in (chosen, rejected)]
    pair = Sample(*joined(*((it, np.arange(len(it)) >= prompt) for it in whole)), 0)
    fit = PairFit(limit, "truncate", budget=budget)
    for fitted in fit.pieces(pair):
        assert len(fitted) <= budget and fit.pieces(fitted) == [fitted]
        for side, tokens in zip(sides(fitted), whole, strict=True):
            assert (
                len(side) <= limit and side.labelled.any() and list(side.tokens) == list(tokens[: len(side)])
            )
        pack = Pairs.of(join([*sides(fitted), *sides(fitted)]))
        seen = [tuple(it.tokens[: n + 1]) for it in split(pack) for n in range(len(it))]
        assert [seen[source] for source in pack.sources] == seen
        assert len(set(pack.sources)) <= len(pack) - 2 * prompt


def test_stored_log_probabilities_end_at_damage_and_belong_to_one_model(tmp_path):
    file, values = tmp_path / "stored.bin", {bytes([n]) * 16: (-n / 3, -10.0 * n) for n in range(9, 12)}
    assert open_logprobs(file, "a", 2) == {}
    append_logprobs(file, values)
    assert open_logprobs(file, "a", 2) == values
    file.write_bytes(file.read_bytes()[:-10] + b"0123456789")
    assert open_logprobs(file, "a", 2) == dict(list(values.items())[:2])
    append_logprobs(file, values)
    assert open_logprobs(file, "a", 2) == values and open_logprobs(file, "b", 2) == {}
    file.write_text('{"version": 99, "model": "b"}\n')
    with pytest.raises(JobError, match="version"):
        open_logprobs(file, "b", 2)


def test_a_column_that_groups_pairs_is_no_prompt(llama, tmp_path):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", [{"chosen": "So x", "rejected": "So y", "team": "red"}])
    assert len(documents(llama, data, DPO, "data.group=team")) == 2


def test_a_short_text_is_taken_for_a_prompt_only_where_the_sides_hold_none(llama, tmp_path):
    def feed(start):
        row = {"chosen": f"{start}Paris", "rejected": f"{start}Rome", "subject": "France"}
        return feeding.feed(llama, tiny.save_rows(tmp_path / f"{len(start)}.jsonl", [row]), train__task="dpo")

    assert feed("What is its capital? It is ").row_count == 1
    with pytest.raises(JobError, match="If 'subject' is that"):
        feed("It is ")


def test_openais_pairs_have_the_tokens_of_fine_tuning(small_chat_model, tmp_path):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", [OPENAI])
    found = documents(small_chat_model, data, DPO, *OPENAI_SIDES, "data.prompt=input.messages")
    assert found == fine_tuned(small_chat_model, tmp_path, EARLIER, [[GOOD], [BAD]])
