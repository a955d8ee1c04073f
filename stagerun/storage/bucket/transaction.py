"""A transaction in a bucket, which cannot rename a folder. Files go straight to their final names.

The old version stays readable until one object commits the new: the manifest, the weights' index, or the only
file of weights. Only then are the old version's other files deleted.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Self

from stagerun.storage import downloads, lock
from stagerun.storage.bucket.fencing import MARKERS, remove_files, upload
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.transaction import Transaction, files_in

_MOST_BYTES_IN_MEMORY = 2**29
_WEIGHTS = ".safetensors"


class BucketTransaction(Transaction):
    path: BucketPath

    def __enter__(self) -> Self:
        if self.leads:
            self.earlier_files = frozenset(self.path.files())
        return self

    def unique(self, name: str) -> str:
        file = PurePosixPath(name)
        return str(file.with_stem(f"{file.stem}-{lock.job_tag()}"))

    def remove_earlier_files(self) -> None:
        remove_files(self.path, self.earlier_files)
        super().remove_earlier_files()

    def _scratch_root(self) -> Path:
        return downloads.scratch()

    @contextlib.contextmanager
    def _create(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(self._scratch_root())) as file:
            yield file
            self._etags[name] = upload(self.path / name, file).etag

    def _hand_in(self) -> list[str]:
        """The leading rank keeps back all but its weights, which the old version would otherwise lose."""
        names = list(files_in(self.scratch))
        self._upload([name for name in names if name.endswith(_WEIGHTS) or not self.leads])
        if not self.leads:
            self._discard()
        return names

    def _publish(self, names: set[str]) -> None:
        held_back = files_in(self.scratch)
        self._upload([name for name in held_back if name not in MARKERS])
        self._upload([name for name in MARKERS if name in held_back])
        self._discard()
        stale = self.earlier_files - names
        # No later export takes these names, so they need no tombstone, which a reader would take for weights.
        weights = {name for name in stale if name.endswith(_WEIGHTS)}
        self.path.bucket.delete([(self.path / name).key for name in weights], lock.confirm)
        remove_files(self.path, stale - weights)

    def _discard(self) -> None:
        """What has gone up is removed by the next job, or by the next commit of this folder."""
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _upload(self, names: list[str]) -> None:
        for name in names:
            with (self.scratch / name).open("rb") as file:
                upload(self.path / name, file)
            (self.scratch / name).unlink()
