"""A log is a file that only grows, or is cut back. In a bucket it goes up in segments.

The log NAME is the object NAME, if there is one, followed by the objects in .segments/v1/NAME/ in the order
of their names. A segment named EPOCH-NUMBER-OFFSET replaces all from that offset on, so an empty one cuts the
log back. One named EPOCH-NUMBER-whole says that the object NAME has it all again.

A job starts by cutting the log back to what it has read. So whatever an earlier job still uploads comes
before that in the order, and is cut off.
"""

import functools
import io
import re
import shutil
import tempfile
import threading
import time
from typing import IO, Any, NamedTuple

from stagerun.common.errors import require_version
from stagerun.storage import downloads, lock
from stagerun.storage.bucket import lease
from stagerun.storage.bucket.backlog import Backlog
from stagerun.storage.bucket.fencing import upload
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.reading import Piece, PieceReader
from stagerun.storage.interface import Log
from stagerun.storage.retries import Changed

FOLDER, VERSION = ".segments", 1
_NAME = re.compile(r"v(\d+)/([^/]+)/\d+-\d+-(\d+|whole)")
_SEGMENT_BYTES = 2**23
# A young job shows its progress at once, and a week's job has about 20,000 segments.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_AGE = 1.0, 30.0, 0.05


class View(NamedTuple):
    """The pieces of objects that make up a log at one moment."""

    path: BucketPath
    pieces: list[Piece]
    st_mtime: float
    segments: list[str]
    """The keys of all segments, also of those that have been cut off."""

    @property
    def st_size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class _LogReader(PieceReader):
    def __init__(self, view: View) -> None:
        super().__init__(view.path.bucket, view.pieces)
        self._path = view.path

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except (Changed, FileNotFoundError):
            # The job has joined the segments meanwhile.
            self.use(view_of(self._path).pieces)
            return super().readinto(buffer)


def view_of(path: BucketPath) -> View:
    folder = path.with_name(FOLDER)
    segments, file = folder.files(), path.bucket.stat(path.key)
    whole = [Piece(path.key, file.st_size, file.etag)] if file else []
    pieces, size, changed, keys = list(whole), file.st_size if file else 0, file.st_mtime if file else 0, []
    for name, stat in sorted(segments.items()):
        if not (parts := _NAME.fullmatch(name)) or parts[2] != path.name:
            continue
        require_version(int(parts[1]), VERSION, path)
        keys.append((folder / name).key)
        if parts[3] == "whole":
            pieces, size = list(whole), file.st_size if file else 0
        elif (offset := int(parts[3])) <= size:
            while size > offset:
                last = pieces.pop()
                size -= last.size
                if size < offset:
                    pieces.append(last._replace(size=offset - size))
            pieces.append(Piece(keys[-1], stat.st_size, stat.etag))
            size, changed = offset + stat.st_size, max(changed, stat.st_mtime)
    return View(path, [piece for piece in pieces if piece.size], changed, keys)


class BucketLog(Log):
    def __init__(self, path: BucketPath, backlog: Backlog) -> None:
        self._path, self._backlog, self._guard = path, backlog, threading.Lock()
        self._segments = self._offset = 0
        self._waiting = bytearray()
        self._began, self._sent_at = time.monotonic(), -float("inf")

    def open(self) -> IO[bytes]:
        view = self.stat()
        return _LogReader(view).buffered() if view else io.BytesIO()

    def stat(self) -> View | None:
        self.flush()
        view = view_of(self._path)
        return view if view.st_size else None

    def truncate(self, size: int) -> None:
        self.flush()
        with self._guard:
            self._offset = size
            self._send()
        self._backlog.settle()

    def append(self, data: bytes) -> None:
        assert self._segments, "A job must truncate a log before it appends to it."
        with self._guard:
            self._waiting += data
            now = time.monotonic()
            interval = min(_MOST_SECONDS, max(_LEAST_SECONDS, _SHARE_OF_AGE * (now - self._began)))
            if len(self._waiting) >= _SEGMENT_BYTES or now - self._sent_at >= interval:
                self._sent_at = now
                self._send()

    def flush(self, wait: bool = True) -> None:
        if wait and self._segments:
            with self._guard:
                if self._waiting:
                    self._send()
            self._backlog.settle()

    def seal(self) -> None:
        if not self._segments:
            return
        self.flush()
        path = self._path
        view, file = view_of(path), path.bucket.stat(path.key)
        if view.pieces != ([(path.key, file.st_size, file.etag)] if file else []):
            with tempfile.TemporaryFile(dir=downloads.scratch()) as whole:
                shutil.copyfileobj(_LogReader(view).buffered(), whole)
                upload(path, whole)
        self._put_segment(self._next_key("whole"), b"")
        path.bucket.delete(view.segments, lock.confirm)

    def _send(self) -> None:
        key, data = self._next_key(str(self._offset)), bytes(self._waiting)
        self._offset, self._waiting = self._offset + len(data), bytearray()
        self._backlog.add(functools.partial(self._put_segment, key, data), len(data))

    def _next_key(self, ending: str) -> str:
        self._segments += 1
        name = f"{lease.epoch_of(lock.marker()):020d}-{self._segments:010d}-{ending}"
        return (self._path.with_name(FOLDER) / f"v{VERSION}" / self._path.name / name).key

    def _put_segment(self, key: str, data: bytes) -> None:
        """No other job uses its name, so it needs no condition."""
        lock.confirm()
        self._path.bucket.put(key, data)
