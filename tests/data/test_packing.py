"""The packer: its promises, its state, and the parts that users replace."""

import dataclasses
import itertools
import json
import signal
import threading

import numpy as np
import pytest
import shell
import tiny
from faults import KILL, at_step, send
from feeding import feed, in_mode, listed
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import metrics
from runs import checkpoints, figures

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Position, prepared_ahead
from stagerun.packing import first_fit, join, tightest
from stagerun.storage.data_files import DataFile

MODES = {
    "indices": {},
    "samples": {"packing__state": "samples"},
    "stream": {"data__streaming": True, "train__steps": 1},
}
LENGTHS = st.lists(st.lists(st.integers(2, 40), min_size=1, max_size=12), min_size=1, max_size=3)
KEYS = st.fixed_dictionaries(
    {
        "data__micro_tokens": st.integers(2, 48),
        "data__buffer_rows": st.integers(1, 8),
        "data__shuffle_rows": st.integers(1, 8),
        "data__shuffle": st.booleans(),
        "data__overlong": st.just("split"),
        "packing__selector": st.sampled_from(["tightest", "first_fit", "test_packing:newest"]),
        "train__seed": st.integers(0, 3),
    }
)


def newest(samples, costs, budget):
    return [len(costs) - 1]


def numbered_files(folder, lengths):
    """A row's tokens are all its own number, so that rows can be told apart."""
    number = itertools.count()
    files = [
        [{"input_ids": [row] * length} for length, row in zip(file, number, strict=False)] for file in lengths
    ]
    for index, rows in enumerate(files):
        tiny.save_rows(folder / f"{index}.jsonl", rows)
    return folder / "*.jsonl", [row["input_ids"] for rows in files for row in rows]


def through_json(position):
    return Position.from_json(json.loads(json.dumps(position.to_json())))


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=40)
@given(LENGTHS, KEYS, st.integers(1, 3))
def test_each_label_comes_once_an_epoch_and_no_pack_is_over_budget(
    llama, tmp_path_factory, mode, lengths, keys, size
):
    data, rows = numbered_files(tmp_path_factory.mktemp("rows"), lengths)
    opened = feed(llama, data, **in_mode(keys, MODES[mode]))
    batches = list(opened.batches(size, epochs=2))
    assert opened.count_batches(size, None, 2) == len(batches)
    for epoch in range(2):
        packs = [pack for batch in batches if batch.position.epoch == epoch for pack in batch.packs]
        assert max(map(len, packs)) <= keys["data__micro_tokens"]
        assert all(map(len, packs[: len(packs) - size + 1]))
        labels = np.concatenate([pack.tokens[pack.labelled] for pack in packs])
        assert sorted(labels.tolist()) == sorted(token for row in rows for token in row[1:])


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=40)
@given(LENGTHS, KEYS, st.lists(st.integers(1, 6), min_size=1, max_size=6))
def test_saving_and_restoring_anywhere_gives_the_unbroken_sequence(
    llama, tmp_path_factory, mode, lengths, keys, stretches
):
    data, _ = numbered_files(tmp_path_factory.mktemp("rows"), lengths)
    opened = feed(llama, data, **in_mode(keys, MODES[mode]))
    broken, position = [], None
    for stretch in stretches:
        # One more than is used, as when the next step's packs are already made.
        broken += list(itertools.islice(opened.batches(2, position, epochs=None), stretch + 1))[:-1]
        position = through_json(broken[-1].position)
    assert listed(broken) == listed(itertools.islice(opened.batches(2, epochs=None), len(broken)))


