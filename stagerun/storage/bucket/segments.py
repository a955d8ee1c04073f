"""A log is a file that only grows, or is cut back. In a bucket it goes up in segments.

The log NAME is the object NAME, if there is one, followed by the objects in .segments/v1/NAME/ in the order
of their names. A segment named EPOCH-NUMBER-OFFSET replaces all from that offset on, so an empty one cuts the
log back. One named EPOCH-NUMBER-whole says that the object NAME has it all again.

A job starts by cutting the log back to what it has read. So whatever an earlier job still uploads comes
before that in the order, and is cut off.
"""

import re
import time
from typing import Any, NamedTuple

from stagerun.common.errors import require_version
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.reading import Piece, PieceReader
from stagerun.storage.retries import Changed

FOLDER, VERSION = ".segments", 1
_NAME = re.compile(r"v(\d+)/([^/]+)/\d+-\d+-(\d+|whole)")
_SEGMENT_BYTES = 2**23
# A young job shows its progress at once, and a week's job has about 20,000 segments.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_AGE = 1.0, 30.0, 0.05


class View(NamedTuple):
    """A log as it stands."""

    path: BucketPath
    pieces: list[Piece]
    st_mtime: float
    segments: list[str]
    """The keys of all, in use or not."""

    @property
    def st_size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def reader(self) -> PieceReader:
        return _LogReader(self)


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


class Segmenter:
    """Gathers what one job adds to a log, and names the segments."""

    def __init__(self, path: BucketPath, epoch: int, size: int) -> None:
        self._folder = path.with_name(FOLDER) / f"v{VERSION}" / path.name
        self._epoch, self._number = epoch, 0
        self.offset, self.waiting = size, bytearray()
        self._began = time.monotonic()
        self._taken_at = -float("inf")

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        interval = min(_MOST_SECONDS, max(_LEAST_SECONDS, _SHARE_OF_AGE * (now - self._began)))
        return len(self.waiting) >= _SEGMENT_BYTES or now - self._taken_at >= interval

    def take(self) -> tuple[str, bytes]:
        """The next segment's key, and its bytes."""
        key, data = self._next_key(str(self.offset)), bytes(self.waiting)
        self.offset, self.waiting = self.offset + len(data), bytearray()
        if data:
            self._taken_at = time.monotonic()
        return key, data

    def key_of_whole(self) -> str:
        return self._next_key("whole")

    def _next_key(self, ending: str) -> str:
        self._number += 1
        return (self._folder / f"{self._epoch:020d}-{self._number:010d}-{ending}").key
