"""The storage interface, for a bucket."""

import contextlib
import functools
import io
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from stagerun.common.errors import JobError
from stagerun.storage import downloads, lock, retries
from stagerun.storage.bucket import lease
from stagerun.storage.bucket.client import Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.segments import Segmenter, View, view_of
from stagerun.storage.bucket.uploads import Backlog, upload
from stagerun.storage.digests import short_hash
from stagerun.storage.interface import Storage

# A folder is of no use without these, so they are written last, and removed first.
_MARKERS = ("adapter_config.json", "config.json", ".origin.json", "manifest.json")
_PROBE = ".probe"
_LARGEST_COPY = 5 * 10**9


class BucketStorage(Storage[BucketPath]):
    shares_drafts = False

    def __init__(self) -> None:
        self._backlog, self._guard = Backlog(), threading.RLock()
        self._logs: dict[BucketPath, Segmenter] = {}

    def check(self, folder: BucketPath) -> list[str]:
        if folder.is_file():
            raise JobError(f"{folder} is a file, so it cannot be the run folder. Choose another --out.")
        # Some servers go on listing a folder that has been emptied.
        names = [path.name for path in folder.iterdir() if path.exists()]
        probe = folder / _PROBE
        is_conditional = False
        try:
            probe.bucket.put_if(probe.key, b"", Stat(0, 0, '"no-such-etag"', "1"))
        except retries.Changed:
            is_conditional = True
        # Old checkpoints must be deleted, so that is tried too.
        probe.bucket.delete([probe.key])
        if is_conditional:
            return names
        raise JobError(
            f"The server of {folder} ignores conditional puts, so it cannot keep two jobs out of one run "
            "folder. Upgrade it, or choose another --out."
        )

    @contextlib.contextmanager
    def held(self, folder: BucketPath, on_loss: Callable[[JobError], None]) -> Iterator[bytes]:
        with lease.held(folder, on_loss) as marker:
            abort = functools.partial(
                folder.bucket.abort_uploads, folder.key, lambda: _confirm(folder, marker)
            )
            abort()
            yield marker
            # Those of this job's own failed tries.
            abort()

    @contextlib.contextmanager
    def join(self, folder: BucketPath, marker: bytes) -> Iterator[None]:
        if not lease.is_ours(folder, marker):
            raise JobError(f"The nodes do not see the same {folder}. Give them all the same endpoint.")
        self._backlog, self._logs = Backlog(), {}
        with lock.claimed(marker, functools.partial(_confirm, folder, marker)):
            yield
            self.settle()

    def is_held(self, folder: BucketPath) -> bool:
        return lease.is_held(folder)

    def write(self, path: BucketPath, data: bytes) -> None:
        upload(path, io.BytesIO(data))

    def put(self, path: BucketPath, data: bytes) -> None:
        # Listing also refuses a mistyped bucket, which some servers would create for a put.
        if path.is_dir():
            raise JobError(f"{path} is a folder. Name a file.")
        self.write(path, data)

    @contextlib.contextmanager
    def writing(self, path: BucketPath) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=downloads.scratch()) as scratch:
            yield (draft := Path(scratch) / "draft")
            _upload_file(draft, path)

    def local_copy(self, path: BucketPath) -> Path:
        return downloads.local_copy(path)

    def remove(self, path: BucketPath) -> None:
        if path.is_file():
            return path.bucket.delete([path.key], lock.confirm)
        names = path.files()
        for some in ([it for it in names if it in _MARKERS], [it for it in names if it not in _MARKERS]):
            path.bucket.delete([(path / name).key for name in some], lock.confirm)

    def move(self, folder: BucketPath, target: BucketPath) -> None:
        for name, stat in folder.files().items():
            if stat.st_size > _LARGEST_COPY:
                upload(target / name, (folder / name).open("rb"))
            else:
                lock.confirm()
                folder.bucket.copy((folder / name).key, (target / name).key)
        self.remove(folder)

    def begin(self, folder: BucketPath) -> None:
        self.remove(folder)

    def draft_of(self, folder: BucketPath) -> Path:
        draft = downloads.scratch() / short_hash(str(folder))
        draft.mkdir(exist_ok=True)
        return draft

    def hand_in(self, folder: BucketPath) -> None:
        draft = self.draft_of(folder)
        for file in sorted(filter(Path.is_file, draft.rglob("*"))):
            if (name := file.relative_to(draft).as_posix()) not in _MARKERS:
                _upload_file(file, folder / name)
                file.unlink()

    def publish(self, folder: BucketPath) -> None:
        self.hand_in(folder)
        draft = self.draft_of(folder)
        for name in _MARKERS:
            if (draft / name).exists():
                _upload_file(draft / name, folder / name)
        shutil.rmtree(draft)

    def open_log(self, path: BucketPath) -> IO[bytes]:
        view = self.stat_log(path)
        return view.reader().buffered() if view else io.BytesIO()

    def stat_log(self, path: BucketPath) -> View | None:
        self.flush(path)
        view = view_of(path)
        return view if view.st_size else None

    def truncate(self, path: BucketPath, size: int) -> None:
        self.flush(path)
        with self._guard:
            log = self._logs.setdefault(path, Segmenter(path, lease.epoch_of(lock.marker()), size))
            log.offset = size
            self._send(path, log)
        self._backlog.settle()

    def append(self, path: BucketPath, data: bytes) -> None:
        with self._guard:
            log = self._logs[path]
            log.waiting += data
            if log.is_due:
                self._send(path, log)

    def flush(self, path: BucketPath) -> None:
        with self._guard:
            if not (log := self._logs.get(path)):
                return
            if log.waiting:
                self._send(path, log)
        self._backlog.settle()

    def flush_soon(self, path: BucketPath) -> None:
        pass

    def seal(self, path: BucketPath) -> None:
        if path not in self._logs:
            return
        self.flush(path)
        view = view_of(path)
        file = path.bucket.stat(path.key)
        if view.pieces != ([(path.key, file.st_size, file.etag)] if file else []):
            with self.writing(path) as draft, draft.open("wb") as whole:
                shutil.copyfileobj(view.reader().buffered(), whole)
        _put_segment(path, self._logs[path].key_of_whole(), b"")
        path.bucket.delete(view.segments, lock.confirm)

    def later(self, change: Callable[[], object], size: int = 0) -> None:
        self._backlog.add(change, size)

    def settle(self) -> None:
        for path in list(self._logs):
            self.flush(path)
        self._backlog.settle()

    def _send(self, path: BucketPath, log: Segmenter) -> None:
        key, data = log.take()
        self._backlog.add(functools.partial(_put_segment, path, key, data), len(data))


def _put_segment(path: BucketPath, key: str, data: bytes) -> None:
    """No other job uses its name, so it needs no condition."""
    lock.confirm()
    path.bucket.put(key, data)


def _upload_file(file: Path, path: BucketPath) -> None:
    with file.open("rb") as stream:
        upload(path, stream)


def _confirm(folder: BucketPath, marker: bytes) -> None:
    if not lease.is_ours(folder, marker):
        raise lock.lost(folder)
