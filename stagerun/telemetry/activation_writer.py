"""Decides which rows' activations to keep, and writes this rank's."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from stagerun.data.samples import Pack
from stagerun.models.capture import Place, Watch
from stagerun.parallel.mesh import Mesh
from stagerun.spec.job import Job
from stagerun.storage.lookup import storage_of
from stagerun.store.activations import About, Version, joined
from stagerun.store.folder import RunFolder
from stagerun.telemetry.console import Console

_BYTES_IN_A_FILE = 2**28


class ActivationWriter:
    """Until `open` is called with capture on, it watches nothing."""

    def __init__(self, job: Job, mesh: Mesh, console: Console) -> None:
        self._keys, self._mesh, self._console = job.capture, mesh, console
        self._by_token = not job.code.model
        self._root = RunFolder(job.out).activations
        self._version: Version | None = None
        self._about = About(keys=job.capture.model_dump())
        self._waiting: dict[tuple[str, int | None, int], list[Tensor]] = defaultdict(list)
        self._place, self._parts, self._seen = ("", 0), itertools.count(), 0
        self._room = self._waiting_bytes = 0.0

    @property
    def wanted_rows(self) -> range:
        """In inference, the rows that it has yet to capture, of however many there are."""
        if not self._keys.on or self._about.finished:
            return range(0)
        return range(self._about.rows_done, self._keys.rows or 2**62)

    def look_back(self, anew_if_finished: bool = False) -> None:
        """Chooses the version to write: a stopped job's, or a new one for other keys or an extended run."""
        if not self._keys.on:
            return
        found = self._mesh.from_leader(
            lambda: [(each, each.about()) for each in Version.all_in(self._root)[-1:]]
        )
        self._version = Version.at(self._root, 1 + sum(version.number for version, _ in found))
        for version, about in found:
            if about.keys == self._about.keys and not (about.finished and anew_if_finished):
                self._version, self._about = version, about

    def open(self, steps_done: int = 0, steps_reported: int = 0) -> None:
        if not (version := self._version):
            return

        def tidy() -> int:
            version.write_about(self._about)
            version.discard_from(
                {"train": steps_done + 1, "eval": steps_reported + 1, "infer": self._about.rows_done}
            )
            return sum(part.path.stat().st_size for part in version.parts())

        self._room = (self._keys.max_gb * 2**30 - self._mesh.from_leader(tidy)) / self._mesh.size
        self._console.say(f"Capturing activations into {version.folder}")

    def watches(self, phase: str, step: int, packs: Sequence[Pack]) -> list[Watch | None]:
        """For each microbatch. Rows are chosen before they go to the replicas, so no layout changes them."""
        keys = self._keys
        # A resumed job removes the files from its first row on, so none may bear an earlier number.
        step = max(step, self._about.rows_done) if phase == "infer" else step
        if self._room <= 0 or (phase != "infer" and not (phase in keys.phases and keys.covers(step))):
            return [None] * len(packs)
        if (phase, step) != self._place:
            self.flush()
            self._place, self._parts, self._seen = (phase, step), itertools.count(), 0
        watches: list[Watch | None] = []
        for pack in packs:
            rows = tuple(
                (row, start)
                if (row in self.wanted_rows if phase == "infer" else n < (keys.rows or n + 1))
                else None
                for n, (row, start) in enumerate(pack.places, self._seen)
            )
            self._seen += len(rows)
            lengths = pack.lengths if self._by_token else None
            watches.append(Watch(self._keep, rows, lengths) if set(rows) - {None} else None)
        return watches

    def flush(self) -> None:
        if self._version and self._waiting:
            tensors = {key: joined(parts) for key, parts in self._waiting.items()}
            self._version.write(*self._place, self._mesh.rank, next(self._parts), tensors)
            self._waiting.clear()
            self._waiting_bytes = 0

    def note(self, rows_done: int = 0, finished: bool = False) -> None:
        """All ranks must have flushed those rows."""
        if self._version and self._mesh.leads and (finished or self._about.rows_done < rows_done):
            update = {"rows_done": max(rows_done, self._about.rows_done), "finished": finished}
            self._about = self._about.model_copy(update=update)
            storage_of(self._root).later(functools.partial(self._version.write_about, self._about))
            if finished and not self._version.parts():
                self._console.say("Warning: nothing was captured. Check the keys capture.*.")

    def _keep(self, name: str, place: Place | None, tensor: Tensor) -> None:
        if self._room <= 0:
            return
        tensor = torch.as_tensor(tensor).detach()
        self._room -= tensor.nbytes
        if self._room <= 0:
            return Console(speaks=True).say(
                f"Warning: rank {self._mesh.rank} has used its share of capture.max_gb, and captures no more."
            )
        row, start = place or (None, 0)
        copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._waiting[name, row, start].append(copy)
        self._waiting_bytes += tensor.nbytes
        if self._waiting_bytes >= _BYTES_IN_A_FILE:
            self.flush()
