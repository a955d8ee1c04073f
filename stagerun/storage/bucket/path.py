"""A place in a bucket, with the part of pathlib that only reads. Changes go through `Storage`."""

import fnmatch
import glob
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Self

from stagerun.storage.bucket.client import Bucket, Stat, bucket_named
from stagerun.storage.bucket.reading import Piece, PieceReader


@dataclass(frozen=True, order=True)
class BucketPath:
    """It is no `os.PathLike`, so that nothing can take it for a local path."""

    scheme: str
    bucket_name: str
    key: str

    def __str__(self) -> str:
        return (self.anchor + self.key).rstrip("/")

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=f"{self.key}/{name}".strip("/"))

    @property
    def bucket(self) -> Bucket:
        return bucket_named(self.scheme, self.bucket_name)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket_name

    @property
    def anchor(self) -> str:
        return f"{self.scheme}://{self.bucket_name}/"

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def resolve(self) -> Self:
        return self

    def is_file(self) -> bool:
        return self.bucket.stat(self.key) is not None

    def is_dir(self) -> bool:
        """A folder exists for as long as a file is below it."""
        return self.bucket.has_files(self.key)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Stat:
        if not (stat := self.bucket.stat(self.key)):
            raise FileNotFoundError(2, "No such object", str(self))
        return stat

    def files(self) -> dict[str, Stat]:
        """All below it, by their names from here."""
        return self.bucket.files(self.key)

    def iterdir(self) -> list[Self]:
        files, folders = self.bucket.children(self.key)
        return [self / name for name in sorted({*files, *folders})]

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        if glob.escape(first) != first:
            found = [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, first)]
        else:
            found = [self / first] if rest or (self / first).exists() else []
        for path in found:
            yield from path.glob(rest) if rest else [path]

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.key)[0]

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def reader(self, stat: Stat | None = None) -> PieceReader:
        """Of the object that `stat` describes, or else of the present one."""
        stat = stat or self.stat()
        return PieceReader(self.bucket, [Piece(self.key, stat.st_size, stat.etag)])

    def open(self, mode: str) -> IO[bytes]:
        if mode != "rb":
            raise ValueError(f"{self} opens only with the mode 'rb'.")
        return self.reader().buffered()
