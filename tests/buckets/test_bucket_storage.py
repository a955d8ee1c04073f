"""The storage contract on a real S3 server, and what only a bucket can get wrong."""

import contextlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3
import storage_contract
from storage_contract import as_a_job, logged

from stagerun.common.errors import JobError
from stagerun.storage import retries
from stagerun.storage.bucket import fencing, lease
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import place
from stagerun.store.folder import RunFolder, checkpoints_in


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


@pytest.mark.parametrize("name", ["step", "step/manifest.json"])
@pytest.mark.parametrize("late", ["the tombstone", "the delete"])
def test_a_removal_that_arrives_after_a_takeover_deletes_nothing(url, proxy, name, late):
    """The successor writes the very same bytes again, as a resumed run does."""
    files, taken = {"manifest.json": b"{}", "state.json": b"state"}, threading.Event()

    def write_them():
        for file, data in files.items():
            s3.write(f"{url}/step/{file}", data)

    def overtake(request):
        completes = request.command == "POST" and "uploadId" in request.query
        deletes = request.command == "DELETE" or request.query == "delete"
        if (completes if late == "the tombstone" else deletes) and not taken.is_set():
            taken.set()
            _take_over(url)
            write_them()

    write_them()
    with contextlib.suppress(JobError), as_a_job(place(url)) as storage:
        proxy.before = overtake
        storage.remove(place(url) / name)
    assert taken.is_set() and s3.contents(f"{url}/step") == files


def test_a_checkpoint_whose_removal_was_cut_short_is_none_and_the_next_job_removes_it(url):
    for name, data in {"manifest.json": fencing.TOMBSTONE, "__0_0-0123abcd.distcp": b"tensors"}.items():
        s3.write(f"{url}/checkpoints/step-1/{name}", data)
    run = RunFolder(url)
    assert not checkpoints_in(run.checkpoints)
    with as_a_job(run.path):
        run.remove_drafts()
    assert s3.names(url) == [".lease"]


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
        storage.log(log).truncate(0)
        storage.log(log).append(b"one ")
    epoch = s3.names(f"{url}/.segments/v1/log")[0].partition("-")[0]
    with as_a_job(log.parent) as storage:
        storage.log(log).truncate(4)
        s3.write(f"{url}/.segments/v1/log/{epoch}-0000000003-4", b"a late and longer one")
        storage.log(log).append(b"two")
        assert logged(log) == b"one two"
        storage.log(log).seal()
    s3.write(f"{url}/.segments/v1/log/{epoch}-0000000004-4", b"later still")
    assert logged(log) == s3.read(log) == b"one two"


def test_a_reader_carries_on_when_the_segments_are_joined(url):
    log = place(url) / "log"
    with as_a_job(log.parent) as storage:
        storage.log(log).truncate(0)
        storage.log(log).append(b"line\n")
        reader = storage.log(log).open()
        storage.log(log).seal()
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
