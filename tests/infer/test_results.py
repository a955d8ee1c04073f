"""Each row once, whatever the task and whatever happens to the job."""

import errno
import functools
import json
import math
import os
import signal
import threading
from decimal import Decimal

import faults
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import runs
import tiny
import torch
from faults import after_rows
from hypothesis import given
from hypothesis import strategies as st
from ranks import infer, read_lines
from reference import Reference
from transformers import AutoModelForSequenceClassification

from stagerun.common.errors import JobError
from stagerun.spec.load import load_job
from stagerun.store.results.lines import ResultsFile, ResultsWriter
from stagerun.store.results.parquet import write_parquet

TASKS = {
    "score": {"infer__token_logprobs": True},
    "embed": {},
    "classify": {},
    "generate": {"infer__max_new_tokens": 5, "infer__temperature": 1, "infer__rows_in_flight": 4},
}
ROWS = [{"text": row["completion"], "id": number} for number, row in enumerate(tiny.rows(101))]
ROWS[3]["text"], ROWS[70]["text"] = "", "x" * 30


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    language = tiny.save_model(folder / "language", num_hidden_layers=2)
    AutoModelForSequenceClassification.from_pretrained(language).save_pretrained(folder / "classifier")
    tiny.tokenizer().save_pretrained(folder / "classifier")
    return dict.fromkeys(TASKS, language) | {"classify": folder / "classifier"}


def run(models, task, count, out, *planted, rows=ROWS, **keys):
    data = tiny.save_rows(out.with_suffix(".jsonl"), rows)
    keys = {"infer__task": task, "data__micro_tokens": 24, "data__overlong": "drop"} | TASKS[task] | keys
    return infer(count, models[task], data, out, before=functools.partial(runs.plant, planted), **keys)


def assert_same(lines, others):
    assert [line.keys() for line in lines] == [line.keys() for line in others]
    for line, other in zip(lines, others, strict=True):
        for name, value in line.items():
            assert value == (other[name] if name == "input" else pytest.approx(other[name], abs=1e-4)), name


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_row_comes_once_on_three_replicas_and_after_a_kill_and_a_torn_line(models, tmp_path, out, task):
    outcome = run(models, task, 3, tmp_path / "101", parallel__pp=1).succeeded()
    whole = read_lines(tmp_path / "101/results.jsonl")
    assert [(line["row"], line["input"]) for line in whole] == list(enumerate(ROWS))
    assert [line["row"] for line in whole if "error" in line] == [3, 70] and "31 tokens" in whole[70]["error"]
    assert "101 rows, 2 with an error" in outcome.output
    for count in (1, 7):
        run(models, task, 3, tmp_path / str(count), rows=ROWS[:count], parallel__pp=1).succeeded()
        assert_same(read_lines(tmp_path / f"{count}/results.jsonl"), whole[:count])

    assert run(models, task, 1, out, functools.partial(after_rows, 40, faults.KILL)).statuses == [-9]
    kept = (out / "results.jsonl").read_bytes().splitlines(keepends=True)
    assert 40 <= len(kept) < 90
    (out / "results.jsonl").write_bytes(b"".join(kept)[:-9])
    outcome = run(models, task, 2, out).succeeded()
    assert (
        f"Resuming after {len(kept) - 1} of 101 rows" in outcome.output
        and "2 with an error" in outcome.output
    )
    assert (out / "results.jsonl").read_bytes().startswith(b"".join(kept[:-1]))
    assert_same(read_lines(out / "results.jsonl"), whole)


def test_a_stopped_job_resumes_a_changed_one_is_refused_and_a_finished_one_rests(models, llama, out):
    stop = functools.partial(runs.plant, [faults.send(signal.SIGUSR1), faults.sleep(5)])
    run(models, "generate", 2, out, functools.partial(after_rows, 10, stop)).stopped()
    before = len(read_lines(out / "results.jsonl"))
    run(models, "generate", 2, out, time__budget_minutes=1e-5).stopped()
    assert 10 <= before < len(read_lines(out / "results.jsonl")) < 101
    run(models, "generate", 1, out, infer__temperature=2, train__seed=1).refused(
        "infer.temperature was", "train.seed was"
    )
    run(models, "generate", 1, out, rows=[*ROWS[:-1], ROWS[-1] | {"id": 0}]).refused("content differs")
    run({"generate": llama}, "generate", 1, out).refused("the model differs")
    run(models, "generate", 1, out, infer__rows_in_flight=32).succeeded()
    written = (out / "results.jsonl").stat().st_mtime_ns
    assert "has its result already" in run(models, "generate", 1, out, infer__parquet=True).succeeded().output
    assert (out / "results.jsonl").stat().st_mtime_ns == written
    table = pq.read_table(out / "results.parquet").to_pylist()
    assert [{k: v for k, v in row.items() if v is not None} for row in table] == read_lines(
        out / "results.jsonl"
    )


