"""Reads a checkpoint's .metadata. torch pickles it, and plain unpickling runs whatever the file names."""

import io
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from stagerun.common.errors import JobError
from stagerun.storage.places import Place

FILE = ".metadata"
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return _ALLOWED[module, name]


class MetadataReader(filesystem.FileSystemReader):
    """torch's reader loads the tensors themselves with `weights_only`."""

    def __init__(self, folder: Place) -> None:
        super().__init__(folder if isinstance(folder, Path) else folder.name)
        self._folder = folder
        self._metadata: metadata.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> metadata.Metadata:
        self._metadata = self._metadata or _read(self._folder)
        return self._metadata


def _read(checkpoint: Place) -> metadata.Metadata:
    data = (checkpoint / FILE).read_bytes()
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
            f"{checkpoint / FILE} is not as stagerun writes it: {error}. Use another checkpoint."
        ) from None
    return found
