"""A data set's images in its entry of the token cache. A local file stays where it is."""

import contextlib
import hashlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from stagerun.data.images.files import stamp_of
from stagerun.data.images.image import Image
from stagerun.data.images.processor import RowImages

DTYPES = {
    "image_rows": np.dtype("u1"),
    "image_index": np.dtype([("start", "<i8"), ("end", "<i8")]),
    "image_bytes": np.dtype("u1"),
    "image_files": np.dtype("u1"),
}
_THREADS, _FILES_AT_ONCE = 16, 1024


class ImageWriter:
    def __init__(self, files: dict[str, IO[bytes]]) -> None:
        self._files, self._digest, self._count = files, hashlib.sha256(), 0

    def add(self, row: RowImages) -> bytes:
        """Returns what identifies the row's images."""
        files, before = self._files, self._files["image_rows"].tell()
        if row.images or row.error:
            stored = [[*it[:-1], self._kept(it)] for it in row.images]
            files["image_rows"].write(json.dumps([stored, row.error]).encode())
        files["image_index"].write(np.array([before, files["image_rows"].tell()], "<i8").tobytes())
        files["image_files"].writelines(f"{json.dumps(it)}\n".encode() for it in row.files)
        self._digest.update(digests := "".join(it.digest for it in row.images).encode())
        self._count += len({it.digest for it in row.images})
        return digests

    @property
    def about(self) -> dict[str, Any]:
        return {"images": self._count, "images_digest": self._digest.hexdigest()}

    def _kept(self, image: Image) -> str | list[int]:
        if isinstance(image.source, str):
            return image.source
        start = self._files["image_bytes"].tell()
        return [start, start + self._files["image_bytes"].write(image.source)]


class StoredImages(NamedTuple):
    total: int
    rows: np.ndarray
    places: np.ndarray
    contents: np.ndarray

    def of(self, row: int) -> RowImages:
        start, end = self.places[row].item()
        if start == end:
            return RowImages()
        stored, error = json.loads(self.rows[start:end].tobytes())
        images = (
            Image(digest, at, length, tuple(grid), values, self._resolved(source))
            for digest, at, length, grid, values, source in stored
        )
        return RowImages(tuple(images), error=error)

    def _resolved(self, stored: str | list[int]) -> str | memoryview:
        return stored if isinstance(stored, str) else self.contents[slice(*stored)].data


def are_untouched(entry: Path) -> bool:
    """Whether the image files are as they were when the entry was made."""
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context((entry / "image_files").open("rb"))
        threads = stack.enter_context(ThreadPoolExecutor(_THREADS))
        while some := dict(map(json.loads, itertools.islice(lines, _FILES_AT_ONCE))):
            if list(threads.map(stamp_of, some)) != list(some.values()):
                return False
    return True
