"""The storage interface, for a local or shared file system."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from stagerun.common.errors import JobError
from stagerun.storage import atomic, lock
from stagerun.storage.interface import Storage


class LocalStorage(Storage[Path]):
    shares_drafts = True

    def __init__(self) -> None:
        self._flushed: set[Path] = set()

    def check(self, folder: Path) -> list[str]:
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise JobError(
                f"{nearest} is a file, so {folder} cannot be the run folder. Choose another --out."
            )
        if not os.access(nearest, os.W_OK):
            raise JobError(f"You cannot write to {nearest}. Choose another --out.")
        return os.listdir(folder) if nearest == folder else []

    def held(
        self, folder: Path, on_loss: Callable[[JobError], None]
    ) -> contextlib.AbstractContextManager[bytes]:
        return lock.held(str(folder), on_loss)

    def join(self, folder: Path, marker: bytes) -> contextlib.AbstractContextManager[None]:
        return lock.join(str(folder), marker)

    def is_held(self, folder: Path) -> bool:
        return lock.is_held(folder)

    def write(self, path: Path, data: bytes) -> None:
        with self.writing(path) as draft:
            draft.write_bytes(data)

    def put(self, path: Path, data: bytes) -> None:
        if path.is_dir():
            raise JobError(f"{path} is a folder. Name a file.")
        lock.confirm()
        with atomic.drafted(path) as draft:
            draft.write_bytes(data)

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        lock.confirm()
        path.parent.mkdir(parents=True, exist_ok=True)
        yield atomic.partial(path)
        atomic.publish(path)

    def local_copy(self, path: Path) -> Path:
        return path

    def remove(self, path: Path) -> None:
        if path.is_dir():
            return atomic.discard(path)
        lock.confirm()
        path.unlink(missing_ok=True)

    def move(self, folder: Path, target: Path) -> None:
        lock.confirm()
        folder.rename(target)

    def begin(self, folder: Path) -> None:
        atomic.fresh_draft(folder)

    def draft_of(self, folder: Path) -> Path:
        return atomic.partial(folder)

    def hand_in(self, folder: Path) -> None:
        pass

    def publish(self, folder: Path) -> None:
        atomic.publish(folder)

    def open_log(self, path: Path) -> IO[bytes]:
        return path.open("rb") if path.exists() else io.BytesIO()

    def stat_log(self, path: Path) -> os.stat_result | None:
        return path.stat() if path.exists() else None

    def truncate(self, path: Path, size: int) -> None:
        if path.exists() and path.stat().st_size != size:
            with path.open("rb+") as file:
                lock.confirm()
                file.truncate(size)

    def append(self, path: Path, data: bytes) -> None:
        atomic.append(path, data)

    def flush(self, path: Path) -> None:
        if path.exists():
            atomic.flush(path)
            if path not in self._flushed:
                atomic.flush(path.parent)
                self._flushed.add(path)

    def flush_soon(self, path: Path) -> None:
        self.flush(path)

    def seal(self, path: Path) -> None:
        self.flush(path)

    def later(self, change: Callable[[], object], size: int = 0) -> None:
        change()

    def settle(self) -> None:
        pass
