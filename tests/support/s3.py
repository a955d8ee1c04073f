"""The S3 server of tests/buckets/run.sh, as boto3 sees it, and a proxy that makes it unreliable."""

import collections
import contextlib
import functools
import http.client
import http.server
import os
import random
import socket
import threading
import time
import urllib.parse
import uuid
from pathlib import Path

import shell

HOST, PORT = "10.77.0.1", 8333
ENDPOINT = f"http://{HOST}:{PORT}"
FAULTS = ("500", "503", "dropped request", "dropped reply", "cut reply", "slow")
Request = collections.namedtuple("Request", "method key query sent received")


@functools.cache
def client():
    import boto3

    assert os.environ.get("AWS_ACCESS_KEY_ID") == "writer-id", "Run this through tests/buckets/run.sh."
    made = boto3.client("s3", endpoint_url=ENDPOINT)
    with contextlib.suppress(made.exceptions.BucketAlreadyExists, made.exceptions.BucketAlreadyOwnedByYou):
        made.create_bucket(Bucket="runs")
    # A bucket's first object may not be readable at once.
    made.put_object(Bucket="runs", Key="first", Body=b"x")
    shell.until(functools.partial(_can_read, made))
    return made


def _can_read(made):
    from botocore.exceptions import BotoCoreError, ClientError

    with contextlib.suppress(BotoCoreError, ClientError):
        return made.get_object(Bucket="runs", Key="first")["Body"].read()


def new_url():
    client()
    return f"s3://runs/{uuid.uuid4().hex[:12]}"


def _key(url):
    return str(url).removeprefix("s3://runs/")


def names(url):
    prefix = f"{_key(url)}/"
    pages = client().get_paginator("list_objects_v2").paginate(Bucket="runs", Prefix=prefix)
    return sorted(it["Key"].removeprefix(prefix) for page in pages for it in page.get("Contents", ()))


def read(url):
    return client().get_object(Bucket="runs", Key=_key(url))["Body"].read()


def write(url, data):
    client().put_object(Bucket="runs", Key=_key(url), Body=data)


def remove(url):
    client().delete_object(Bucket="runs", Key=_key(url))


def contents(url):
    return {name: read(f"{url}/{name}") for name in names(url)}


def uploads(url):
    found = client().list_multipart_uploads(Bucket="runs", Prefix=f"{_key(url)}/")
    return [it["Key"] for it in found.get("Uploads", ())]


def upload(path, url):
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        write(url if file == path else f"{url}/{file.relative_to(path)}", file.read_bytes())
    return url


def download(url, folder):
    for name, data in contents(url).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


class Proxy(http.server.ThreadingHTTPServer):
    """It spoils `rate` of the requests, and all of them while `down` is set."""

    request_queue_size = 128

    def __init__(self, rate=0.0, seed=0):
        super().__init__((HOST, 0), _Handler)
        self.rate, self.down, self.draw = rate, False, random.Random(seed)
        self.requests, self.faults = [], collections.Counter()
        self.before = lambda handler: None
        """It may hold a request up, or set its `fault`."""
        self.endpoint = f"http://{HOST}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Killed jobs break their connections."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return self.drop()
        path, _, self.query = self.path.partition("?")
        self.key = urllib.parse.unquote(path).removeprefix("/runs").lstrip("/")
        self.fault = proxy.draw.choice(FAULTS) if proxy.draw.random() < proxy.rate else None
        proxy.before(self)
        fault = "dropped request" if proxy.down else self.fault
        proxy.faults[fault] += 1
        if fault == "dropped request":
            return self.drop()
        if fault in ("500", "503"):
            return self.reply(int(fault), [("Content-Length", "0")], b"")
        if fault == "slow":
            time.sleep(0.3)
        with contextlib.closing(http.client.HTTPConnection(HOST, PORT)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            answer = server.getresponse()
            data = answer.read()
        proxy.requests.append(Request(self.command, self.key, self.query, len(body), len(data)))
        if fault == "dropped reply":
            return self.drop()
        headers = [it for it in answer.getheaders() if it[0].lower() != "transfer-encoding"]
        if not answer.getheader("Content-Length"):
            headers.append(("Content-Length", str(len(data))))
        self.reply(answer.status, headers, data[: len(data) // 2] if fault == "cut reply" else data)
        if fault == "cut reply":
            self.drop()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def drop(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