def test_a_job_that_says_it_stopped_does_not_finish_meanwhile(models, out):
    stop = functools.partial(runs.plant, [faults.send(), faults.sleep(1)])
    at_the_end = faults.on_call("stagerun.infer.loop._finish", stop, rank=0)
    slow_report = faults.on_call(
        "stagerun.telemetry.attempt_log.AttemptLog.end", faults.sleep(2), 0, "stopped"
    )
    assert "Done" not in run(models, "score", 2, out, at_the_end, slow_report).stopped().output
    assert "Done. 101 rows" in run(models, "score", 2, out).succeeded().output


def _fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("rows", "keys"), [(101, {}), (2, {}), (101, {"time__budget_minutes": 1e-5})])
def test_a_failed_write_fails_the_job_in_any_round_and_at_a_stop(models, out, rows, keys):
    slowly = functools.partial(runs.plant, [faults.sleep(0.3), _fill_the_disk])
    outcome = run(models, "embed", 2, out, functools.partial(after_rows, 0, slowly), rows=ROWS[:rows], **keys)
    outcome.refused("the disk is full")
    assert "Done" not in outcome.output and "are kept" not in outcome.output


def test_a_stop_by_the_budget_waits_for_a_slow_write(models, out):
    slow = functools.partial(after_rows, 0, faults.sleep(0.5))
    run(models, "embed", 2, out, slow, time__budget_minutes=1e-5).stopped()
    assert 0 < len(read_lines(out / "results.jsonl")) < 101


def test_the_writer_takes_one_round_without_waiting_and_no_more(tmp_path):
    disk_answers = threading.Event()
    inputs = (disk_answers.wait(10) for _ in range(2))
    writer = ResultsWriter(ResultsFile(tmp_path / "results.jsonl", inputs))
    writer.add({0: {}})
    second = threading.Thread(target=writer.add, args=[{1: {}}])
    second.start()
    second.join(0.1)
    assert second.is_alive()
    disk_answers.set()
    second.join()
    writer.close()
    assert read_lines(tmp_path / "results.jsonl") == [{"row": row, "input": True} for row in (0, 1)]


def test_embeddings_keep_every_bit_in_the_fewest_digits(tmp_path):
    path, bits = tmp_path / "results.jsonl", np.random.default_rng(0).integers(2**32, size=(150, 40))
    vectors = np.nan_to_num(bits.astype(np.uint32).view(np.float32))
    vectors[0, :9] = [0, -0.0, 1, -2, 1e9, 1e10, 123456789, 1e-45, 1e-7]
    vectors[1] = 3
    results = {row: {"embedding": vector, "truncated": True} for row, vector in enumerate(vectors)}
    ResultsFile(path, iter(range(151))).add(results | {150: {"error": "empty"}})
    lines = [json.loads(line, parse_float=Decimal) for line in path.read_text().splitlines()]
    assert list(lines[0]) == ["row", "input", "embedding", "truncated"]
    for line, vector in zip(lines[:150], vectors, strict=True):
        assert {type(number) for number in line["embedding"]} == {Decimal}
        assert line["embedding"] == [Decimal(text) for text in vector.astype(str)]
    write_parquet(path, tmp_path / "out.parquet")
    column = pq.read_table(tmp_path / "out.parquet")["embedding"]
    assert column.type == pa.list_(pa.float32()) and column[150].as_py() is None
    assert column.combine_chunks().flatten().to_numpy().tobytes() == vectors.tobytes()


def test_arrays_of_any_kind_are_written_as_json_would(tmp_path):
    arrays = [np.float64([0.1]), np.float32([]), np.float32([[1.5]]), np.arange(2)]
    ResultsFile(tmp_path / "results.jsonl", iter("abcd")).add(
        {row: {"embedding": array} for row, array in enumerate(arrays)}
    )
    assert (tmp_path / "results.jsonl").read_text().splitlines() == [
        json.dumps({"row": row, "input": "abcd"[row], "embedding": array.tolist()})
        for row, array in enumerate(arrays)
    ]


