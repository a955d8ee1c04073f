"""A checkpoint's tensors, in the format of torch.distributed.checkpoint, written and read through `Storage`.

A .distcp file is a series of `torch.save` archives, one for each tensor or shard. .metadata lists them.
That file is a pickle, and plain unpickling runs whatever a file names, so it is read with an allow-list.
"""

import contextlib
import functools
import io
import itertools
import pickle
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, filesystem, metadata

from stagerun.common.errors import JobError
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place
from stagerun.storage.transaction import Transaction

METADATA = ".metadata"
# On its way to a bucket, a file is held in memory.
_FILE_BYTES = 2**27
_CLASSES = {
    metadata: (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    filesystem: ("_StorageInfo",),
    torch: ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}
_ALLOWED: dict[tuple[str, str], Any] = {
    (module.__name__, name): getattr(module, name) for module, names in _CLASSES.items() for name in names
}
_ALLOWED["torch.serialization", "_get_layout"] = {"torch.strided": torch.strided}.__getitem__
# Early releases of Python 3.11 pickle an enum's member by its name.
_ALLOWED["builtins", "getattr"] = lambda _, name: metadata._MEM_FORMAT_ENCODING[name]
# The folder that it was written to. Python 3.13 has the class in another module.
_ALLOWED |= {(module, "PosixPath"): PurePosixPath for module in ("pathlib", "pathlib._local")}


class WrittenTensors(NamedTuple):
    """What one rank has written."""

    plan: SavePlan
    places: dict[metadata.MetadataIndex, Any]


def write_tensors(transaction: Transaction, tensors: dict[str, Tensor], rank: int) -> WrittenTensors:
    planner = DefaultSavePlanner()
    planner.set_up_planner(tensors, is_coordinator=rank == 0)
    plan, places, numbers = planner.create_local_plan(), {}, itertools.count()
    waiting = deque(plan.items)
    while waiting:
        name = transaction.unique(f"__{rank}_{next(numbers)}.distcp")
        with transaction.open(name) as file:
            while waiting and (start := file.tell()) < _FILE_BYTES:
                item = waiting.popleft()
                _save(planner.resolve_data(item), file)
                places[item.index] = filesystem._StorageInfo(name, start, file.tell() - start)
    return WrittenTensors(plan, places)


def _save(tensor: Any, file: IO[bytes]) -> None:
    tensor = tensor.detach().cpu()
    try:
        # Of a view, torch would save the whole storage.
        torch.save(tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone(), file)
    except RuntimeError as error:
        # It hides a failed write behind an error of its own.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def write_metadata(transaction: Transaction, everyones: list[WrittenTensors]) -> None:
    plans, found = DefaultSavePlanner().create_global_plan([own.plan for own in everyones])
    found.version = filesystem.CURRENT_DCP_VERSION
    found.storage_data = {
        item.index: own.places[item.index]
        for own, plan in zip(everyones, plans, strict=True)
        for item in plan.items
    }
    with transaction.open(METADATA) as file:
        pickle.dump(found, file)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return _ALLOWED[module, name]


class TensorReader(filesystem.FileSystemReader):
    """For `dcp.load`."""

    def __init__(self, folder: Place) -> None:
        super().__init__(folder.name)
        self._folder, self._storage = folder, storage_of(folder)
        self._metadata: metadata.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> metadata.Metadata:
        self._metadata = self._metadata or _read_metadata(self._folder)
        return self._metadata

    def shard_indices(self, name: str) -> list[metadata.MetadataIndex]:
        """In order, without those of the ranks that had no row."""
        entry: Any = self.read_metadata().state_dict_metadata[name]
        return [
            metadata.MetadataIndex(name, it)
            for it in sorted(it.offsets for it in entry.chunks if all(it.sizes))
        ]

    def read_shards(self, indices: Sequence[metadata.MetadataIndex]) -> Iterator[Tensor]:
        streams = self._storage.read_ranges(list(map(self._range_of, indices)))
        for index, stream in zip(indices, streams, strict=True):
            if self._checks_archives:
                self._check(index, stream)
            yield torch.load(stream, map_location="cpu", weights_only=True)

    def read_data(self, plan: Any, planner: Any) -> Any:
        items = sorted(plan.items, key=lambda it: self._range_of(it.storage_index))
        for item, tensor in zip(items, self.read_shards([it.storage_index for it in items]), strict=True):
            for axis, (first, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                tensor = tensor.narrow(axis, first, length)
            planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(tensor))
        done: Any = torch.futures.Future()
        done.set_result(None)
        return done

    def _range_of(self, index: metadata.MetadataIndex) -> Any:
        stored = self.read_metadata().storage_data[index]
        return self._folder / stored.relative_path, stored.offset, stored.offset + stored.length

    @functools.cached_property
    def _checks_archives(self) -> bool:
        """Files that are trusted for their ETags have not been read through."""
        return bool(self._storage.etags(self._folder))

    def _check(self, index: metadata.MetadataIndex, stream: IO[bytes]) -> None:
        """Each archive has checksums of its own, which torch does not look at."""
        with contextlib.suppress(zipfile.BadZipFile):
            if not zipfile.ZipFile(stream).testzip():
                stream.seek(0)
                return
        raise JobError(
            f"{self._range_of(index)[0]} is not as it was written. "
            f"Run the same command. If this happens again, remove {self._folder}, to use the one before."
        )


def _read_metadata(checkpoint: Place) -> metadata.Metadata:
    data = (checkpoint / METADATA).read_bytes()
    try:
        found = _Unpickler(io.BytesIO(data)).load()
        # torch would unpickle an entry that is no tensor, with no limits.
        for name, entry in found.state_dict_metadata.items():
            if not isinstance(entry, metadata.TensorStorageMetadata):
                raise ValueError(f"{name} is no tensor")
        for file in {stored.relative_path for stored in found.storage_data.values()}:
            if "/" in file:
                raise ValueError(f"{file} is outside the checkpoint")
    except Exception as error:
        raise JobError(
            f"{checkpoint / METADATA} is not as stagerun writes it: {error}. Use another checkpoint."
        ) from None
    return found
