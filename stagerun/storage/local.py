"""The storage interface, for a local or shared file system."""

import contextlib
import io
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from stagerun.common.errors import JobError
from stagerun.storage import atomic, lock
from stagerun.storage.interface import Log, Storage
from stagerun.storage.transaction import Transaction, files_in


class LocalTransaction(Transaction):
    """All ranks write into one draft folder, and renaming that is the commit."""

    path: Path

    @property
    def _draft(self) -> Path:
        return atomic.draft_of(self.path)

    def _scratch_root(self) -> Path:
        lock.confirm()
        self._draft.mkdir(parents=True, exist_ok=True)
        return self._draft

    @contextlib.contextmanager
    def _create(self, name: str) -> Iterator[IO[bytes]]:
        with (self._scratch_root() / name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _hand_in(self) -> list[str]:
        files = files_in(self.scratch)
        lock.confirm()
        for name, file in files.items():
            (target := self._draft / name).parent.mkdir(parents=True, exist_ok=True)
            atomic.open_up(file.rename(target))
            atomic.fsync(target)
        shutil.rmtree(self.scratch)
        return list(files)

    def _publish(self, names: set[str]) -> None:
        if not all((self._draft / name).exists() for name in names):
            lock.confirm()
            raise JobError(f"The nodes do not share {self.path.parent}. Put --out on a shared file system.")
        atomic.publish(self._draft, self.path)
        # The parent may be new too, as checkpoints/ is at the first save.
        with contextlib.suppress(PermissionError):
            atomic.fsync(self.path.parent.parent)

    def _discard(self) -> None:
        atomic.remove_draft(self._draft)


class LocalStorage(Storage[Path]):
    held, join, is_held = staticmethod(lock.held), staticmethod(lock.join), staticmethod(lock.is_held)
    transaction, writing = LocalTransaction, staticmethod(atomic.writing)

    def check(self, folder: Path) -> list[str]:
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise JobError(
                f"{nearest} is a file, so {folder} cannot be the run folder. Choose another --out."
            )
        if not os.access(nearest, os.W_OK):
            raise JobError(f"You cannot write to {nearest}. Choose another --out.")
        return os.listdir(folder) if nearest == folder else []

    def log(self, path: Path) -> Log:
        return _LocalLog(path)

    def working_copy(self, folder: Path, needs: Callable[[str], bool]) -> "_InPlace":
        lock.confirm()
        return _InPlace(folder)

    def remove(self, path: Path) -> None:
        if path.is_dir() and path.suffix != atomic.PARTIAL:
            # So that a half-deleted folder never has the name of a whole one.
            with atomic.set_aside(path):
                return
        lock.confirm()
        atomic.remove_draft(path)

    def move(self, folder: Path, target: Path) -> None:
        lock.confirm()
        folder.rename(target)

    def is_committed(self, folder: Path) -> bool:
        return folder.exists()

    def etags(self, folder: Path) -> dict[str, str]:
        return {}

    def read_ranges(self, ranges: Sequence[tuple[Path, int, int]]) -> Iterator[IO[bytes]]:
        for path, in_file in itertools.groupby(ranges, lambda it: it[0]):
            with _Window(io.FileIO(path)) as window:
                for _, start, stop in in_file:
                    window.start, window.stop = start, stop
                    window.seek(0)
                    yield window

    def local_copy(self, path: Path) -> Path:
        return path


@dataclass
class _LocalLog(Log):
    path: Path

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.path.exists() else io.BytesIO()

    def stat(self) -> os.stat_result | None:
        return self.path.stat() if self.path.exists() else None

    def truncate(self, size: int) -> None:
        if (stat := self.stat()) and stat.st_size != size:
            with self.path.open("rb+") as file:
                lock.confirm()
                file.truncate(size)

    def append(self, data: bytes) -> None:
        if is_new := not self.path.exists():
            lock.confirm()
        with self.path.open("ab") as file:
            # As late as possible, since this write goes straight into the file.
            lock.confirm()
            file.write(data)
        if is_new:
            atomic.fsync(self.path.parent)

    def flush(self, wait: bool = True) -> None:
        if self.path.exists():
            atomic.fsync(self.path)

    def seal(self) -> None:
        self.flush()


@dataclass
class _InPlace:
    path: Path

    def push(self) -> None:
        pass


class _Window(io.BufferedReader):
    """Seeks as if the file began at `start` and ended at `stop`."""

    start = stop = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(offset + (self.start, super().tell(), self.stop)[whence]) - self.start

    def tell(self) -> int:
        return super().tell() - self.start