def test_an_embedding_with_a_hole_is_written_again(tmp_path):
    path = tmp_path / "results.jsonl"
    ResultsFile(path, iter("ab")).add({row: {"embedding": np.float32([row, 0.25])} for row in (0, 1)})
    assert ResultsFile(path, iter("ab")).summary.rows == 2
    path.write_bytes(path.read_bytes().replace(b"[1.0", b"[\0\0\0"))
    results = ResultsFile(path, iter("ab"))
    results.add({})
    assert results.summary.rows == len(read_lines(path)) == 1


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([[0.5, 2], [1, 2], [], [math.inf, 0.5], [None, 0.5]], None),
        ([[1, 2**40 + 1]], None),
        ([[[0.1], [0.2]]], None),
        ([[0.1], "none"], ["[0.1]", '"none"']),
    ],
)
def test_parquet_takes_other_things_that_are_named_embedding(tmp_path, values, wanted):
    given = {"text": ', "embedding": [0.3]', "embedding": [0.1]}
    lines = [{"row": 0, "input": given}, *({"row": 1, "input": given, "embedding": it} for it in values)]
    write_parquet(tiny.save_rows(tmp_path / "in.jsonl", lines), tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["input"] == [given] * len(lines) and table["embedding"] == [None, *(wanted or values)]


def test_scores_list_each_token_and_give_the_perplexity_also_for_split_rows(models, out):
    rows = [*ROWS[4:9], ROWS[70]]
    outcome = run(models, "score", 2, out, rows=rows, data__overlong="split", infer__parquet=True).succeeded()
    reference, lines = Reference(models["score"]), read_lines(out / "results.jsonl")
    for row, line in zip(rows, lines, strict=True):
        assert line["token_ids"] == reference.encode(row, end=False)[0][1:]
        wanted = reference.logprobs(row)[:23].detach()
        torch.testing.assert_close(torch.tensor(line["token_logprobs"][:23]), wanted)
    mean = sum(line["logprob"] for line in lines) / sum(line["tokens"] for line in lines)
    assert f"Perplexity: {math.exp(-mean):.4f}" in outcome.output
    assert pq.read_table(out / "results.parquet").to_pylist() == lines


@given(
    st.permutations(range(8)),
    st.integers(0, 300),
    st.sampled_from([b"", b"\0" * 9 + b"\n", b'{"row": 99}\n']),
)
def test_any_order_and_any_cut_leave_each_row_once(tmp_path_factory, order, cut, junk):
    path = tmp_path_factory.getbasetemp() / "results.jsonl"
    path.unlink(missing_ok=True)
    for _ in range(2):
        results = ResultsFile(path, iter("abcdéfgh"))
        for row in order:
            results.add({row: {"n": row}})
        assert read_lines(path) == [{"row": n, "input": "abcdéfgh"[n], "n": n} for n in range(8)]
        path.write_bytes(path.read_bytes()[:cut] + junk)


def test_parquet_keeps_values_that_have_no_one_type_as_json(tmp_path):
    lines = [{"input": {"id": 1, "n": 3}, "a": {}, "b": 1}, {"input": {"id": "two"}, "b": 2.5, "c": 2**70}]
    write_parquet(tiny.save_rows(tmp_path / "in.jsonl", lines), tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["input"] == [{"id": "1", "n": 3}, {"id": '"two"', "n": None}]
    assert (table["a"], table["b"], table["c"]) == (["{}", None], [1, 2.5], [None, str(2**70)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("infer.task=embed data.overlong=split", "in one piece"),
        ('infer.task=generate infer.stop=["a",', "not one in JSON"),
        ('infer.task=generate infer.stop=[""]', "infer.stop cannot be"),
        ("capture.rows=3", "nothing is captured"),
    ],
)
def test_keys_that_cannot_work_are_refused(words, message):
    with pytest.raises(JobError, match=message):
        load_job("infer", words.split(), model="m", data="d")


def test_a_filter_beside_a_temperature_of_0_gets_a_warning(capsys):
    load_job("infer", ["infer.task=generate", "infer.temperature=0", "infer.top_p=0.9"], model="m", data="d")
    assert "infer.temperature is 0" in capsys.readouterr().err


def test_stop_strings_as_people_type_them(tmp_path):
    (tmp_path / "job.yaml").write_text('infer: {task: generate, stop: ["a, b", "\\n", 007]}')
    load = functools.partial(load_job, "infer", config=str(tmp_path / "job.yaml"), model="m", data="d")
    assert load().infer.stop == ["a, b", "\n", "007"]
    assert load(["infer.stop=\\nQ:"]).infer.stop == ["\nQ:"] and load(["infer.stop=[INST]"]).infer.stop == [
        "[INST]"
    ]
