"""URLs, YAML that expands without end, and absurd sizes: each is refused at once, or costs little."""

import os
from pathlib import Path

import pytest
import yaml
from faults import on_call
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, weights
from torchx.specs.finder import ComponentValidationException

from stagerun import components
from stagerun.api import Launcher
from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.data.read.files import find_files
from stagerun.schedulers.k8s import manifests
from stagerun.schedulers.options import Options
from stagerun.spec.job import Data
from stagerun.spec.load import load_job

NO_URLS = "URLs are not supported"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "word",
    [
        "out=az://b/run",
        "out=S3:/b/run",
        "out=s3//b/run",
        "out=file:///tmp/run",
        "data.cache=gs://b/cache",
        "data.cache=simplecache::s3://b/cache",
        "data.path=az://b/*.jsonl",
        "data.eval_path=abfs://b/rows.jsonl",
        "model.name=az://b/model",
        "data.chat_template=gs://b/chat.jinja",
        "code.task=s3://b/task.py:Task",
        "packing.cost=s3://b/cost.py:cost",
        "report.tracker=s3://b/track.py:track",
    ],
)
def test_a_url_in_a_path_key_is_refused_before_the_queue(llama, data, here, word):
    with pytest.raises(ComponentValidationException, match=f"{word.partition('=')[0]} cannot be .*{NO_URLS}"):
        components.pipeline_train(word, model=str(llama), data=str(data))
    assert not os.listdir(here)


@pytest.mark.parametrize(
    "call",
    [
        lambda: load_job("train", config="s3://b/job.yaml"),
        lambda: Launcher("local_durable", folder="az://b/objects"),
        lambda: Launcher("local_durable").train(model="m", data="d", out=Path("s3://b/run")),
        lambda: Launcher("local_durable").sweep({"train.lr": [1]}, model="m", data="d", out="az://b/runs"),
        lambda: Options.read({"job_dir": "s3://b/jobs"}),
        lambda: Options.read({"output": "gs://b/%j.log"}),
        lambda: stagerun(["export", "run", "az://b/model"]),
        lambda: stagerun(["export", "az://b/run", "model"]),
        lambda: stagerun(["report", "run", "--out", "az://b/report.html"]),
        lambda: stagerun(["report", "az://b/run"]),
    ],
)
def test_a_url_is_refused_wherever_else_a_path_goes(here, call):
    with pytest.raises((JobError, SystemExit), match=NO_URLS):
        call()
    assert not os.listdir(here)


@pytest.mark.parametrize("url", ["s3://b/a/run", "S3://b/a/run/", " s3://b//a/run\n"])
def test_a_url_in_a_bucket_has_one_spelling(here, url):
    job = load_job("train", [f"data.mix.a.path={url}"], model=url, out=url)
    assert job.out == job.model.name == job.data.mix["a"]["path"] == "s3://b/a/run" and not os.listdir(here)


@pytest.mark.parametrize(
    "url",
    ["s3://id:hunter2@b/run", "s3://id:hunter2/x@b/run", "https://id:hunter2@b/run", "s3://", "gs://b/../a"],
)
def test_a_malformed_url_is_refused_and_no_password_is_repeated(url):
    with pytest.raises(JobError, match=r"BUCKET/PATH|Leave out") as refusal:
        load_job("train", model="m", data="d", out=url)
    assert "hunter2" not in str(refusal.value)


def test_a_colon_or_a_url_in_other_places_is_kept(here):
    words = ["out=./s3:/b", "data.cache=12:30/a", "data.prompt=s3://b/{x}", "data.chat_template=s3://{{ x }}"]
    job = load_job("train", words, model="m", data="d")
    assert (job.out, job.data.cache) == (str(here / "s3:/b"), str(here / "12:30/a"))
    assert (job.data.prompt, job.data.chat_template) == ("s3://b/{x}", "s3://{{ x }}")


def nested_aliases(form):
    """A list of anchors, of which the last, *a5, expands to 9**6 items."""
    anchors = ["&a0 " + form(["x"] * 9)]
    anchors += [f"&a{level} " + form([f"*a{level - 1}"] * 9) for level in range(1, 6)]
    return f"[{', '.join(anchors)}]"


