"""Replies that the test bucket never gives, from a mock on loopback. obstore and its peers are real."""

import http.server
import json
import os
import threading
import urllib.parse

import pytest

from stagerun.common.errors import JobError
from stagerun.storage import retries
from stagerun.storage.bucket.client import Bucket, Stat
from stagerun.storage.bucket.connection import VARIABLE_PREFIXES
from stagerun.storage.retries import NoAccess


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        replies = self.server.replies.get(self.command, [(404, "")])
        status, text = replies.pop(0) if len(replies) > 1 else replies[0]
        self.send_response_only(status)
        for name, value in {"ETag": '"1"', "Content-Length": len(text), "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text.encode())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = answer


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It is also the proxy for every host, so nothing goes elsewhere."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.replies = [], {}
        running.url = url = f"http://127.0.0.1:{running.server_port}"
        for name in [it for it in os.environ if it.startswith(VARIABLE_PREFIXES) or "_proxy" in it.lower()]:
            monkeypatch.delenv(name)
        settings = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
        settings |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": str(tmp_path / "config")}
        for name, value in (
            settings | {"GOOGLE_BASE_URL": url, "http_proxy": url, "https_proxy": url}
        ).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def error(code):
    return f"<Error><Key>a</Key><Code>{code}</Code><Message>No.</Message></Error>"


def deleting(*codes):
    return [
        (200, f"<DeleteResult>{error(it) if it else '<Deleted><Key>a</Key></Deleted>'}</DeleteResult>")
        for it in codes
    ]


def test_a_denied_delete_is_told_at_once(server):
    server.replies["POST"] = deleting("AccessDenied")
    with pytest.raises(retries.Denied, match="Cannot delete s3://runs/a: the server answers AccessDenied"):
        Bucket("s3", "runs").delete(["a"])
    assert len(server.requests) == 1


@pytest.mark.parametrize("code", ["InternalError", "NoSuchKey"])
def test_a_key_that_failed_for_a_passing_cause_is_deleted(server, code):
    server.replies["POST"] = deleting(code, None)
    Bucket("s3", "runs").delete(["a"])
    assert len(server.requests) == 2


@pytest.mark.parametrize("is_conditional", [False, True])
def test_a_put_that_meets_another_is_sent_again(server, is_conditional):
    server.replies["PUT"] = [(409, error("ConditionalRequestConflict")), (200, "")]
    bucket = Bucket("s3", "runs")
    assert (bucket.put_if("a", b"x", None) if is_conditional else bucket.put("a", b"x")).etag == '"1"'


def test_a_put_that_has_lost_is_not(server):
    server.replies["PUT"] = [(412, error("PreconditionFailed"))]
    with pytest.raises(retries.Changed):
        Bucket("s3", "runs").put_if("a", b"x", None)


@pytest.mark.parametrize("call", [Bucket.stat, Bucket.read, Bucket.files])
def test_expired_credentials_are_named(server, call):
    server.replies = {verb: [(400, error("ExpiredToken"))] for verb in ("HEAD", "GET")}
    with pytest.raises(JobError, match="credentials have expired"):
        call(Bucket("s3", "runs"), "a")


@pytest.mark.parametrize(("style", "url"), [("virtual", "runs.s3.test/a"), ("path", "s3.test/runs/a")])
def test_the_profiles_addressing_style_is_followed(server, tmp_path, monkeypatch, style, url):
    (tmp_path / "config").write_text(f"[default]\ns3 =\n  addressing_style = {style}\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://s3.test")
    assert Bucket("s3", "runs").stat("a") is None
    assert [it.path for it in server.requests] == [f"http://{url}"]


def test_googles_federated_credentials_are_exchanged_for_a_token(server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("from the cluster")
    credentials = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/locations/global/workforcePools/pool/providers/one",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "federated.json").write_text(json.dumps(credentials))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "federated.json"))
    server.replies["POST"] = [(200, json.dumps({"access_token": "exchanged", "expires_in": 3600}))]
    assert Bucket("gs", "runs").stat("a") is None
    last = server.requests[-1]
    assert urllib.parse.urlsplit(last.path).path == "/runs/a"
    assert last.headers["Authorization"] == "Bearer exchanged"
    Bucket("gs", "runs").delete_if("a", Stat(1, 0, '"etag"', "77"))
    last = server.requests[-1]
    assert (last.command, last.headers["x-goog-if-generation-match"]) == ("DELETE", "77")
    server.replies["POST"] = [(400, json.dumps({"error": "invalid_grant"}))]
    with pytest.raises(NoAccess, match="external_account credentials"):
        Bucket("gs", "runs")
