"""Keeps a frozen tower's features: the latest in memory, and for training all that fit on a disk."""

import contextlib
import os
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stagerun.storage import atomic

_BYTES_IN_MEMORY, _IMAGES_IN_MEMORY = 2**26, 64
# The disk may also hold the run's checkpoints.
_SHARE_OF_FREE_SPACE = 0.25


class FeatureCache:
    def __init__(self, folder: Path | None = None, most_bytes: float = 0, writers: int = 1) -> None:
        """The folder's name must cover all that features depend on, since ranks and jobs share it."""
        self._folder, self._room = folder, 0.0
        self._latest: dict[str, Tensor] = {}
        if folder:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                os.utime(folder)
                room = most_bytes - sum(it.stat().st_size for it in os.scandir(folder))
                self._room = min(room, _SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free) / writers

    def has(self, digest: str) -> bool:
        return digest in self._latest or bool(self._folder and (self._folder / digest).exists())

    def get(self, digest: str) -> Tensor | None:
        features = self._latest.pop(digest, None)
        if features is None and self._folder:
            with contextlib.suppress(OSError, SafetensorError):
                # A copy is aligned as the tower's own output is, and so rounds alike.
                features = load_file(self._folder / digest)["features"].clone()
        if features is not None:
            self._remember(digest, features)
        return features

    def put(self, digest: str, features: Tensor) -> None:
        self._remember(digest, features := features.cpu().contiguous())
        if self._folder and self._room >= features.nbytes:
            self._room -= features.nbytes
            with (
                contextlib.suppress(OSError, SafetensorError),
                atomic.drafted(self._folder / digest) as draft,
            ):
                save_file({"features": features}, draft)
                atomic.open_up(draft)
                atomic.fsync(draft)

    def _remember(self, digest: str, features: Tensor) -> None:
        latest = self._latest
        latest[digest] = features
        while len(latest) > 1 and (
            len(latest) > _IMAGES_IN_MEMORY or sum(it.nbytes for it in latest.values()) > _BYTES_IN_MEMORY
        ):
            del latest[next(iter(latest))]
