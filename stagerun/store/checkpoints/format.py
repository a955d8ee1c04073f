"""The format of checkpoints/step-N/, and reading it.

Tensors are in torch.distributed.checkpoint's files, under global names, so any layout can read them.
state.json holds all else. manifest.json has the format's version and each file's size and checksum.
"""

import functools
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ValidationError, field_serializer
from pydantic_core import to_json
from torch import Tensor

from stagerun.common.errors import JobError, require_version
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place
from stagerun.storage.transaction import MANIFEST, Manifest
from stagerun.store import migrations
from stagerun.store.checkpoints.tensors import TensorReader
from stagerun.store.folder import checkpoints_in

VERSION = 1
STATE = "state.json"
WEIGHTS, OPTIMIZER = "weights/", "optimizer/"
# As in transformers' config.json, infinity is {"__float__": "Infinity"}.
_FLOAT = "__float__"


class State(BaseModel):
    version: int = VERSION
    """Repeats the manifest's version. Unlike the manifest, this file has a checksum."""
    step: int
    total: int
    """With the step and the keys, this is the whole state of the learning-rate schedule."""
    keys: dict[str, Any]
    cut: list[tuple[int, int]]
    layout: dict[str, Any] | None = None
    """The rest of the layout, and the ranks that it was chosen for."""
    position: dict[str, Any] | None
    """Where the data stands after this step."""
    figures: dict[str, Any]
    """This step's line of metrics, in case a stop came before its evaluation ended."""
    measured: dict[str, float] = {}
    """The step's seconds and peak_mb so far, for that same line."""
    task: Any = None
    classifier: dict[str, Any] | None = None
    format: dict[str, Any] | None = None
    """How the run prompts its model."""
    has_images: bool = False
    """If so, its tensors have their names in the whole image-text model."""
    digests: dict[str, str] = {}
    commits: dict[str, str] | None = None
    """These two are as in run.json, so that a checkpoint that was copied away still knows its base model."""

    @field_serializer("task", when_used="json")
    def _tag_floats(self, task: Any) -> Any:
        """JSON has no NaN or infinity, and a task's best loss so far may well be infinite."""
        return json.loads(to_json(task, inf_nan_mode="constants"), parse_constant=lambda word: {_FLOAT: word})


def _untag_float(fields: dict[str, Any]) -> Any:
    return float(fields[_FLOAT]) if fields.keys() == {_FLOAT} else fields


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor.detach() for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Checkpoint:
    path: Place

    @classmethod
    def all_in(cls, folder: Place) -> list["Checkpoint"]:
        """Oldest first."""
        return list(map(cls, checkpoints_in(folder)))

    def damage(self, reader: int = 0, readers: int = 1) -> str | None:
        """What is wrong, if anything. With several readers, each checks its share of the files."""
        try:
            text = (self.path / MANIFEST).read_bytes()
            version = json.loads(text)["version"]
            if version > VERSION and self._is_flipped(version, text):
                return f"the version in {MANIFEST} is not as it was written"
            require_version(version, VERSION, self.path)
            manifest = Manifest.model_validate_json(text)
            etags = storage_of(self.path).etags(self.path)
            for name in sorted(manifest.files)[reader::readers]:
                if not manifest.is_intact(self.path / name, etags.get(name)):
                    return f"{name} is not as it was written"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValidationError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is malformed"
        return None

    def state(self) -> State:
        stored = json.loads((self.path / STATE).read_bytes(), object_hook=_untag_float)
        return State.model_validate(migrations.upgraded_state(stored))

    def _is_flipped(self, version: int, manifest: bytes) -> bool:
        """Whether the manifest's version is one bit away from that in an intact state.json."""
        try:
            if not Manifest.model_validate_json(manifest).is_intact(self.path / STATE):
                return False
            written = json.loads((self.path / STATE).read_bytes()).get("version", 1)
            return (version ^ written).bit_count() == 1
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            # A later format may differ in any of this.
            return False

    @functools.cached_property
    def _reader(self) -> TensorReader:
        return TensorReader(self.path)

    def meta_tensors(self, prefix: str) -> dict[str, Tensor]:
        entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        return {
            name.removeprefix(prefix): torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for name, entry in entries.items()
            if name.startswith(prefix)
        }

    def is_sharded(self, name: str) -> bool:
        return len(self._reader.shard_indices(name)) > 1

    def shards(self, name: str) -> Iterator[Tensor]:
        """A tensor's rows, in the runs that ranks have saved. Each is read when it is asked for."""
        return self._reader.read_shards(self._reader.shard_indices(name))

    def fill(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        """Reads into these tensors, and reads no others."""
        if not tensors:
            return
        # torch would bury a refusal of the metadata under errors of its own.
        self._reader.read_metadata()
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                dcp.load(prefixed(prefix, tensors), storage_reader=self._reader, no_dist=True)
        except dcp.CheckpointException as failure:
            cause = _first_cause(failure)
            if str(cause).startswith(("Missing key", "Size mismatch")):
                raise JobError(f"{self.path} belongs to another model: {cause}") from None
            raise cause from None


def _first_cause(failure: dcp.CheckpointException) -> BaseException:
    """CheckpointException is no Exception, and its text is a traceback from each rank."""
    return next(iter(failure.failures.values()))[0]
