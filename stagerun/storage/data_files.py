"""Finds and opens data files on a disk or in a bucket, and fails if one changes while a job reads it."""

import contextlib
import functools
import glob
import io
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from stagerun.common.errors import JobError, suggestion
from stagerun.storage import digests, downloads
from stagerun.storage.bucket.client import Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.digests import Stamp
from stagerun.storage.places import place
from stagerun.storage.retries import Changed, Denied, Unreachable

_BUFFER_BYTES = 2**18


class ReadFailure(JobError):
    """A fault that one rank can meet alone. A bad row, by contrast, stops all ranks at the same step."""


class DataFile:
    """Whenever it is opened, it gives the bytes that it had when the job first saw it, or else an error."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_local = os.path.isabs(name) or "://" not in name
        self.stamp: Stamp | None = None
        self._hash: Callable[[IO[bytes]], str] | None = None
        self._digest = ""
        if self._is_local:
            with self._reading():
                self.stamp = Stamp.of(name)

    def full_digest(self, cache: Path) -> str:
        with self._reading():
            return self._know_by(digests.hash_all, digests.full_digest(Path(self.name), cache))

    def sampled_digest(self) -> str:
        """A file on the hub is known by its address, which has a commit."""
        if not self._is_local:
            return self.name
        with self._reading():
            return self._know_by(digests.hash_samples, digests.sampled_digest(Path(self.name)))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The bytes as they are stored."""
        with self._reading():
            if self._is_local:
                with io.BufferedReader(_CheckedFile(self.name, self._check), _BUFFER_BYTES) as file:
                    yield file
            else:
                import fsspec

                with fsspec.open(self.name, "rb") as file:
                    yield file

    def _know_by(self, method: Callable[[IO[bytes]], str], digest: str) -> str:
        if Stamp.of(self.name) != self.stamp:
            raise self._changed()
        self._hash, self._digest = method, digest
        return digest

    def _check(self, descriptor: int) -> None:
        stamp = Stamp.of(descriptor)
        if stamp == self.stamp:
            return
        assert self.stamp
        # The stamp also changes with a touch, a chmod or a fresh copy, so the content decides where it can.
        rewritten = stamp.modified != self.stamp.modified
        samples_miss = self._hash is digests.hash_samples and stamp.size > digests.WHOLLY_SAMPLED_BYTES
        if not self._hash or stamp.size != self.stamp.size or (rewritten and samples_miss):
            raise self._changed()
        place = os.lseek(descriptor, 0, os.SEEK_CUR)
        with open(descriptor, "rb", closefd=False) as file:
            if self._hash(file) != self._digest:
                raise self._changed()
        os.lseek(descriptor, place, os.SEEK_SET)
        self.stamp = stamp

    def _changed(self) -> ReadFailure:
        return ReadFailure(
            f"The data file {self.name} changed while the job was reading it. Put the original back and run "
            "the same command to carry on, or choose another --out for the new rows."
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except JobError:
            raise
        except Exception as error:
            # Each remote file system has errors of its own.
            if self._is_local and not isinstance(error, OSError):
                raise
            cause = getattr(error, "strerror", None) or error
            raise ReadFailure(f"Cannot read the data file {self.name}: {cause}.") from None


class _BucketFile(DataFile):
    """It is read where it is, until its digest is wanted. From then on, this machine has a copy."""

    def __init__(self, path: BucketPath) -> None:
        super().__init__(str(path))
        self._path = path
        self._copy: DataFile | None = None

    def full_digest(self, cache: Path) -> str:
        self._copy = DataFile(str(downloads.local_copy(self._path, self._stat)))
        self.stamp = self._copy.stamp
        return self._copy.full_digest(cache)

    def sampled_digest(self) -> str:
        return f"{self._stat.st_size} {self._stat.etag}"

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self._copy.open() if self._copy else self._path.reader(self._stat).buffered() as file:
                yield file
        except (Changed, FileNotFoundError):
            raise self._changed() from None
        except (Denied, Unreachable) as error:
            raise ReadFailure(str(error)) from None

    @functools.cached_property
    def _stat(self) -> Stat:
        return self._path.stat()


def data_file(name: str) -> DataFile:
    return _BucketFile(path) if isinstance(path := place(name), BucketPath) else DataFile(name)


class _CheckedFile(io.FileIO):
    def __init__(self, name: str, check: Callable[[int], None]) -> None:
        super().__init__(name)
        self._check = check

    def readinto(self, buffer: Any) -> int | None:
        # The check comes after the read, so that no byte of a later write gets past it.
        count = super().readinto(buffer)
        self._check(self.fileno())
        return count

    def readall(self) -> bytes:
        data = super().readall()
        self._check(self.fileno())
        return data


@contextlib.contextmanager
def local_view(name: str, read: Collection[str]) -> Iterator[tuple[str, Callable[[str], str]]]:
    """A file, folder or glob as a local path, and a function that puts the real names back into a text.

    So tools that choose among local files work on a bucket too. Its objects appear as empty files, but for
    those whose names are in `read`.
    """
    if not isinstance(url := place(name), BucketPath):
        yield name, str
        return
    if url.is_file():
        folder, names = url.parent, [url.name]
    else:
        folder = url
        while glob.escape(folder.key) != folder.key and not folder.is_dir():
            folder = folder.parent
        names = list(folder.files())
    if not names:
        hint = suggestion(url.name, [path.name for path in url.parent.iterdir()])
        raise JobError(f"No data file matches {url}.{hint or ' Check the path.'}")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / "data"
        for file in names:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).write_bytes((folder / file).read_bytes() if os.path.basename(file) in read else b"")
        yield str(url).replace(str(folder), str(root), 1), lambda text: text.replace(str(root), str(folder))
