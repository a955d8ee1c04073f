"""However the rows were saved, the model gets the same tokens, or the user gets the cause."""

import csv
import gzip
import io
import json
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from feeding import feed, feeds, samples, texts
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, read_lines

from stagerun.common.errors import JobError
from stagerun.data.read.formats import base
from stagerun.data.read.rows import Reader
from stagerun.spec.job import Data

PAIRS = [
    ("NA", "null"),
    ("007", "1.50"),
    (' say "hi", é; ', "two\nlines\tand a tab"),
    ("", "1e5"),
    ("True", "=A1"),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = [(f"<s>{prompt}{completion}</s>", f"{completion}</s>") for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data) if path.name.lower().endswith(".gz") else data)
    return path


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=2)
    return sink.getvalue()


UNUSED = [1, "a", None, [1, {"b": 2.5}], True]
SAVED = {
    "clean.jsonl": JSONL,
    "bom-crlf-gaps.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n \r\n"),
    "unended.JSONL.GZ": JSONL.rstrip(),
    "names.ndjson": JSONL.replace('"prompt"', '" Prompt"').replace('"completion"', '"COMPLETION "'),
    "unused.json": "\n".join(
        json.dumps(row | {"id": value}) for row, value in zip(ROWS, UNUSED, strict=True)
    ),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50").replace('"1e5"', "1e5"),
    "array.json": json.dumps(ROWS),
    "indented.json.gz": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "clean.csv": table(),
    "excel.CSV ": "\ufeff" + table().replace("\n", "\r\n"),
    "mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(";"),
    "tabs.csv.gz": table("\t"),
    "clean.tsv": table("\t"),
    "names.csv": table(header=(" Prompt ", "COMPLETION ")),
    "title.csv": 'Prompts, "draft" 3; May\n\n,\n' + table(),
    "empty-rows.csv": table(rows=[row for pair in PAIRS for row in (pair, (), ("", ""))]),
    "more-columns.csv": table(
        header=("", "prompt", "completion", "id", "id"), rows=[(0, *pair) for pair in PAIRS]
    ),
    "joined.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(rows=PAIRS[2:]),
    "clean.parquet": parquet(ROWS),
    "clean.parquet.gz": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_cells_as_typed(llama, tmp_path, name):
    assert texts(llama, write(tmp_path / name, SAVED[name])) == EXPECTED


@pytest.mark.parametrize("name", SAVED)
def test_reading_goes_on_from_after_any_row(tmp_path, name):
    reader = Reader([str(write(tmp_path / name, SAVED[name]))], Data(), [{"prompt", "completion"}])
    rows = list(reader.rows())
    assert len(rows) == len(ROWS)
    for done, row in enumerate(rows, 1):
        assert list(reader.rows_of(0, row.after)) == rows[done:]


CELLS = st.text(st.sampled_from("a1 ,;\t|\"'\\\né{}[]\u2028"), max_size=8)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS.map("x{}".format)), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cells_survive_a_table_and_json(tmp_path_factory, pairs, separator):
    folder, rows = tmp_path_factory.mktemp("cells"), [{"a": a, "b": b} for a, b in pairs]
    files = [
        write(folder / "t.csv", table(separator, "ab", pairs)),
        write(folder / "t.json", json.dumps(rows, indent=1, ensure_ascii=False)),
    ]
    assert [row.cells for row in Reader(list(map(str, files)), Data(), [{"a", "b"}]).rows()] == 2 * rows


def test_an_array_on_one_long_line_is_read_in_pieces(tmp_path):
    rows = [{"text": "é" * length, "n": 1.5} for length in (70_000, 3, 200_000, *range(900))]
    file = write(tmp_path / "long.json", json.dumps(rows, ensure_ascii=False))
    assert [row.cells for row in Reader([str(file)], Data(), []).rows()] == rows


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("lines.txt", '\ufeff a, b\r\n\r\n"c" d\r\n', {}),
        ("one-column.csv", 'Text\n a, b\n"""c"" d"\n', {}),
        ("raw.tsv", 'id\ttext\n1\t a, b\n2\t"c" d\n', {"data__quotes": False}),
        ("excel.txt", 'id\tbody\n1\t a, b\n2\t"""c"" d"\n', {"data__text": "body"}),
        ("rows.dat", '{"text": " a, b"}\n{"text": "\\"c\\" d"}', {"data__format": "json"}),
    ],
)
def test_plain_texts(llama, tmp_path, name, content, keys):
    labels = [labelled for _, labelled in texts(llama, write(tmp_path / name, content), **keys)]
    assert labels == [" a, b</s>", '"c" d</s>']


