"""A large data set is tokenized by several processes."""

import multiprocessing

import pytest
import tiny
from feeding import feed, samples

from stagerun.common.errors import JobError
from stagerun.data.encode import pool

COUNT = 3000


def chat(number):
    question, answer = f"What follows {number}?", f"It is {number + 1}." * (1 + number % 3)
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def pair(number):
    return {"prompt": f"What follows {number}?", "chosen": f" {number + 1}", "rejected": f" {number - 1}"}


@pytest.fixture
def opened(small_chat_model, tmp_path, monkeypatch):
    def with_cores(cores, rows, **keys):
        monkeypatch.setattr(pool, "usable_cores", lambda: cores)
        data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
        return feed(small_chat_model, data, data__cache=tmp_path / f"cache{cores}", **keys)

    return with_cores


@pytest.mark.parametrize(("row", "keys"), [(chat, {}), (pair, {"train__task": "dpo"})])
def test_any_number_of_cores_gives_the_same_tokens(opened, row, keys):
    rows = list(map(row, range(COUNT)))
    one, three = (
        [(it.tokens.tolist(), it.labelled.tolist()) for it in samples(opened(cores, rows, **keys))]
        for cores in (1, 3)
    )
    assert len(one) == COUNT
    assert one == three
    assert not multiprocessing.active_children()


def test_an_error_in_the_pool_names_its_row(opened):
    rows = list(map(chat, range(COUNT)))
    rows[2499] = {"messages": 7}
    with pytest.raises(JobError, match="line 2500"):
        opened(3, rows)
    assert not multiprocessing.active_children()
