"""Inference into a bucket, and data that are in one."""

import gzip
import json
import re
import time
from functools import partial

import datasets
import pyarrow.parquet as pq
import pytest
import rewards
import runs
import s3
import tiny
from faults import KILL, after_rows, at_step, on_call, send
from ranks import infer, read_lines

from stagerun.common.errors import JobError
from stagerun.data.read.files import find_files
from stagerun.protocols import Task
from stagerun.spec.job import Data

ROUNDS = {"data__micro_tokens": 40, "data__buffer_rows": 4}


def _a_segment_each_round():
    from stagerun.storage.bucket import log

    log._MOST_SECONDS = 0


def test_three_kills_leave_each_row_once(llama, url, out, tmp_path, proxy):
    data, proxy.rate = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(120)), 0.03
    run = partial(infer, 2, llama, infer__parquet=True, **ROUNDS)
    run(data, out).succeeded()
    data = s3.upload(data, f"{url}/rows.jsonl")
    for fault in (
        partial(after_rows, 30, KILL),
        partial(after_rows, 80, KILL),
        on_call("stagerun.storage.bucket.log.BucketLog._next_key", KILL, mentioning="whole"),
    ):
        run(data, f"{url}/run", before=partial(runs.plant, [_a_segment_each_round, fault])).killed()
    assert "Resuming after 120 of 120" in run(data, f"{url}/run").succeeded().output
    copy = s3.download(f"{url}/run", tmp_path / "copy")
    assert read_lines(copy / "results.jsonl") == [
        line | {"logprob": pytest.approx(line["logprob"], rel=1e-5)}
        for line in read_lines(out / "results.jsonl")
    ]
    assert pq.read_table(copy / "results.parquet")["row"].to_pylist() == list(range(120))
    assert len(s3.names(f"{url}/run/.segments")) == 1
    assert "already finished" in run(data, f"{url}/run").succeeded().output


def test_a_stop_keeps_the_rows_that_had_not_gone_up_yet(llama, url, tmp_path):
    run = partial(infer, 1, llama, tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(200)), url, **ROUNDS)
    run(before=partial(after_rows, 20, _stop_and_wait)).stopped()
    assert int(re.search(r"Resuming after (\d+)", run().succeeded().output)[1]) >= 20


def _stop_and_wait():
    send()()
    time.sleep(30)


@pytest.mark.parametrize("before", [None, _a_segment_each_round])
def test_ten_times_the_rows_cost_at_most_eleven_times_as_much(llama, tmp_path, proxy, before):
    costs = []
    for count in (60, 600):
        proxy.requests.clear()
        data = tiny.save_rows(tmp_path / f"{count}.jsonl", tiny.rows(count))
        infer(1, llama, data, s3.new_url(), before=before, **ROUNDS).succeeded()
        costs.append((len(proxy.requests), sum(it.sent + it.received for it in proxy.requests)))
    assert all(large <= 11 * small for small, large in zip(*costs, strict=True))


class Counting(Task):
    def results(self, outputs, pack):
        return [{} for _ in pack.lengths]

    def finalize(self, out):
        (out / "own").mkdir()
        (out / "own/count.txt").write_text(str(len(read_lines(out / "results.jsonl"))))


def test_finalize_reads_and_writes_a_folder(llama, data, rows, url):
    infer(2, llama, data, url, code__task=f"{__file__}:Counting").succeeded()
    assert s3.read(f"{url}/own/count.txt") == b"%d" % len(rows)


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    for name in (
        "plain/a.jsonl",
        "plain/b.JSONL",
        "plain/LICENSE.txt",
        "splits/train-0.csv",
        "splits/test-0.csv",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("text\na\n")
    (folder / "odd [1].jsonl").write_text("{}")
    rows = datasets.Dataset.from_list([{"text": "a"}])
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(folder / "saved")
    url = s3.upload(folder, s3.new_url())
    # As a web console marks a folder.
    s3.write(f"{url}/plain/", b"")
    return str(folder), url


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in ("plain", "plain/*.jsonl", "**/*.csv", "splits", "saved", "odd [1].jsonl")),
        *((name, {"split": "test"}) for name in ("splits", "saved", "plain", "plain/a.jsonl")),
        *((name, {}) for name in ("plain/a.jsnl", "plain/*.csv")),
    ],
)
def test_files_are_chosen_as_in_a_local_folder(mirrored, name, keys):
    def chosen(root):
        try:
            return repr(find_files(f"{root}/{name}", Data(**keys))).replace(root, "")
        except JobError as error:
            return str(error).replace(root, "")

    assert chosen(mirrored[1]) == chosen(mirrored[0])


def test_a_stream_reads_in_place_resumes_and_notices_other_rows(job, url, out, tmp_path):
    file = tmp_path / "rows.jsonl.gz"
    file.write_bytes(gzip.compress(job.data.read_bytes()))
    keys = {"data__streaming": True, "train__steps": 5, "data__cache": tmp_path / "cache"}
    job.run(out, data__path=file, **keys).succeeded()
    run = partial(job.run, f"{url}/run", data__path=s3.upload(file, f"{url}/{file.name}"), **keys)
    run(at_step(2, send())).stopped()
    s3.write(f"{url}/{file.name}", gzip.compress(json.dumps(tiny.rows(1)[0]).encode()))
    run().refused("the data's content differs")
    s3.upload(file, f"{url}/{file.name}")
    run().succeeded()
    assert runs.figures(s3.download(f"{url}/run", tmp_path / "copy")) == runs.figures(out)
    assert not list((tmp_path / "cache").rglob(file.name))


def test_rewards_are_added_to_results_in_a_bucket(llama, data, url, out, tmp_path):
    keys = {"infer__task": "generate", "infer__max_new_tokens": 4, "infer__keep": "best", "infer__stop": "a"}
    run = partial(infer, 2, llama, data, **keys)
    run(out, infer__rewards=rewards.named("in_parts")).succeeded()
    run(f"{url}/run", infer__rewards=rewards.named("vowels")).succeeded()
    fault = on_call("stagerun.infer.scoring.write_summary", KILL)
    run(f"{url}/run", before=fault, infer__rewards=rewards.named("in_parts")).killed()
    run(f"{url}/run", infer__rewards=rewards.named("in_parts")).succeeded()
    copy = s3.download(f"{url}/run", tmp_path / "copy")
    for name in ("results.jsonl", "summary.json", "best.jsonl"):
        assert (copy / name).read_bytes() == (out / name).read_bytes()
    # The log leaves only an empty marker, which cuts off what a killed job may still upload.
    assert not any(it.stat().st_size for it in copy.rglob("*") if it.is_file() and "scores-so-far" in str(it))
