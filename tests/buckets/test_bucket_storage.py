"""The storage contract on a real S3 server, and what only a bucket can get wrong."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3
import storage_contract
from storage_contract import as_a_job, logged

from stagerun.common.errors import JobError
from stagerun.storage import retries
from stagerun.storage.bucket import lease
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import place


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.2)


class TestBucket(storage_contract.Contract):
    @pytest.fixture
    def new_folder(self):
        return lambda: place(s3.new_url())


class TestUnreliableBucket(storage_contract.Contract):
    @pytest.fixture
    def new_folder(self, proxy, monkeypatch):
        proxy.rate = 0.05
        monkeypatch.setattr(retries, "_patience", 60)
        return lambda: place(s3.new_url())


def _take_over(url):
    """As a job on another machine does, once the lease has lapsed."""
    s3.write(f"{url}/.lease", b'{"token": "another", "epoch": 1}')
    place(url).bucket.abort_uploads(place(url).key, lambda: None)


@pytest.mark.parametrize("size", [10, 2**24])
@pytest.mark.parametrize("exists", [False, True])
def test_a_write_that_arrives_after_a_takeover_replaces_nothing(url, proxy, size, exists):
    """The job has confirmed its lease, and its last request is then held up."""
    folder, taken = place(url), threading.Event()

    def overtake(request):
        is_last = request.command == ("PUT" if size == 10 else "POST") and "uploads" not in request.query
        if request.key.endswith("/file") and is_last and not taken.is_set():
            taken.set()
            _take_over(url)
            s3.write(f"{url}/file", b"the successor's")

    if exists:
        s3.write(f"{url}/file", b"earlier")
    proxy.before = overtake
    with pytest.raises(JobError, match="lost its lock"), as_a_job(folder) as storage:
        storage.write(folder / "file", bytes(size))
    assert s3.read(f"{url}/file") == b"the successor's" and not s3.uploads(url)


def test_a_large_put_whose_reply_was_lost_is_not_sent_for_ever(url, proxy):
    """The server refuses the second try before it has read it, which breaks the connection."""
    faults, data = iter(["dropped reply"] * 3), bytes(2**23)

    def lose_the_first_reply(request):
        if request.command == "PUT" and request.key.endswith("/file"):
            request.fault = next(faults, None)

    proxy.before = lose_the_first_reply
    storage_of(place(url)).write(place(url) / "file", data)
    assert s3.read(f"{url}/file") == data


def test_a_segment_that_arrives_after_a_takeover_is_no_part_of_the_log(url):
    log = place(url) / "log"
    with as_a_job(log.parent) as storage:
        storage.truncate(log, 0)
        storage.append(log, b"one ")
    epoch = s3.names(f"{url}/.segments/v1/log")[0].partition("-")[0]
    with as_a_job(log.parent) as storage:
        storage.truncate(log, 4)
        s3.write(f"{url}/.segments/v1/log/{epoch}-0000000003-4", b"a late and longer one")
        storage.append(log, b"two")
        assert logged(log) == b"one two"
        storage.seal(log)
    s3.write(f"{url}/.segments/v1/log/{epoch}-0000000004-4", b"later still")
    assert logged(log) == s3.read(log) == b"one two"


def test_a_reader_carries_on_when_the_segments_are_joined(url):
    log = place(url) / "log"
    with as_a_job(log.parent) as storage:
        storage.truncate(log, 0)
        storage.append(log, b"line\n")
        reader = storage.open_log(log)
        storage.seal(log)
        assert list(reader) == [b"line\n"]


def test_the_first_format_of_logs_and_leases_opens_and_a_later_one_is_refused(url):
    stored = {"log": b"abcdef", ".lease": b'{"version": 1, "token": "t", "epoch": 7, "released": true}'}
    for name, data in {"1-whole": b"", "2-4": b"", "3-4": b"XY", "4-6": b"Z"}.items():
        stored[f".segments/v1/log/{7:020d}-000000000{name}"] = data
    for name, data in stored.items():
        s3.write(f"{url}/{name}", data)
    with as_a_job(place(url)):
        assert logged(place(url) / "log") == b"abcdXYZ"
    s3.write(f"{url}/.segments/v2/log/8-1-0", b"")
    s3.write(f"{url}/.lease", b'{"version": 2}')
    for opening in (lambda: logged(place(url) / "log"), as_a_job(place(url)).__enter__):
        with pytest.raises(JobError, match="Upgrade stagerun"):
            opening()


def test_one_of_many_contenders_takes_a_lapsed_lease(url, monkeypatch):
    monkeypatch.setattr(lease, "_LEASE_SECONDS", 1.5)
    s3.write(f"{url}/.lease", b'{"token": "of a machine that is gone", "epoch": 1}')
    refused = threading.Semaphore(0)

    def contend(_):
        try:
            with lease.held(place(url), print):
                return all(refused.acquire(timeout=30) for _ in range(3))
        except JobError:
            refused.release()

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(contend, range(4)), key=bool) == [None, None, None, True]


def test_a_new_job_clears_the_multipart_uploads_of_its_own_folder(url):
    for folder in (url, f"{url}-other"):
        s3.client().create_multipart_upload(Bucket="runs", Key=place(folder).key + "/model/weights")
    with as_a_job(place(url)):
        assert (len(s3.uploads(url)), len(s3.uploads(f"{url}-other"))) == (0, 1)


def test_an_object_that_is_replaced_while_it_is_read_is_noticed(url):
    s3.write(f"{url}/file", b"first")
    reader = (place(url) / "file").open("rb")
    s3.write(f"{url}/file", b"other")
    with pytest.raises(retries.Changed):
        reader.read(io.DEFAULT_BUFFER_SIZE)


def test_a_server_that_ignores_conditions_is_refused(url, monkeypatch):
    """A mock: SeaweedFS itself honours them."""
    bucket = type(place(url).bucket)
    monkeypatch.setattr(bucket, "put_if", lambda self, key, data, *_: self.put(key, data))
    with pytest.raises(JobError, match="ignores conditional puts"):
        storage_of(place(url)).check(place(url))
    assert not s3.names(url)
