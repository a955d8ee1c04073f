"""Data files that change under a job, caches that are damaged, and archives."""

import bz2
import gzip
import json
import lzma
import os
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from faults import at_step, on_call
from feeding import feed, samples, texts
from ranks import infer, metrics, read_lines, train

from stagerun.common.errors import JobError
from stagerun.data.read.files import find_files
from stagerun.data.read.provided import with_provided_rows
from stagerun.data.read.rows import Reader
from stagerun.spec.job import Data, Job
from stagerun.storage import digests

STREAM = {"data__streaming": True, "train__steps": 1}


def rows_of(word, count=40, padding=20_000):
    """The unused column makes a file of several buffers."""
    return [{"text": f"{word} {number}", "unused": "x" * padding} for number in range(count)]


def encoded(rows, suffix="jsonl"):
    if suffix == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    if suffix == "parquet":
        pq.write_table(table, sink, row_group_size=4, compression="none", use_dictionary=False)
    else:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table, 4)
    return sink.getvalue().to_pybytes()


def overwrite(path, content):
    """In place, and with its times put back, as `cp -p` can."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_the_inputs_beside_results_are_the_rows_that_were_tokenized(llama, tmp_path, suffix):
    rows, data = rows_of("old"), tmp_path / f"rows.{suffix}"
    old, new = encoded(rows, suffix), encoded(rows_of("new"), suffix)

    def inputs(change, content, after):
        data.write_bytes(old)
        coming = feed(llama, data, "infer").inputs()
        first = [next(coming) for _ in range(after)]
        change(data, content)
        return first + list(coming)

    for change, content, after in [(overwrite, new, 0), (overwrite, new, 1), (overwrite, b"", 1)]:
        with pytest.raises(JobError, match="changed while the job was reading it"):
            inputs(change, content, after)
    with pytest.raises(JobError, match="changed while the job was reading it"):
        inputs(rename_over, new, 0)
    # An open file outlives its name, and a fresh copy of the same bytes is no change.
    assert inputs(rename_over, new, 1) == inputs(rename_over, old, 0) == inputs(overwrite, old, 1) == rows


def test_inference_stops_at_a_replaced_input_and_carries_on_with_the_original(llama, tmp_path, out):
    rows, data = rows_of("old", padding=1), tmp_path / "rows.jsonl"
    data.write_bytes(encoded(rows))
    swap = partial(rename_over, data, encoded(rows[::-1]))
    fault = on_call("stagerun.runtime.backends.base.ModelBackend.load", swap, rank=0)
    infer(2, llama, data, out, before=fault).refused("changed while the job was reading it")
    data.write_bytes(encoded(rows))
    infer(1, llama, data, out).succeeded()
    assert [line["input"] for line in read_lines(out / "results.jsonl")] == rows


def test_a_file_that_changes_while_it_is_tokenized_leaves_no_entry(llama, tmp_path, monkeypatch):
    data, rows_from = tmp_path / "rows.jsonl", Reader.rows_of
    data.write_bytes(encoded(rows_of("old")))

    def changing(reader, index):
        for row in rows_from(reader, index):
            yield row
            overwrite(data, encoded(rows_of("new")))

    with monkeypatch.context() as patch, pytest.raises(JobError, match="changed while"):
        patch.setattr(Reader, "rows_of", changing)
        feed(llama, data, data__cache=tmp_path / "cache")
    data.write_bytes(encoded(rows_of("old")))
    assert texts(llama, data, data__cache=tmp_path / "cache")[-1][0] == "<s>old 39</s>"


@pytest.mark.parametrize("count", [40, 300], ids=["small", "larger than its samples"])
def test_a_stream_notices_one_changed_row_but_minds_no_chmod(llama, tmp_path, count):
    data, old = tmp_path / "rows.jsonl", encoded(rows_of("old", count))
    data.write_bytes(old)
    stream = feed(llama, data, **STREAM)
    stream.digests(training=True)
    data.chmod(0o600)
    assert len(samples(stream)) == count
    data.write_bytes(old.replace(b"old 33", b"new 33"))
    with pytest.raises(JobError, match="changed while"):
        samples(stream)


@pytest.mark.slow
def test_a_streaming_job_fails_cleanly_at_a_replaced_file_and_resumes_on_the_original(llama, tmp_path, out):
    data, old = tmp_path / "rows.jsonl", encoded(rows_of("old", 8, padding=1))
    data.write_bytes(old)
    keys = STREAM | {"train__steps": 5, "checkpoint__every": 1, "data__micro_tokens": 32}
    train(1, llama, data, tmp_path / "unbroken", **keys).succeeded()
    swap = at_step(2, partial(rename_over, data, old.replace(b"old", b"new")), rank=0)
    train(2, llama, data, out, before=swap, **keys).refused("changed while the job was reading it")
    data.write_bytes(old)
    train(1, llama, data, out, **keys).succeeded()
    ours, theirs = ([line["loss"] for line in metrics(run)] for run in (out, tmp_path / "unbroken"))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_rank_does_not_replace_the_provided_rows_that_another_reads(tmp_path):
    def provide():
        job = Job(data=Data(cache=str(tmp_path)))
        return Path(with_provided_rows(job, lambda split: [{"text": "a"}], training=False).data.path)

    assert provide().stat().st_ino == provide().stat().st_ino
    provide().write_text("damaged")
    assert read_lines(provide()) == [{"text": "a"}]


def zeroed(data):
    return data[:40] + bytes(60) + data[100:]


DAMAGE = [
    *((name, zeroed) for name in ("tokens", "labelled", "index", "about.json")),
    *(("about.json", lambda _, text=text: text) for text in (b"{}", b"[]", b"null", b'{"bytes": 1}')),
    ("about.json", lambda data: data.replace(b'"digest": "', b'"digest": "0')),
]


@pytest.mark.parametrize("large", [False, True])
def test_a_damaged_cache_is_rebuilt(llama, tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr(digests, "_REMEMBERED_FROM_BYTES", 0)
    rows, data, cache = rows_of("old", padding=1), tmp_path / "rows.jsonl", tmp_path / "cache"
    data.write_bytes(encoded(rows))
    digest = feed(llama, data, data__cache=cache).digests(training=True)
    for name, damage in DAMAGE:
        [file] = cache.glob(f"*/{name}")
        overwrite(file, damage(file.read_bytes()))
        assert texts(llama, data, data__cache=cache) == [
            (f"<s>{row['text']}</s>", f"{row['text']}</s>") for row in rows
        ]
        assert feed(llama, data, data__cache=cache).digests(training=True) == digest


def test_a_large_file_is_hashed_once_while_it_stays_untouched(tmp_path, monkeypatch):
    hashed, compute, file = [], digests.compute_digest, tmp_path / "large"
    monkeypatch.setattr(digests, "_REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(digests, "compute_digest", lambda path: hashed.append(path) or compute(path))

    def in_a_new_process():
        digests._remembered.cache_clear()
        return digests.full_digest(file, tmp_path / "cache")

    file.write_bytes(b"abc")
    # The example of FIPS 180.
    abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert in_a_new_process() == in_a_new_process() == abc and len(hashed) == 1
    [note] = (tmp_path / "cache").glob("*.sha256")
    note.write_bytes(bytes(64))
    assert in_a_new_process() == abc
    overwrite(file, b"abd")
    assert in_a_new_process() != abc


def two_frames(data):
    """Arrow has a zstd of its own."""
    return b"".join(pa.compress(part, "zstd", asbytes=True) for part in (data[:70], data[70:]))


def long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return packer.compress(data) + packer.flush()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("zst", two_frames), ("ZSTD", long_window), ("bz2", bz2.compress), ("xz", lzma.compress)],
)
def test_archives_are_read_from_any_row_and_a_torn_one_is_refused(tmp_path, suffix, pack):
    rows, file = rows_of("old", 9, padding=1), tmp_path / f"rows.jsonl.{suffix}"
    file.write_bytes(pack(encoded(rows)))
    reader = Reader(find_files(str(tmp_path), Data()).paths, Data(), [])
    read = list(reader.rows())
    assert [row.cells for row in read] == rows
    assert list(reader.rows_of(0, read[4].after)) == read[5:]
    for broken in (file.read_bytes()[:-9], b"no archive"):
        file.write_bytes(broken)
        with pytest.raises(JobError, match="Cannot read the data file"):
            list(Reader([str(file)], Data(), []).rows())
    (tmp_path / "rows.jsonl").write_bytes(encoded(rows))
    assert find_files(str(tmp_path), Data()).paths == [str(tmp_path / "rows.jsonl")]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", b'{"text": "a"}', b"\n"),
        ("a.json.gz", b"[", b" "),
        ("a.csv.gz", b"text,n\n", b" " * 999 + b",\n"),
    ],
    ids=["lines", "spaces", "empty rows"],
)
def test_gigabytes_of_blanks_are_refused_quickly(tmp_path, name, start, filler):
    megabyte = gzip.compress(filler * (2**20 // len(filler)))
    (tmp_path / name).write_bytes(gzip.compress(start) + megabyte * 2048)
    began = time.process_time()
    with pytest.raises(JobError, match="nearly all blank"):
        list(Reader([str(tmp_path / name)], Data(), [{"text"}]).rows())
    assert time.process_time() - began < 10


WIDE = [f"column_{number}" for number in range(20_000)]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.jsonl", json.dumps(dict.fromkeys(WIDE, 1)), {}),
        ("a.jsonl", json.dumps(dict.fromkeys(WIDE, 1)), {"data__text": "body"}),
        ("a.jsonl", json.dumps(dict.fromkeys(WIDE, 1)), {"kind": "infer"}),
        ("a.jsonl", json.dumps(dict.fromkeys([*WIDE, "prompt"], 1)), {"data__prompt": "prompt"}),
        ("a.jsonl", json.dumps({"column_0" + "n" * 10**5: 1}), {}),
        ("a.csv", ",".join(WIDE) + "\n" + ",".join(["text", *WIDE[1:]]), {}),
    ],
    ids=range(6),
)
def test_a_missing_column_among_thousands_gets_a_short_message(llama, tmp_path, name, content, keys):
    (tmp_path / name).write_text(content)
    with pytest.raises(JobError, match=r"there is no column.*column_0") as caught:
        feed(llama, tmp_path / name, **keys)
    assert len(str(caught.value)) < 1500
