"""What every storage must do. A test module subclasses this, and gives the fixture `new_folder`."""

import contextlib
import json
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stagerun.common.errors import JobError
from stagerun.storage import lock
from stagerun.storage.lookup import storage_of

_CHANGES = st.one_of(
    st.tuples(st.just("append"), st.binary(min_size=1, max_size=20)),
    st.tuples(st.just("truncate"), st.floats(0, 1)),
    st.tuples(st.sampled_from(["flush", "seal", "restart"]), st.none()),
)


@contextlib.contextmanager
def as_a_job(folder):
    storage = storage_of(folder)
    with storage.held(folder, print) as marker, storage.join(folder, marker):
        yield storage


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.exists() and path.name[0] != ".")


def logged(path):
    with storage_of(path).log(path).open() as file:
        return file.read()


def export(folder, files):
    with storage_of(folder).transaction(folder) as transaction:
        for name, data in files.items():
            (transaction.scratch / name).parent.mkdir(exist_ok=True)
            (transaction.scratch / name).write_bytes(data)


def on_two_ranks(folder, write):
    """Threads stand in for the ranks of a transaction. Returns what each has raised."""
    values, barrier = [None, None], threading.Barrier(2, timeout=60)

    def run(rank):
        def gather(own):
            values[rank] = own
            barrier.wait()
            everyones = list(values)
            barrier.wait()
            return everyones

        with storage_of(folder).transaction(folder, rank == 0, gather, manifest_version=7) as transaction:
            transaction.together(lambda: write(transaction, rank))

    with ThreadPoolExecutor(2) as threads:
        return [it.exception() for it in [threads.submit(run, rank) for rank in (0, 1)]]


class Contract:
    @pytest.fixture
    def folder(self, new_folder):
        yield new_folder()
        lock._claim = None

    @pytest.mark.parametrize("size", [0, 5, 2**24 + 3])
    def test_a_file_reads_back_whole_and_in_parts(self, folder, size):
        data, file = random.Random(size).randbytes(size), folder / "a b=1,é%2F#?" / "file"
        with as_a_job(folder) as storage:
            storage.write(file, b"an earlier one")
            storage.write(file, data)
        assert file.read_bytes() == storage.local_copy(file).read_bytes() == data
        with file.open("rb") as stream:
            assert (stream.seek(size // 2), stream.read(7)) == (size // 2, data[size // 2 :][:7])
        assert (file.is_file(), file.is_dir(), file.stat().st_size) == (True, False, size)
        assert (file.parent.is_file(), file.parent.is_dir()) == (False, True)
        assert list(folder.glob("a*/file")) == [file] and not list(folder.glob("a*/other"))

    def test_what_is_not_there(self, folder):
        storage, file = storage_of(folder), folder / "none"
        assert not (file.exists() or storage.log(file).stat() or logged(file) or storage.is_held(folder))
        assert storage.check(folder) == []
        with pytest.raises(FileNotFoundError):
            file.read_bytes()
        storage.remove(file)

    def test_a_write_that_fails_leaves_the_earlier_file(self, folder):
        with as_a_job(folder) as storage:
            storage.write(folder / "file", b"earlier")
            with pytest.raises(KeyError), storage.writing(folder / "file") as draft:
                draft.write_bytes(b"half")
                raise KeyError
        assert (folder / "file").read_bytes() == b"earlier"

    def test_a_folder_is_replaced_moved_and_removed(self, folder):
        model = folder / "model"
        with as_a_job(folder) as storage:
            export(model, {"config.json": b"old", "old.safetensors": b"old", "old/file": b"old"})
            with pytest.raises(KeyError), storage.transaction(model) as transaction:
                (transaction.scratch / "config.json").write_text("never committed")
                raise KeyError
            assert (model / "config.json").read_text() == (model / "old/file").read_text() == "old"
            export(model, {"config.json": b"new", "new.safetensors": b"new"})
            assert names(model) == ["config.json", "new.safetensors"]
            storage.move(model, folder / "moved")
            assert (names(folder), (folder / "moved/config.json").read_text()) == (["moved"], "new")
            storage.remove(folder / "moved")
        assert names(folder) == []

    @pytest.mark.parametrize("fails", [False, True])
    def test_the_files_of_all_ranks_are_committed_with_checksums_or_none_is(self, folder, fails):
        def write(transaction, rank):
            with transaction.open(f"shard-{rank}") as file:
                file.write(b"of rank %d" % rank)
            if fails and rank:
                raise KeyError

        step = folder / "step"
        with as_a_job(folder) as storage:
            errors = on_two_ranks(step, write)
        assert storage.is_committed(step) != fails
        assert [type(it) for it in errors] == [KeyError if fails else type(None)] * 2
        if not fails:
            manifest = json.loads((step / "manifest.json").read_bytes())
            files = {f"shard-{rank}": [9, zlib.crc32(b"of rank %d" % rank)] for rank in (0, 1)}
            assert (manifest["version"], manifest["files"]) == (7, files)
            ranges = [(step / "shard-0", 0, 2), (step / "shard-0", 3, 7), (step / "shard-1", 8, 9)]
            parts = [(it.seek(0, 2), it.seek(0), it.read(1)) for it in storage.read_ranges(ranges)]
            assert parts == [(2, 0, b"o"), (4, 0, b"r"), (1, 0, b"1")]

    def test_later_changes_keep_their_order(self, folder):
        with as_a_job(folder) as storage:
            for number in range(5):
                storage.later(lambda number=number: storage.write(folder / "file", b"%d" % number))
            storage.settle()
            assert (folder / "file").read_bytes() == b"4"

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(changes=st.lists(_CHANGES, max_size=12))
    def test_a_log_is_what_was_appended_and_not_cut_off(self, new_folder, changes):
        log, expected = new_folder() / "log", b""
        with contextlib.ExitStack() as job:
            for change, value in [("restart", None), *changes, ("seal", None)]:
                if change == "restart":
                    job.close()
                    storage = job.enter_context(as_a_job(log.parent))
                    storage.log(log).truncate(len(expected))
                elif change == "append":
                    expected += value
                    storage.log(log).append(value)
                elif change == "truncate":
                    expected = expected[: round(value * len(expected))]
                    storage.log(log).truncate(len(expected))
                else:
                    getattr(storage.log(log), change)()
                    assert logged(log) == expected
        assert (log.read_bytes() if log.exists() else b"") == logged(log) == expected

    def test_a_second_job_is_refused_until_the_first_ends(self, folder):
        with as_a_job(folder) as storage:
            assert storage.is_held(folder)
            with pytest.raises(JobError, match="Another job is running"), storage.held(folder, print):
                pass
        assert not storage.is_held(folder)
        with as_a_job(folder):
            assert storage.is_held(folder)

    def test_a_job_that_lost_its_lock_changes_nothing(self, folder):
        with as_a_job(folder) as storage:
            storage.write(folder / "kept" / "file", b"kept")
        with storage.held(folder, print) as marker:
            joined = storage.join(folder, marker)
            joined.__enter__()
            storage.log(folder / "log").truncate(0)
        with storage.held(folder, print):
            for change in (
                lambda: storage.write(folder / "kept" / "file", b"spoilt"),
                lambda: storage.remove(folder / "kept"),
                lambda: storage.move(folder / "kept", folder / "moved"),
                lambda: storage.log(folder / "log").append(b"late") or storage.log(folder / "log").flush(),
                lambda: export(folder / "kept", {"file": b"spoilt"}),
            ):
                with pytest.raises(JobError, match="lost its lock"):
                    change()
        assert (names(folder), (folder / "kept" / "file").read_bytes()) == (["kept"], b"kept")