@pytest.mark.parametrize("mode", ["indices", "stream"])
def test_each_epoch_and_seed_has_its_own_order(llama, data, mode):
    def order(seed, epoch):
        batches = feed(llama, data, train__seed=seed, **MODES[mode]).batches(1, epochs=2)
        return tuple(row for batch in batches if batch.position.epoch == epoch for row in batch.packs[0].rows)

    assert len({order(seed, epoch) for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_index_state_loads_as_samples_and_the_reverse_is_refused(llama, data):
    by = {mode: feed(llama, data, data__micro_tokens=40, **keys) for mode, keys in MODES.items()}
    first, *rest = by["indices"].batches(1)
    carried_on = list(by["samples"].batches(1, through_json(first.position)))
    assert listed(carried_on) == listed(rest) and "samples" in carried_on[0].position.packer
    with pytest.raises(JobError, match="holds whole samples"):
        next(by["indices"].batches(1, through_json(carried_on[0].position)))
    with pytest.raises(JobError, match="a stream cannot replay"):
        next(by["stream"].batches(1, first.position))
    with pytest.raises(JobError, match="cannot be indices"):
        next(feed(llama, data, packing__state="indices", **MODES["stream"]).batches(1))


def test_a_resumed_stream_reads_nothing_that_came_before(llama, tmp_path, monkeypatch):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(900))
    opened = feed(
        llama, data, data__micro_tokens=99, data__buffer_rows=5, data__shuffle_rows=9, **MODES["stream"]
    )
    batches = list(opened.batches(4))
    position = through_json(batches[len(batches) // 2].position)
    # The stream must not trip on the spoiled start, so the guard against changed files is off.
    monkeypatch.setattr(DataFile, "_check", lambda *_: None)
    with data.open("r+b") as file:
        file.write(b"?" * (data.stat().st_size // 3))
    assert listed(opened.batches(4, position)) == listed(batches[len(batches) // 2 + 1 :])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(30, 70))
def test_the_default_selector_finds_the_fullest_pack_that_has_the_oldest(costs, budget):
    subsets = (subset for count in range(len(costs)) for subset in itertools.combinations(costs[1:], count))
    best = max(total for subset in subsets if (total := costs[0] + sum(subset)) <= budget)
    chosen = tightest([], costs, budget)
    assert chosen == sorted({0, *chosen}) and sum(costs[index] for index in chosen) == best


def test_first_fit_keeps_the_sources_order():
    assert first_fit([], [4, 7, 3, 5, 2, 1], 10) == [0, 2, 4, 5]


def test_a_pack_waits_for_enough_rows_and_enough_tokens(llama, tmp_path):
    data, _ = numbered_files(tmp_path, [[5] * 9])
    for rows, budget, waiting in ((4, 10, [4, 4, 4, 3, 1]), (1, 12, [3, 3, 3, 3, 1])):
        seen = []
        parts = {"selector": lambda *args, seen=seen: seen.append(len(args[0])) or first_fit(*args)}
        list(feed(llama, data, parts=parts, data__buffer_rows=rows, data__micro_tokens=budget).batches(1))
        assert seen == waiting


def test_no_row_waits_for_ever_whatever_the_selector(llama, tmp_path):
    data, _ = numbered_files(tmp_path, [[5] * 150])
    batches = feed(
        llama, data, parts={"selector": newest}, data__buffer_rows=3, data__micro_tokens=8
    ).batches(1)
    first = [batch.packs[0].rows[0] for batch in itertools.islice(batches, 20)]
    unhindered = feed(llama, data, data__micro_tokens=8).batches(1)
    assert {batch.packs[0].rows[0] for batch in itertools.islice(unhindered, 2)} <= set(first)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([], "is empty"),
        (None, "not a list of integers"),
        ([0.0], "not a list of integers"),
        ([True], "not a list of integers"),
        ([-1], "goes outside"),
        ([13], "goes outside the 13 samples"),
        ([1, 1], "repeats"),
        (range(13), "costs more than the budget"),
    ],
)
def test_a_selectors_answer_is_checked_before_the_buffer_is_touched(llama, data, answer, message):
    packer = feed(llama, data, parts={"selector": lambda *_: answer}, data__micro_tokens=96).packer_at(0)
    assert not packer.drained
    before = packer.state()
    with pytest.raises(JobError, match=message):
        packer.take()
    assert packer.state() == before


def test_every_part_can_be_replaced_and_the_encoder_sees_only_chosen_samples(llama, tmp_path):
    data, _ = numbered_files(tmp_path, [[4] * 9])
    encoded = []
    parts = {
        "cost": lambda sample: 10,
        "selector": lambda samples, costs, budget: np.arange(budget // costs[0]),
        "encoder": lambda sample: encoded.append(sample.row) or sample.part(0, 3),
        "packer": lambda samples: join(samples[::-1]),
        "batch_encoder": lambda packs: packs[::-1],
    }
    batch = next(feed(llama, data, parts=parts, data__micro_tokens=20, data__shuffle=False).batches(2))
    assert [(pack.rows, pack.lengths) for pack in batch.packs] == [((3, 2), (3, 3)), ((1, 0), (3, 3))]
    assert encoded == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": {"cost": lambda sample: 0.5}}, "packing.cost gave 0.5"),
        ({"parts": {"cost": lambda sample: 1}}, "over data.micro_tokens"),
        ({"parts": {"encoder": lambda s: dataclasses.replace(s, labelled=s.labelled | True)}}, "first token"),
        ({"parts": {"packer": list}}, "is a list, not a Pack"),
        ({"parts": {"selecter": newest}}, "no part 'selecter'"),
        ({"packing__selector": "absent:choose"}, "cannot import absent:choose"),
        ({"packing__selector": "json"}, "is not a function"),
    ],
)
def test_a_faulty_part_is_named(llama, data, options, message):
    with pytest.raises(JobError, match=message):
        next(feed(llama, data, data__micro_tokens=96, **options).batches(1))


def test_the_next_batch_is_made_while_this_one_is_in_use():
    second_made = threading.Event()

    def batches():
        yield "first"
        second_made.set()
        raise JobError("a bad row")

    with prepared_ahead(batches()) as ready:
        assert next(ready) == "first" and second_made.wait(30)
        with pytest.raises(JobError):
            next(ready)


@pytest.mark.slow
def test_a_streamed_run_resumes_bit_for_bit_and_reports_its_counts(job, tmp_path, out):
    keys = {"data__streaming": True, "data__shuffle_rows": 7, "train__steps": 11, "data__micro_tokens": 20}
    keys["data__overlong"] = "truncate"
    assert (
        "truncated to 20 tokens"
        in job.run(tmp_path / "unbroken", **keys).succeeded().output.split("this job read")[1]
    )
    job.run(out, at_step(1, send(signal.SIGTERM)), **keys).stopped()
    job.run(out, at_step(9, KILL), **keys).killed()
    job.run(out, **keys).succeeded()
    assert figures(out) == figures(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_bad_row_late_in_a_stream_saves_the_run_first(job, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [*tiny.rows(2400), {"prompt": "a"}])
    keys = {"data__streaming": True, "data__shuffle": False, "train__steps": 99, "data__micro_tokens": 1024}
    job.run(out, data__path=data, checkpoint__every=0, train__eval_every=0, **keys).refused(
        "line 2401: there is no column"
    )
    assert checkpoints(out) == [f"step-{len(metrics(out))}"]


@pytest.mark.slow
def test_parts_from_python_and_by_import_path_reach_a_real_run(job, tmp_path, out):
    (tmp_path / "mine.py").write_text(
        "def one(samples, costs, budget):\n    return [0]\n\n"
        "if __name__ == '__main__':\n    from stagerun.apps.train import main\n"
        "    main(packing={'encoder': lambda sample: sample.part(len(sample) - 2, 2)})\n"
    )
    shell.run(
        "python", "mine.py", *job.words(out, packing__selector="mine:one", train__steps=2), cwd=tmp_path
    )
    assert [line["tokens"] for line in metrics(out)] == [3 * 2] * 2
