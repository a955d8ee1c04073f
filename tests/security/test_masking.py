"""No password inside a URL is printed or stored."""

import json
import logging
import os

import faults
import pytest
import shell
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.common.errors import JobError
from stagerun.common.masking import masked
from stagerun.spec.load import load_job
from stagerun.spec.paths import refuse_urls

URL = "https://ann:hunter2@mirror.test:8443/simple"


@settings(derandomize=True, max_examples=60)
@given(st.sampled_from(["http", "postgresql+psycopg", "socks5"]), st.text("ab1@:/%$!#?'-", min_size=1))
def test_any_password_goes_and_the_rest_stays(scheme, password):
    password = f"Z{password}Z".replace("://", "")
    text = f"Cannot reach {scheme}://ann:{password}@host:80/a, or ann@example.org."
    assert masked(text) == f"Cannot reach {scheme}://(hidden)@host:80/a, or ann@example.org."


def test_tokens_go_too():
    assert (
        masked("https://t0ken@host/a?x=1&access_token=t0ken")
        == "https://(hidden)@host/a?x=1&access_token=(hidden)"
    )


@pytest.mark.parametrize(
    "url", ["hf://datasets/a/b@main", "http://host:80/a@b", "http://[::1]:80/a@b", "ssh://git@host"]
)
def test_other_urls_stay(url):
    assert masked(url) == url


def test_a_key_that_holds_one_is_refused(llama, data, out):
    with pytest.raises(JobError, match=r"data\.system holds a URL with a password"):
        refuse_urls(load_job("train", [f"data.system=Use {URL}"], None, str(llama), str(data), str(out)))


def fail_as_a_library_would():
    logging.getLogger("library").warning("Retrying %s", URL)
    raise ConnectionError(f"No route to {URL}")


def test_a_failure_leaves_it_in_neither_the_log_nor_the_run_folder(job, out):
    output = job.run(out, faults.at_step(2, fail_as_a_library_would), count=1).output
    assert output.count("https://(hidden)@mirror.test") == 2 and "hunter2" not in output
    assert "(hidden)@mirror.test" in (out / "attempts.json").read_text()
    assert not [file for file in out.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["local_durable", "sbatch", "k8s", "slurm", "local_cwd"])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_dry_run_shows_it(tmp_path, scheduler, form):
    cfg = (
        []
        if scheduler in ("slurm", "local_cwd")
        else ["-cfg", f"setup=pip install -i {URL} x,env=PROXY:{URL}"]
    )
    words = [
        "run",
        "-s",
        scheduler,
        *cfg,
        "--dryrun",
        *form,
        "stagerun.components.sh",
        "--env",
        f"HTTPS_PROXY={URL}",
    ]
    environment = os.environ | {"KUBECONFIG": str(tmp_path / "none")}
    output = shell.run("torchx", *words, "echo", URL, cwd=tmp_path, env=environment)
    assert "hunter2" not in output and "mirror.test" in output


@pytest.mark.slow
def test_the_job_gets_it_and_its_record_does_not(tmp_path):
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
    words = ["run", "-s", "local_durable", "--wait", "stagerun.components.sh", "--env", f"DATABASE={URL}"]
    shell.run(
        "torchx", *words, "--", "sh", "-c", 'echo "$DATABASE $0" >got', URL, cwd=tmp_path, env=environment
    )
    assert (tmp_path / "got").read_text().split() == [URL, URL]
    [status] = (tmp_path / "state").rglob("status.json")
    assert "hunter2" not in status.read_text() and json.loads(status.read_text())["outline"]["args"]