GOOD = '{"text": "a"}\n'
BAD = {
    "latin.csv": ("text\nfine\ncafé\n".encode("latin-1"), "line 3: this is not UTF-8"),
    "wide.csv": ("text\nfine\n".encode("utf-16"), "line 1: this is not UTF-8"),
    "ragged.csv": ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells, and the header 2"),
    "short.csv": ("id,text\n1,a\n2\n", "line 3: the column 'text' is null or missing"),
    "open.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a cell's quotes do not match"),
    "twice.csv": ("text,text\na,b\n", "line 1: two columns are named 'text'"),
    "cases.csv": ("Text,TEXT\na,b\n", "'text' could mean any of"),
    "word.csv": ("body,type\na,image\nb,text\nc,text\n", "line 1: there is no column 'text' among"),
    "other.csv": ("A title\nid;body\n1;a\n", r"The columns are \['id', 'body'\]"),
    "header.csv": ("id,text\n", "has no rows"),
    "empty.json": ("[ ]", "has no rows"),
    "torn.jsonl": (GOOD + '{"text": "b\n' + GOOD, "line 2: malformed JSON"),
    "unclosed.jsonl": (GOOD + '{"text": "b"\n' + GOOD, "line 2: malformed JSON"),
    "title.jsonl": ("My rows\n" + GOOD, "line 1: malformed JSON.*'My rows'"),
    "torn.json": (f"[{GOOD},{GOOD}", "line 3: malformed JSON"),
    "strings.json": ('[\n"a"]', "line 2: malformed JSON: expected a row"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1: .* is half a character"),
    "deep.jsonl": (GOOD + '{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 2: .*nested over 100"),
    "deeper.jsonl": ('{"x": ' + "[" * 10**6, "line 1: .*nested over 100"),
    "fake.parquet": (GOOD, "Cannot read .*fake.parquet"),
    "sheet.xlsx": (GOOD, "does not tell a format"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_cannot_be_read_is_refused_with_its_line_and_cause(llama, tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(JobError, match=message) as caught:
        feed(llama, write(tmp_path / name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.txt", ""), ("a.csv", 'text\n"')])
def test_a_row_past_the_limit_is_refused(llama, tmp_path, name, start):
    with pytest.raises(JobError, match="over 16,777,216 characters"):
        feed(llama, write(tmp_path / name, start + "a" * (base.MOST_CHARACTERS + 9)))


def test_stray_quotes_that_join_rows_are_pointed_out(llama, tmp_path, capsys):
    assert len(texts(llama, write(tmp_path / "a.tsv", 'text\tn\n"a\t1\nb"\t2\n'))) == 1
    assert "set data.quotes=false): 1" in capsys.readouterr().out


def test_spaces_after_separators_are_kept_and_pointed_out(llama, tmp_path, capsys):
    assert texts(llama, write(tmp_path / "a.csv", "prompt, completion\na, b\n")) == [("<s>a b</s>", " b</s>")]
    assert "which stays in the text: 1" in capsys.readouterr().out


def test_a_torn_gzip_file_is_refused(llama, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSONL.encode() * 99)[:-20])
    with pytest.raises(JobError, match="Cannot read the data file"):
        feed(llama, tmp_path / "a.jsonl.gz")


def test_a_glob_or_a_folder_reads_its_files_in_order_whatever_their_formats(
    llama, tmp_path, monkeypatch, capsys
):
    folder = tmp_path / "my [rows]"
    write(folder / "a.CSV", table(rows=PAIRS[:2]))
    write(folder / "b.parquet", parquet(ROWS[2:4]))
    write(folder / "c/d.jsonl.gz", JSONL.splitlines()[4])
    write(folder / "notes.txt", "Not rows.")
    write(folder / ".hidden.jsonl", GOOD)
    assert texts(llama, folder) == EXPECTED
    assert "not reading notes.txt" in capsys.readouterr().out
    monkeypatch.chdir(folder)
    assert texts(llama, "[ab].*") == EXPECTED[:4]


def counts(model, data, **keys):
    return [opened.rows.tally.rows for opened in feeds(model, data, **keys) if opened]


def test_files_named_after_splits(llama, tmp_path):
    write(tmp_path / "train.jsonl", GOOD * 3)
    write(tmp_path / "test.jsonl", GOOD)
    assert counts(llama, tmp_path) == [3]
    assert (
        counts(llama, tmp_path, data__eval_path=tmp_path)
        == counts(llama, tmp_path, data__eval_split="test")
        == [3, 1]
    )
    with pytest.raises(JobError, match=r"has the splits \['test', 'train'\]"):
        feed(llama, tmp_path, data__split="dev")


def test_save_to_disk_folders(llama, tmp_path):
    whole = datasets.Dataset.from_list(ROWS)
    whole.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=whole.select([4, 0]), validation=whole).save_to_disk(tmp_path / "two")
    assert (
        texts(llama, tmp_path / "one") == texts(llama, tmp_path / "two", data__split="validation") == EXPECTED
    )
    assert texts(llama, tmp_path / "two", data__streaming=True, train__steps=1) == [EXPECTED[4], EXPECTED[0]]


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: "s/a-*.parquet"}
- config_name: large
  data_files:
  - {split: train, path: l/one.csv}
  - {split: held, path: l/two.csv}
---
"""


@pytest.mark.parametrize("streaming", [False, True])
def test_a_folder_in_the_hubs_layout(llama, tmp_path, streaming):
    write(tmp_path / "README.md", CARD)
    write(tmp_path / "s/a-0.parquet", parquet(ROWS[:1]))
    write(tmp_path / "s/a-1.parquet", parquet(ROWS[1:2]))
    write(tmp_path / "l/one.csv", table())
    write(tmp_path / "l/two.csv", table(rows=PAIRS[1:2]))
    keys = {"data__streaming": streaming, "train__steps": 1}
    assert texts(llama, tmp_path, data__config="small", **keys) == EXPECTED[:2]
    assert texts(llama, tmp_path, data__config="large", data__split="held", **keys) == EXPECTED[1:2]
    assert counts(llama, tmp_path, data__config="large", data__eval_split="held", **keys) == [5, 1]
    for config in ({}, {"data__config": "huge"}):
        with pytest.raises(JobError, match=r"small.*data\.config"):
            feed(llama, tmp_path, **config, **keys)


def test_a_held_out_fraction_is_apart_from_the_rest_whatever_the_seed(llama, tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(50))
    rest, held = ([s.row for s in samples(part)] for part in feeds(llama, data, data__eval_fraction=0.2))
    assert len(held) == 10 and sorted(rest + held) == list(range(50))
    assert held == [s.row for s in samples(feeds(llama, data, data__eval_fraction=0.2, train__seed=5)[1])]


def test_the_cache_follows_content_keys_and_tokenizer_and_mends_itself(llama, gpt2, tmp_path):
    cache = tmp_path / "cache"

    def entries(model, data, **keys):
        feed(model, data, data__cache=cache, **keys)
        return len(list(cache.glob("*/about.json")))

    data = write(tmp_path / "a.jsonl", JSONL)
    assert (
        entries(llama, data) == entries(gpt2, write(tmp_path / "b.jsonl", JSONL), data__micro_tokens=9) == 1
    )
    [tokens] = cache.glob("*/tokens")
    os.truncate(tokens, 8)
    assert texts(llama, data, data__cache=cache) == EXPECTED
    assert entries(llama, data, data__prompt="Q {prompt}") == 2
    assert entries(llama, data, kind="infer") == 3
    before = data.stat()
    os.utime(write(data, JSONL.replace("NA", "NB")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert entries(llama, data) == 4
    other = tiny.save_model(tmp_path / "other")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["null"])
    tokenizer.save_pretrained(other)
    assert entries(other, data) == 5


def _announce_builds():
    from stagerun.data.encode import cache

    build = cache._build
    cache._build = lambda *args: (print("building", flush=True), build(*args))


@pytest.mark.slow
def test_ranks_that_start_together_tokenize_once_and_results_keep_the_cells(llama, tmp_path, out):
    data = write(tmp_path / "rows.csv", table(";", rows=PAIRS * 20))
    outcome = infer(4, llama, data, out, before=_announce_builds, data__cache=tmp_path / "cache").succeeded()
    assert outcome.output.count("building") == 1
    assert [line["input"] for line in read_lines(out / "results.jsonl")] == ROWS * 20
