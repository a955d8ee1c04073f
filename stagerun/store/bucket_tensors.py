"""Lets torch.distributed.checkpoint write and read a checkpoint in a bucket, in the files of a local one."""

import contextlib
import io
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystem

from stagerun.common.errors import JobError
from stagerun.storage import downloads
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.bucket.reading import Piece, PieceReader
from stagerun.storage.bucket.uploads import upload
from stagerun.store.metadata import MetadataReader

FILE_BYTES = 2**27
_MOST_BYTES_IN_MEMORY = 2**29
_SPAN_BYTES, _WIDEST_GAP = 2**26, 2**14


class _Summed(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size, self.checksum = file, 0, 0

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        self.size, self.checksum = self.size + count, zlib.crc32(data, self.checksum)
        return count

    def tell(self) -> int:
        return self.size


class Uploads(FileSystem):
    """Takes the place of a writer's file system. Each file goes up when it is closed."""

    def __init__(self, folder: BucketPath) -> None:
        self._folder = folder
        self.files: dict[str, tuple[int, int]] = {}
        self.etags: dict[str, str] = {}

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        # torch writes .metadata under another name first. An object needs no such care.
        name = path.name.removesuffix(".tmp")
        with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(downloads.scratch())) as file:
            yield (stream := _Summed(file))
            self.etags[name] = upload(self._folder / name, file).etag
        self.files[name] = stream.size, stream.checksum

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        pass


class Reader(MetadataReader):
    """Tensors that are neighbours in a file come in one read, and the next are fetched meanwhile."""

    _folder: BucketPath

    def read_data(self, plan: Any, planner: Any) -> Any:
        spans = self._in_spans(plan.items)
        with ThreadPoolExecutor(1, thread_name_prefix="checkpoint-reader") as thread:
            fetching = [thread.submit(self._fetch, span) for span in spans[:1]]
            for number, span in enumerate(spans):
                fetching += [thread.submit(self._fetch, it) for it in spans[number + 1 : number + 2]]
                data, start = memoryview(fetching.pop(0).result()), self._stored(span[0]).offset
                for item in span:
                    stored = self._stored(item)
                    tensor = self._load(item, data[stored.offset - start :][: stored.length])
                    for axis, (first, length) in enumerate(
                        zip(item.storage_offsets, item.lengths, strict=True)
                    ):
                        tensor = tensor.narrow(axis, first, length)
                    planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(tensor))
        done: Any = torch.futures.Future()
        done.set_result(None)
        return done

    def _stored(self, item: Any) -> Any:
        return self.storage_data[item.storage_index]

    def _in_spans(self, items: list[Any]) -> list[list[Any]]:
        spans: list[list[Any]] = []
        for item in sorted(items, key=lambda it: (self._stored(it).relative_path, self._stored(it).offset)):
            if spans and self._follows(spans[-1], self._stored(item)):
                spans[-1].append(item)
            else:
                spans.append([item])
        return spans

    def _follows(self, span: list[Any], stored: Any) -> bool:
        first, last = self._stored(span[0]), self._stored(span[-1])
        is_near = stored.offset - (last.offset + last.length) <= _WIDEST_GAP
        return (
            stored.relative_path == last.relative_path
            and is_near
            and stored.offset - first.offset < _SPAN_BYTES
        )

    def _fetch(self, span: list[Any]) -> bytearray:
        first, last = self._stored(span[0]), self._stored(span[-1])
        file, stop = self._folder / first.relative_path, last.offset + last.length
        return PieceReader(file.bucket, [Piece(file.key, stop, None)]).span(first.offset, stop)

    def _load(self, item: Any, data: memoryview) -> torch.Tensor:
        """Each is a zip archive with checksums of its own, which torch does not look at."""
        stream = io.BytesIO(data)
        with contextlib.suppress(zipfile.BadZipFile):
            if not zipfile.ZipFile(stream).testzip():
                stream.seek(0)
                return torch.load(stream, map_location="cpu", weights_only=True)
        raise JobError(
            f"{self._folder / self._stored(item).relative_path} is not as it was written. "
            f"Run the same command. If this happens again, remove {self._folder}, to use the one before."
        )
