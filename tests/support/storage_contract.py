"""What every storage must do. A test module subclasses this, and gives the fixture `new_folder`."""

import contextlib
import random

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
    with storage_of(path).open_log(path) as file:
        return file.read()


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
        assert not (file.exists() or storage.stat_log(file) or logged(file) or storage.is_held(folder))
        assert storage.check(folder) == []
        with pytest.raises(FileNotFoundError):
            file.read_bytes()
        storage.remove(file)

    def test_a_write_that_fails_leaves_the_earlier_file(self, folder):
        with as_a_job(folder) as storage:
            storage.put(folder / "file", b"earlier")
            with pytest.raises(KeyError), storage.writing(folder / "file") as draft:
                draft.write_bytes(b"half")
                raise KeyError
        assert (folder / "file").read_bytes() == b"earlier"

    def test_a_folder_is_published_moved_and_removed(self, folder):
        model = folder / "model"
        with as_a_job(folder) as storage:
            for weights in ("old.safetensors", "new.safetensors"):
                storage.begin(model)
                for name in ("config.json", weights):
                    (storage.draft_of(model) / name).write_text(weights)
                storage.hand_in(model)
                assert not (model / "config.json").exists() or (model / "config.json").read_text() != weights
                storage.publish(model)
                assert names(model) == ["config.json", weights]
            storage.move(model, folder / "moved")
            assert (names(folder), (folder / "moved" / weights).read_text()) == (["moved"], weights)
            storage.remove(folder / "moved")
        assert names(folder) == []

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
                    storage.truncate(log, len(expected))
                elif change == "append":
                    expected += value
                    storage.append(log, value)
                elif change == "truncate":
                    expected = expected[: round(value * len(expected))]
                    storage.truncate(log, len(expected))
                else:
                    getattr(storage, change)(log)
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
            storage.truncate(folder / "log", 0)
        with storage.held(folder, print):
            for change in (
                lambda: storage.write(folder / "kept" / "file", b"spoilt"),
                lambda: storage.remove(folder / "kept"),
                lambda: storage.move(folder / "kept", folder / "moved"),
                lambda: storage.append(folder / "log", b"late") or storage.flush(folder / "log"),
            ):
                with pytest.raises(JobError, match="lost its lock"):
                    change()
        assert (names(folder), (folder / "kept" / "file").read_bytes()) == (["kept"], b"kept")
