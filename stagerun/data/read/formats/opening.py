"""Opens a data file: unpacks it, and fails if it changes while the job still reads it."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from stagerun.common.errors import JobError
from stagerun.storage import digests, downloads
from stagerun.storage.bucket.client import Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.digests import Stamp
from stagerun.storage.places import place
from stagerun.storage.retries import Changed, Denied, Unreachable

_BUFFER_BYTES = 2**18
# Large dumps are often made with `zstd --long=31`, whose window is refused by default.
_MOST_ZSTD_WINDOW_BITS = 31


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
def unpacked(stored: IO[bytes], name: str, compression: str | None) -> Iterator[Any]:
    if not compression:
        yield stored
        return
    faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    opened: Any
    if compression == "gz":
        opened = gzip.GzipFile(fileobj=stored)
    elif compression == "bz2":
        opened = bz2.BZ2File(stored)
    elif compression == "xz":
        opened = lzma.LZMAFile(stored)  # noqa: SIM115
    else:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        options: Any = {zstd.DecompressionParameter.window_log_max: _MOST_ZSTD_WINDOW_BITS}
        opened, faults = zstd.ZstdFile(stored, options=options), (*faults, zstd.ZstdError)
    try:
        with opened:
            yield opened
    except faults as error:
        # With a number it is the system's failure, and not the content's.
        if getattr(error, "errno", None):
            raise
        raise JobError(f"Cannot read the data file {name}: {error}.") from None