LISTS = nested_aliases(lambda items: f"[{', '.join(items)}]")
MAPPINGS = nested_aliases(lambda items: "{" + ", ".join(f"k{n}: {it}" for n, it in enumerate(items)) + "}")


@pytest.mark.parametrize(
    "text",
    [
        f"infer: {{stop: {LISTS}}}",
        f"capture: {{modules: {LISTS}}}",
        f"? {LISTS}\n: 1",
        f"a: {MAPPINGS}\nb: *a5",
        f"data.text: &a {'x' * 10_000}\ninfer.stop: [{'*a, ' * 1000}]",
        "infer: {stop: &a [*a]}",
    ],
    ids=["stop", "list", "key", "mappings", "long", "cycle"],
)
def test_a_job_file_whose_aliases_explode_is_refused_in_a_line(here, text):
    (here / "job.yaml").write_text(text)
    with pytest.raises(JobError) as refusal:
        load_job("infer", config="job.yaml", model="m", data="d")
    assert len(str(refusal.value)) < 200 and "job.yaml, line 1: the aliases" in str(refusal.value)


def test_exploding_aliases_are_refused_in_k8s_options_and_in_a_data_sets_card(here):
    (here / "patch.yaml").write_text(f"spec: {MAPPINGS}")
    for given in ("patch.yaml", f"spec: {MAPPINGS}"):
        with pytest.raises(JobError, match="the aliases"):
            manifests._raw(given)
    (here / "README.md").write_text(
        f"---\ntags: {LISTS}\nconfigs: [{{config_name: a, data_files: *a5}}]\n---\n"
    )
    with pytest.raises(JobError, match=r"README\.md, line 2: the aliases"):
        find_files(str(here), Data())


def test_ordinary_aliases_work_and_a_list_in_a_list_is_named(here):
    patch = "a: &a {x: [1, 2]}\nb: {<<: *a, y: *a}"
    assert manifests._raw(patch) == yaml.safe_load(patch)
    (here / "job.yaml").write_text("data.prompt: &q 'Q:'\ninfer: {task: generate, stop: [*q, *q]}")
    assert load_job("infer", config="job.yaml", model="m", data="d").infer.stop == ["Q:", "Q:"]
    (here / "job.yaml").write_text("capture.modules: [[a]]")
    with pytest.raises(JobError, match="takes a list of plain values"):
        load_job("infer", config="job.yaml", model="m", data="d")


def test_ten_million_microbatches_are_refused_before_the_queue(llama, data, here):
    with pytest.raises(ComponentValidationException, match=r"train\.microbatches cannot be.*65536"):
        components.pipeline_train("train.microbatches=10000000", model=str(llama), data=str(data))


_passes = []


def _count_a_pass():
    _passes.append(None)
    assert len(_passes) <= 40, "The empty packs are being run."


@pytest.mark.parametrize(
    ("ranks", "packs", "keys"),
    [
        (1, 1000, {}),
        (2, 2**16, {}),
        (2, 1000, {"parallel__pp": 1, "parallel__shard": True}),
    ],
)
@pytest.mark.slow
def test_a_step_of_mostly_empty_packs_skips_them_and_is_right(llama, rows, data, out, ranks, packs, keys):
    keys |= {"train__optimizer": "sgd", "train__lr": 1, "train__clip": 0, "data__micro_tokens": 40}
    counting = on_call("stagerun.parallel.pipeline.runner._Round.run", _count_a_pass)
    train(ranks, llama, data, out, before=counting, train__microbatches=packs, **keys).succeeded()
    loss, gradients = Reference(llama).gradients(rows)
    assert [line["loss"] for line in metrics(out)] == [pytest.approx(loss, rel=1e-5)]
    trained = weights(out / "model")
    assert_close({name: before - trained[name] for name, before in weights(llama).items()}, gradients, 1e-3)


def test_a_huge_token_budget_makes_no_empty_packs_without_end(llama, rows, data, out):
    infer(1, llama, data, out, data__micro_tokens=10**9, timeout=20).succeeded()
    wanted = [Reference(llama).logprobs(row).sum().item() for row in rows[:2]]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")[:2]] == pytest.approx(
        wanted, rel=1e-5
    )
