"""The storage interface, for a bucket."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from stagerun.common.errors import JobError
from stagerun.storage import downloads, lock, retries
from stagerun.storage.bucket import lease, reading
from stagerun.storage.bucket.backlog import Backlog
from stagerun.storage.bucket.client import Stat
from stagerun.storage.bucket.fencing import TOMBSTONE, remove_file, remove_files, upload
from stagerun.storage.bucket.log import BucketLog
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.transaction import BucketTransaction
from stagerun.storage.digests import Stamp
from stagerun.storage.interface import Log, Storage
from stagerun.storage.transaction import MANIFEST, files_in

_PROBE = ".probe"
_LARGEST_COPY = 5 * 10**9


class BucketStorage(Storage[BucketPath]):
    transaction = BucketTransaction

    def __init__(self) -> None:
        self._backlog = Backlog()
        self._logs: dict[BucketPath, Log] = {}

    def check(self, folder: BucketPath) -> list[str]:
        if folder.is_file():
            raise JobError(f"{folder} is a file, so it cannot be the run folder. Choose another --out.")
        # Some servers go on listing a folder that has been emptied.
        names = [path.name for path in folder.iterdir() if path.exists()]
        probe, absent = folder / _PROBE, Stat(0, 0, '"no-such-etag"', "1")
        is_conditional = False
        try:
            probe.bucket.put_if(probe.key, b"", absent)
        except retries.Changed:
            is_conditional = True
        # Old checkpoints must be deleted, so both kinds of delete are tried too.
        probe.bucket.delete_if(probe.key, absent)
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
            confirm = functools.partial(lease.confirm, folder, marker)
            # This fences off the earlier job. At the end, it clears this job's own failed tries.
            folder.bucket.abort_uploads(folder.key, confirm)
            yield marker
            folder.bucket.abort_uploads(folder.key, confirm)

    @contextlib.contextmanager
    def join(self, folder: BucketPath, marker: bytes) -> Iterator[None]:
        if not lease.is_ours(folder, marker):
            raise JobError(f"The nodes do not see the same {folder}. Give them all the same endpoint.")
        self._backlog, self._logs = Backlog(), {}
        with lock.claimed(marker, functools.partial(lease.confirm, folder, marker)):
            yield
            self.settle()

    def is_held(self, folder: BucketPath) -> bool:
        return lease.is_held(folder)

    @contextlib.contextmanager
    def writing(self, path: BucketPath) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=downloads.scratch()) as scratch:
            yield (draft := Path(scratch) / "draft")
            with draft.open("rb") as file:
                upload(path, file)

    def write(self, path: BucketPath, data: bytes) -> None:
        upload(path, io.BytesIO(data))

    def log(self, path: BucketPath) -> Log:
        return self._logs.setdefault(path, BucketLog(path, self._backlog))

    def working_copy(self, folder: BucketPath, needs: Callable[[str], bool]) -> "_WorkingCopy":
        return _WorkingCopy(folder, needs)

    def remove(self, path: BucketPath) -> None:
        if path.is_file():
            remove_file(path)
        else:
            remove_files(path, path.files())

    def move(self, folder: BucketPath, target: BucketPath) -> None:
        for name, stat in folder.files().items():
            if stat.st_size > _LARGEST_COPY:
                upload(target / name, (folder / name).open("rb"))
            else:
                lock.confirm()
                folder.bucket.copy((folder / name).key, (target / name).key)
        self.remove(folder)

    def later(self, change: Callable[[], object], size: int = 0) -> None:
        self._backlog.add(change, size)

    def settle(self) -> None:
        for log in list(self._logs.values()):
            log.flush()
        self._backlog.settle()

    def is_committed(self, folder: BucketPath) -> bool:
        manifest = folder.bucket.stat((folder / MANIFEST).key)
        return bool(manifest and manifest.st_size != len(TOMBSTONE))

    def etags(self, folder: BucketPath) -> dict[str, str]:
        return {name: stat.etag for name, stat in folder.files().items()}

    def read_ranges(self, ranges: Sequence[tuple[BucketPath, int, int]]) -> Iterator[IO[bytes]]:
        return reading.read_ranges(
            [reading.Range(it.bucket, it.key, start, stop) for it, start, stop in ranges]
        )

    def local_copy(self, path: BucketPath) -> Path:
        return downloads.local_copy(path) if path.is_file() else downloads.local_folder(path)


class _WorkingCopy:
    def __init__(self, folder: BucketPath, needs: Callable[[str], bool]) -> None:
        # It is deleted when this object is.
        self._scratch = tempfile.TemporaryDirectory(dir=downloads.scratch())
        self._folder, self.path = folder, Path(self._scratch.name)
        for name, stat in folder.files().items():
            if needs(name):
                downloads.download(folder / name, stat, self.path / name)
        self._pushed = self._stamps()

    def push(self) -> None:
        stamps = self._stamps()
        for name in self._pushed.keys() - stamps.keys():
            remove_file(self._folder / name)
        for name, stamp in stamps.items():
            if stamp != self._pushed.get(name):
                with (self.path / name).open("rb") as file:
                    upload(self._folder / name, file)
        self._pushed = stamps

    def _stamps(self) -> dict[str, Stamp]:
        return {name: Stamp.of(file) for name, file in files_in(self.path).items()}
