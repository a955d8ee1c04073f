"""What is refused before the queue, and jobs that are sent from Python."""

import functools

import fsspec
import pytest
import s3
import tiny
from ranks import read_lines, train
from torchx.specs.finder import ComponentValidationException

from stagerun import components
from stagerun.api import JobFailed, Launcher, attach
from stagerun.common.errors import JobError
from stagerun.launch.command_line import as_if_typed
from stagerun.storage import retries
from stagerun.storage.lookup import write_file
from stagerun.storage.places import place

READER = {"AWS_ACCESS_KEY_ID": "reader-id", "AWS_SECRET_ACCESS_KEY": "reader-secret"}
NOBODY = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
NOWHERE = {"AWS_ENDPOINT_URL": f"http://{s3.HOST}:1"}


@pytest.fixture
def submit(llama, data, url, monkeypatch):
    monkeypatch.setattr(retries, "_patience", 0.2)

    def build(scheduler="local_durable", cfg=None, variables=None, **flags):
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)
        with as_if_typed(scheduler, cfg or {}):
            return components.pipeline_train(**{"model": str(llama), "data": str(data), "out": url} | flags)

    return build


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"out": "s3://rusn/a"}, "There is no bucket s3://rusn."),
        ({"data": "s3://rusn/a.jsonl"}, "There is no bucket s3://rusn."),
        ({"data": "s3://runs/none/a.jsonl"}, "No data file matches s3://runs/none/a.jsonl"),
        ({"model": "s3://runs/none"}, "There is no model folder s3://runs/none"),
        ({"model": "s3://runs/none/checkpoints/step-2"}, "There is no checkpoint"),
        ({"variables": READER}, "Cannot write .* 403 AccessDenied"),
        ({"variables": {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}}, "403.* Check the credentials"),
        ({"variables": {"AWS_CA_BUNDLE": "/none.pem"}}, "Check AWS_CA_BUNDLE"),
        (
            {"out": "gs://runs/a", "variables": {"GOOGLE_SERVICE_ACCOUNT": "/none.json"}},
            "settings for gs://runs",
        ),
        ({"variables": NOBODY}, "There are no credentials"),
        ({"variables": NOWHERE}, "the server does not answer"),
        ({"variables": READER, "scheduler": "sbatch"}, "403 AccessDenied"),
        (
            {"variables": READER, "scheduler": "k8s", "cfg": {"secret_env": ",".join(READER)}},
            "403 AccessDenied",
        ),
    ],
)
def test_refusals_before_the_queue(submit, url, change, words):
    with pytest.raises((JobError, ComponentValidationException), match=words) as refusal:
        submit(**change)
    assert "-secret" not in str(refusal.value) and "-id" not in str(refusal.value) and not s3.names(url)


def test_other_files_and_bad_rows_are_refused_as_in_a_local_folder(submit, url):
    s3.write(f"{url}/rows.jsonl", b'{"prompt": "a", "completion": "b"}\n{"prompt": \n')
    with pytest.raises(Exception, match="already holds other files"):
        submit()
    with pytest.raises(Exception, match=f"{url}/rows.jsonl, line 2"):
        submit(data=f"{url}/rows.jsonl", out=f"{url}/run")


@pytest.mark.parametrize(
    "change",
    [
        {"variables": NOBODY, "scheduler": "sbatch"},
        {"variables": NOWHERE, "scheduler": "sbatch"},
        {"variables": READER, "scheduler": "k8s"},
        {"variables": READER, "env": {"AWS_PROFILE": "theirs"}},
        {"variables": READER, "cfg": {"env": "A:1,AWS_ENDPOINT_URL:http://theirs"}},
    ],
)
def test_what_the_workers_may_see_otherwise_is_left_to_them(submit, url, change):
    app = submit(model=f"{url}/a/checkpoints/step-1", data=f"{url}/rows.jsonl", **change)
    assert url in " ".join(app.roles[0].args) and "-secret" not in repr(app)


def test_the_workers_refuse_before_any_weight_loads(llama, data, url, monkeypatch):
    train(2, llama, data, "s3://rusn/a").refused("There is no bucket s3://rusn.")
    for name, value in READER.items():
        monkeypatch.setenv(name, value)
    assert "Loading" not in train(2, llama, data, url).refused("403 AccessDenied").output


def test_a_refused_submission_or_report_writes_nothing(llama, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.write(f"{url}/mine.txt", b"")
    send = functools.partial(Launcher("local_durable").train, model=llama, data=tiny.rows(2))
    for call, words in (
        (lambda: send(out="s3://rusn/a"), "There is no bucket"),
        (lambda: Launcher("local_durable", folder="s3://rusn/a").run(print), "There is no bucket"),
        (lambda: send(out=url), "already holds other files"),
        (lambda: send(out=f"{url}/run", model=f"{url}/mine.txt"), f"Did you mean {url}"),
        (lambda: write_file(place(url), b""), "is a folder"),
    ):
        with pytest.raises(JobError, match=words):
            call()
    assert s3.names(url) == ["mine.txt"]
    assert "rusn" not in [it["Name"] for it in s3.client().list_buckets()["Buckets"]]


def test_credentials_and_the_endpoint_come_from_a_profile(submit, tmp_path, monkeypatch):
    lines = ["[profile lab]", f"endpoint_url = {s3.ENDPOINT}", "aws_access_key_id = writer-id"]
    (tmp_path / "config").write_text("\n".join([*lines, "aws_secret_access_key = writer-secret"]))
    for name in (*READER, *NOWHERE):
        monkeypatch.delenv(name)
    assert submit(variables={"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "lab"})


def test_a_job_from_python_carries_its_code_through_the_bucket(llama, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, memory = tiny.rows(8), fsspec.filesystem("memory")
    memory.pipe("/torchx-workspace/costs.py", b"def cost(length):\n    return length\n")
    try:
        launcher = Launcher("local_durable", j="1x1")
        keys = {"train": {"steps": 2}, "device": "cpu", "report": {"html": False}}
        job = launcher.train(model=llama, data=rows, out=url, **keys)
        in_bucket = Launcher("local_durable", folder=f"{url}-objects", j="1x1")
        calls = in_bucket.map(lambda n: 6 // __import__("costs").cost(n), [2, 0])
    finally:
        memory.rm("/torchx-workspace", recursive=True)
    assert job.results() == read_lines(s3.download(url, tmp_path / "copy") / "metrics.jsonl")[-1:]
    assert [line["step"] for line in attach(job.id).metrics()] == [1, 2] and "step 2/2" in job._repr_html_()
    assert str(job.out / "model") == f"{url}/model" and any("code.data.pickle" in it for it in s3.names(url))
    three, failure = calls.results(return_exceptions=True)
    assert three == 3 and isinstance(failure, JobFailed) and "ZeroDivisionError" in str(failure)
    assert not list(tmp_path.glob(".stagerun/**/*.pickle"))
