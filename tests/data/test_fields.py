"""Fields and groups stay with their rows: through the cache, a stream, the packer and its saved state."""

import itertools
import json

import numpy as np
import pytest
import tiny
from feeding import feed, feeds, in_mode
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Position
from stagerun.packing import first_fit

MODES = {
    "indices": {},
    "samples": {"packing__state": "samples"},
    "stream": {"data__streaming": True, "train__steps": 1},
}
FIELDS = {"data__fields": "weight,target", "data__token_fields": "place"}
GROUPS = st.lists(st.lists(st.integers(2, 12), min_size=1, max_size=3), min_size=1, max_size=10)
KEYS = st.fixed_dictionaries(
    {
        "data__buffer_rows": st.integers(1, 6),
        "data__shuffle_rows": st.integers(1, 6),
        "data__shuffle": st.booleans(),
        "train__seed": st.integers(0, 3),
    }
)


def numbered(groups):
    """A row's tokens are all its own number, and its fields follow from that."""
    lengths = [(group, length) for group, own in enumerate(groups) for length in own]
    return [
        {
            "input_ids": [row] * length,
            "weight": row / 4,
            "target": -row,
            "place": [100 * row + place for place in range(length)],
            "pair": f"group {group}",
        }
        for row, (group, length) in enumerate(lengths)
    ]


def documents(pack):
    """Each document's row, as its tokens tell it."""
    return pack.tokens[np.cumsum((0, *pack.lengths))[:-1]].tolist()


def resumed_at_every_batch(opened, count):
    position = None
    for _ in range(count):
        batch = next(opened.batches(2, position, epochs=None))
        position = Position.from_json(json.loads(json.dumps(batch.position.to_json())))
        yield batch


def contents(batches):
    def listed(fields):
        return {name: values.tolist() for name, values in fields.items()}

    packs = [pack for batch in batches for pack in batch.packs]
    return [(it.tokens.tolist(), listed(it.fields), listed(it.token_fields), it.groups) for it in packs]


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=15)
@given(GROUPS, KEYS, st.integers(2, 20))
def test_each_piece_of_a_row_has_its_own_fields(llama, tmp_path_factory, mode, groups, keys, budget):
    data = tiny.save_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", numbered(groups))
    opened = feed(
        llama, data, data__micro_tokens=budget, data__overlong="split", **FIELDS | in_mode(keys, MODES[mode])
    )
    batches = list(opened.batches(2, epochs=2))
    for pack in (pack for batch in batches for pack in batch.packs if len(pack)):
        rows = documents(pack)
        assert pack.fields["weight"].tolist() == [row / 4 for row in rows]
        assert pack.fields["target"].tolist() == [-row for row in rows]
        spans = zip(rows, pack.starts, pack.lengths, strict=True)
        places = [100 * row + start + place for row, start, length in spans for place in range(length)]
        assert pack.token_fields["place"].tolist() == places
    assert contents(resumed_at_every_batch(opened, min(6, len(batches)))) == contents(batches[:6])


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=15)
@given(GROUPS, KEYS, st.integers(36, 60))
def test_a_group_comes_once_an_epoch_whole_and_in_order(llama, tmp_path_factory, mode, groups, keys, budget):
    rows = numbered(groups)
    data = tiny.save_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    opened = feed(
        llama, data, data__micro_tokens=budget, data__group="pair", **FIELDS | in_mode(keys, MODES[mode])
    )
    batches = list(opened.batches(2))
    found = []
    for pack in (pack for batch in batches for pack in batch.packs):
        assert len(pack) <= budget
        by_group = itertools.groupby(zip(pack.groups, documents(pack), strict=True), lambda it: it[0])
        found += [[row for _, row in own] for _, own in by_group]
    wanted = itertools.groupby(range(len(rows)), lambda row: rows[row]["pair"])
    assert sorted(found) == [list(own) for _, own in wanted]
    assert contents(resumed_at_every_batch(opened, len(batches))) == contents(batches)


def test_holding_rows_out_parts_no_group(llama, tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", numbered([[3, 4, 5]] * 8))
    _, held_out = feeds(llama, data, data__group="pair", data__eval_fraction=0.25, data__ignore="weight")
    rows = sorted(row for batch in held_out.batches(1) for row in batch.packs[0].rows)
    assert len(rows) == 6 and len({row // 3 for row in rows}) == 2


def test_packing_functions_see_the_fields(llama, tmp_path):
    def heaviest(samples, costs, budget):
        return [max(first_fit(samples, costs, 99), key=lambda index: samples[index].fields["weight"])]

    data = tiny.save_rows(tmp_path / "rows.jsonl", numbered([[3], [3], [3]]))
    opened = feed(llama, data, parts={"selector": heaviest}, **FIELDS)
    assert [batch.packs[0].rows for batch in opened.batches(1)] == [(2,), (1,), (0,)]


def test_a_table_gives_the_fields_of_a_clean_file(llama, tmp_path):
    clean = [{"text": "one", "weight": 0.5, "keep": True}, {"text": "two", "weight": 1e-3, "keep": False}]
    (tmp_path / "rows.csv").write_text("Text; Weight ;KEEP\none; 0.5;TRUE\n\ntwo;1e-3;false\n")
    ours, theirs = (
        contents(feed(llama, data, data__fields="weight, keep").batches(1))
        for data in (tmp_path / "rows.csv", tiny.save_rows(tmp_path / "rows.jsonl", clean))
    )
    assert ours == theirs and sorted(ours[0][1]["keep"]) == [0, 1]


def test_the_fields_are_part_of_what_a_resume_compares(llama, tmp_path):
    def digest(weight, **keys):
        data = tiny.save_rows(tmp_path / f"{weight}.jsonl", [{"text": "one", "weight": weight}])
        return feed(llama, data, **keys).digests(True)["tokens"]

    assert digest(1) == digest(2)
    assert digest(1, data__fields="weight") != digest(2, data__fields="weight")


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        ({"weight": "heavy"}, {}, "line 2: the column 'weight' must hold finite numbers"),
        ({"weight": "NaN"}, {}, "line 2: the column 'weight' must hold finite numbers"),
        ({"weight": None}, {}, "line 2"),
        ({"place": [1, 2]}, {}, "line 2: the column 'place' has 2 values, and the row has 4 tokens"),
        ({}, {"data__fields": "weight,wait"}, "'wait'"),
        ({"pair": " "}, {"data__group": "pair"}, "line 2: the column 'pair' is empty"),
        ({"pair": "other"}, {"data__group": "pair"}, "line 3: this row's group also has rows further up"),
        ({}, {"data__group": "pair", "data__micro_tokens": 11}, "has 12 tokens, and must fit into one pack"),
    ],
)
def test_bad_fields_and_groups_are_refused_with_their_line(llama, tmp_path, change, keys, cause):
    rows = numbered([[3, 4, 5]])
    rows[1] |= change
    with pytest.raises(JobError, match=cause):
        feed(llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), **FIELDS | keys)
