"""Reads objects, or parts of them, as one seekable file. A long read is many requests at once."""

import bisect
import io
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from stagerun.storage.bucket.client import PARALLEL_REQUESTS, PART_BYTES, Bucket

_BUFFER_BYTES = 2**22


class Piece(NamedTuple):
    """The first `size` bytes of an object."""

    key: str
    size: int
    etag: str | None


class PieceReader(io.RawIOBase):
    """The pieces, end to end. It raises Changed if one is replaced meanwhile."""

    def __init__(self, bucket: Bucket, pieces: Sequence[Piece]) -> None:
        self._bucket, self._place = bucket, 0
        self.use(pieces)

    def use(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._starts = [0, *itertools.accumulate(piece.size for piece in pieces)]

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self, _BUFFER_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._starts[-1])[whence]
        return self._place

    def readall(self) -> bytes:
        return bytes(self.span(self._place, self._starts[-1]))

    def span(self, start: int, stop: int) -> bytearray:
        self.seek(start)
        buffer = bytearray(max(0, stop - start))
        self.readinto(buffer)
        return buffer

    def readinto(self, buffer: Any) -> int:
        room, start = memoryview(buffer).cast("B"), self._place
        stop = max(start, min(start + len(room), self._starts[-1]))
        requests, place = [], start
        while place < stop:
            number = bisect.bisect_right(self._starts, place) - 1
            end = min(stop, place + PART_BYTES, self._starts[number + 1])
            requests.append((number, place, end))
            place = end

        def fetch(request: tuple[int, int, int]) -> None:
            number, first, end = request
            piece, base = self._pieces[number], self._starts[number]
            data = self._bucket.read_range(piece.key, first - base, end - base, piece.etag)
            room[first - start : end - start] = data

        with ThreadPoolExecutor(PARALLEL_REQUESTS, thread_name_prefix="data-bucket") as threads:
            list(threads.map(fetch, requests))
        self._place = stop
        return stop - start
