"""Writes a folder, from one process or from many, so that readers find the old version or the new one.

    with storage.transaction(folder, mesh.leads, mesh.gather) as transaction:
        with transaction.open("shard") as file:
            file.write(data)
        tokenizer.save_pretrained(transaction.scratch)

Leaving the block commits. Each storage has a subclass that says where files wait, and how they are published.
"""

import contextlib
import functools
import io
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from pydantic import BaseModel, PositiveInt

from stagerun.storage.places import Place

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
"""Gives every rank each rank's value."""
MANIFEST = "manifest.json"


def _alone(own: Any) -> list[Any]:
    return [own]


class Manifest(BaseModel):
    version: PositiveInt
    """Of the folder's format."""
    files: dict[str, tuple[int, int]]
    """Each file's size and CRC-32."""
    etags: dict[str, str] = {}
    """A bucket checks what it receives and keeps, so a file that still has its ETag need not be read."""

    def is_intact(self, file: Place, etag: str | None = None) -> bool:
        if etag and etag == self.etags.get(file.name):
            return True
        size = checksum = 0
        with file.open("rb") as stream:
            while block := stream.read(2**20 if isinstance(file, Path) else 2**26):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
        return (size, checksum) == self.files[file.name]


class _ChecksummedFile(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size, self.checksum = file, 0, 0

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        self.size, self.checksum = self.size + count, zlib.crc32(data, self.checksum)
        return count

    def tell(self) -> int:
        return self.size


@dataclass
class Transaction(ABC):
    path: Any
    leads: bool = True
    gather: Gather = _alone
    manifest_version: int | None = None
    """If given, a manifest lists the files that were written through `open`."""
    earlier_files: frozenset[str] = field(init=False, default=frozenset())
    """On the leading rank: the old version's files, if the storage puts the new ones in among them.

    Readers see at once when one is replaced. So new weights must be one file, or have `unique` names.
    """
    _checksums: dict[str, tuple[int, int]] = field(init=False, default_factory=dict)
    _etags: dict[str, str] = field(init=False, default_factory=dict)

    def __enter__(self) -> Self:
        if self.gather is _alone:
            # A command that was killed may have left a draft.
            self._discard()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type:
            self._commit()
        elif self.gather is _alone:
            # Other ranks would still be writing, and fail in turn. The next job removes their draft.
            self._discard()

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Any]:
        """A binary file to write from start to end. It needs no room on a local disk."""
        with self._create(name) as file:
            yield (stream := _ChecksummedFile(file))
        self._checksums[name] = stream.size, stream.checksum

    @functools.cached_property
    def scratch(self) -> Path:
        """This rank's own local folder, for libraries that write files. What is left there is committed."""
        return Path(tempfile.mkdtemp(prefix=".", dir=self._scratch_root()))

    def unique(self, name: str) -> str:
        """A name that no other job writes. Where each job has its own draft, any name is."""
        return name

    def remove_earlier_files(self) -> None:
        """On the leading rank, for a folder in which no single file could switch readers over."""
        self.earlier_files = frozenset()

    def together(self, step: Callable[[], T]) -> T:
        """A collective. If `step` fails on any rank, all wait for the rest, drop the draft, and raise."""
        try:
            result = step()
        except Exception as error:
            self.gather(error)
            self._discard()
            raise
        for failure in filter(None, self.gather(None)):
            self._discard()
            raise failure
        return result

    def _commit(self) -> None:
        own, names = self.together(self._hand_in), set[str]()
        for handed_in, checksums, etags in self.gather((own, self._checksums, self._etags)):
            names |= {*handed_in, *checksums}
            self._checksums |= checksums
            self._etags |= etags
        self.together(lambda: self._finish(names) if self.leads else None)

    def _finish(self, names: set[str]) -> None:
        if self.manifest_version:
            manifest = Manifest(version=self.manifest_version, files=self._checksums, etags=self._etags)
            with self._create(MANIFEST) as file:
                file.write(manifest.model_dump_json(exclude_defaults=True).encode())
            names.add(MANIFEST)
        self._publish(names)

    @abstractmethod
    def _create(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """The file is durable once the block ends."""

    @abstractmethod
    def _scratch_root(self) -> Path: ...

    @abstractmethod
    def _hand_in(self) -> list[str]:
        """Takes over the files in `scratch`, and returns their names."""

    @abstractmethod
    def _publish(self, names: set[str]) -> None:
        """On the leading rank, once all have handed in. The folder then has these files and no others."""

    @abstractmethod
    def _discard(self) -> None: ...


def files_in(folder: Path) -> dict[str, Path]:
    """By their relative names."""
    return {it.relative_to(folder).as_posix(): it for it in sorted(folder.rglob("*")) if it.is_file()}
