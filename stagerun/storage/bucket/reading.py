"""Reads objects, or parts of them, as one seekable file. A long read is many requests at once."""

import bisect
import io
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from stagerun.storage.bucket.client import PARALLEL_REQUESTS, PART_BYTES, Bucket

_BUFFER_BYTES = 2**22
_SPAN_BYTES, _WIDEST_GAP = 2**26, 2**14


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


class Range(NamedTuple):
    bucket: Bucket
    key: str
    start: int
    stop: int


def read_ranges(ranges: Sequence[Range]) -> Iterator[IO[bytes]]:
    """Neighbouring ranges are read as one span, and the next span is fetched while this one is used."""
    spans: list[list[Range]] = []
    for each in ranges:
        if spans and _continues(spans[-1], each):
            spans[-1].append(each)
        else:
            spans.append([each])
    with ThreadPoolExecutor(1, thread_name_prefix="checkpoint-reader") as thread:
        fetching = [thread.submit(_fetch, span) for span in spans[:1]]
        for number, span in enumerate(spans):
            fetching += [thread.submit(_fetch, it) for it in spans[number + 1 : number + 2]]
            data, base = memoryview(fetching.pop(0).result()), span[0].start
            yield from (io.BytesIO(data[it.start - base : it.stop - base]) for it in span)


def _continues(span: list[Range], following: Range) -> bool:
    first, last = span[0], span[-1]
    is_near = last.start <= following.start <= last.stop + _WIDEST_GAP
    return following[:2] == last[:2] and is_near and following.start - first.start < _SPAN_BYTES


def _fetch(span: list[Range]) -> bytearray:
    first, stop = span[0], max(it.stop for it in span)
    return PieceReader(first.bucket, [Piece(first.key, stop, None)]).span(first.start, stop)
