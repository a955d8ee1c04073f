"""Writes checkpoints. Old ones go only once the new one is whole.

On a disk, a draft is flushed and then published by a rename. In a bucket, the manifest is written last.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagerun.common.errors import JobError
from stagerun.parallel.host_memory import room_on_host
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import local
from stagerun.storage import atomic, lock
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.places import Place
from stagerun.store import bucket_tensors
from stagerun.store.checkpoint import (
    MANIFEST,
    STATE,
    VERSION,
    WEIGHTS,
    Checkpoint,
    Manifest,
    State,
    size_and_checksum,
)
from stagerun.store.folder import RunFolder

# torch keeps its host copies of a GPU's tensors until their file is closed.
_FILE_BYTES = 2**30


class _Writer(dcp.FileSystemWriter):
    def __init__(self, path: Path, file_bytes: int, tag: str = "", sync_files: bool = True) -> None:
        super().__init__(path, per_thread_copy_ahead=0, sync_files=sync_files)
        self._file_bytes, self._tag = file_bytes, tag

    def prepare_local_plan(self, plan: Any) -> Any:
        # This is where each rank makes the draft.
        lock.confirm()
        return super().prepare_local_plan(plan)

    def write_data(self, plan: Any, planner: Any) -> Any:
        written = []
        try:
            for number, items in enumerate(_in_files(plan.items, self._file_bytes)):
                prefix = plan.storage_data.prefix + self._tag + (f"{number}_" if number else "")
                part = replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))
                written += super().write_data(part, planner).wait()
        except RuntimeError as error:
            # torch.save hides a failed write behind an error of its own.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        done: Any = torch.futures.Future()
        done.set_result(written)
        return done


def _in_files(items: list[Any], file_bytes: int) -> list[list[Any]]:
    files: list[list[Any]] = [[]]
    size = 0
    for item in items:
        if size >= file_bytes:
            files.append([])
            size = 0
        files[-1].append(item)
        size += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
    return files


def _changes_to(plans: list[Any], planner: dcp.DefaultSavePlanner, writer: _Writer) -> list[Any]:
    """For each rank, the prefix of its files, and those of its items that another rank writes."""
    planned = [{item.index for item in plan.items} for plan in plans]
    final = writer.prepare_global_plan(planner.create_global_plan(plans)[0])
    return [
        (plan.storage_data, indexes - {item.index for item in plan.items})
        for indexes, plan in zip(planned, final, strict=True)
    ]


class Saver:
    def __init__(self, folder: RunFolder, mesh: Mesh, keep: int) -> None:
        self._folder = folder
        self._mesh = mesh
        self._keep = keep
        self._kept: list[Place] = []
        # Its collectives run beside those of training.
        self._group = dist.new_group(backend="gloo", timeout=mesh.timeout)
        self._copies: dict[str, Tensor] = {}
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        """Raises what a background save has failed with."""
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def save(self, tensors: dict[str, Tensor], state: State, background: bool, kept: Iterable[int]) -> None:
        """`tensors` are this stage's own, and its replicas share the writing. `kept` are steps to keep."""
        self.wait()
        self._kept = list(map(self._folder.checkpoint, kept))
        mesh = self._mesh
        own = {
            name: tensor
            for number, (name, tensor) in enumerate(tensors.items())
            if isinstance(tensor, DTensor) or number % mesh.replicas == mesh.replica
        }
        if not background:
            return self._write(own, state)
        # The copies are kept from save to save, since page faults take longer than the copying.
        for name, tensor in own.items():
            if name not in self._copies:
                self._copies[name] = room_on_host(tensor, mesh.device)
            local(self._copies[name]).copy_(local(tensor), non_blocking=True)
        if mesh.device.type == "cuda":
            torch.cuda.synchronize()
        writing: Future[None] = Future()
        self._writing = writing

        def write() -> None:
            try:
                if mesh.device.type == "cuda":
                    # A new thread starts on the first GPU, and would take memory there.
                    torch.cuda.set_device(mesh.device)
                self._write(self._copies, state)
                writing.set_result(None)
            except Exception as error:
                writing.set_exception(error)

        threading.Thread(target=write, name="checkpoint", daemon=True).start()

    def _write(self, tensors: dict[str, Tensor], state: State) -> None:
        path = self._folder.checkpoint(state.step)
        weights = {name: tensor for name, tensor in tensors.items() if name.startswith(WEIGHTS)}
        broken = [name for name, tensor in weights.items() if not local(tensor).sum().isfinite()]
        for names in filter(None, self._gather(broken)):
            raise JobError(
                f"Step {state.step} left {names[0].removeprefix(WEIGHTS)} not finite, so it was not saved. "
                "Lower train.lr, and run this again."
            )
        if isinstance(path, BucketPath):
            self._upload(path, tensors, state)
        else:
            self._write_to_disk(path, tensors, state)
        self._gather(None)

    def _write_tensors(self, tensors: dict[str, Tensor], writer: _Writer) -> None:
        """The steps of `dcp.save`, which would send its plans and results between the ranks as pickles."""
        mesh, planner = self._mesh, dcp.DefaultSavePlanner()
        planner.set_up_planner(tensors, writer.storage_meta(), mesh.leads)
        writer.set_up_storage_writer(mesh.leads, rank=mesh.rank)
        plan = self._together(lambda: writer.prepare_local_plan(planner.create_local_plan()))
        plans = mesh.to_leader(plan, self._group)
        changes = self._together(lambda: _changes_to(plans, planner, writer) if mesh.leads else None)
        prefix, left_out = self._gather(changes)[0][mesh.rank]
        items = [item for item in plan.items if item.index not in left_out]
        plan = planner.finish_plan(replace(plan, items=items, storage_data=prefix))
        written = mesh.to_leader(self._together(lambda: writer.write_data(plan, planner).wait()), self._group)
        self._together(lambda: writer.finish(planner.metadata, written) if mesh.leads else None)

    def _together(self, step: Callable[[], Any]) -> Any:
        """If it fails on any rank, it fails on all, and only once all have ended it."""
        result = failure = None
        try:
            result = step()
        except Exception as error:
            failure = error
        for first in filter(None, self._gather(failure)):
            raise failure or first
        return result

    def _upload(self, path: BucketPath, tensors: dict[str, Tensor], state: State) -> None:
        # The tag keeps the shards of a job that lost its lock apart from its successor's.
        file_bytes = min(_FILE_BYTES, bucket_tensors.FILE_BYTES)
        writer = _Writer(Path(path.name), file_bytes, f"{lock.job_tag()}_", sync_files=False)
        writer.fs = uploads = bucket_tensors.Uploads(path)
        self._write_tensors(tensors, writer)
        if self._mesh.leads:
            with uploads.create_stream(path / STATE, "wb") as stream:
                stream.write(state.model_dump_json().encode())
        manifest = Manifest(version=VERSION, files={}, etags={})
        for files, etags in self._gather((uploads.files, uploads.etags)):
            manifest.files |= files
            manifest.etags |= etags
        if self._mesh.leads:
            self._folder.storage.settle()
            self._folder.storage.write(path / MANIFEST, manifest.model_dump_json().encode())
            self._remove_old()

    def _write_to_disk(self, path: Path, tensors: dict[str, Tensor], state: State) -> None:
        draft = atomic.partial(path)
        try:
            self._write_tensors(tensors, _Writer(draft, _FILE_BYTES))
            own = {file.name: size_and_checksum(file) for file in draft.glob(f"__{self._mesh.rank}_*")}
            files = {name: entry for written in self._gather(own) for name, entry in written.items()}
            if self._mesh.leads:
                self._publish(path, files, state)
        except OSError as error:
            atomic.remove_draft(draft)
            lock.confirm()
            raise JobError(self._explain(error, state.step)) from None

    def _publish(self, path: Path, files: dict[str, tuple[int, int]], state: State) -> None:
        draft = atomic.partial(path)
        if set(files) - {file.name for file in draft.iterdir()}:
            lock.confirm()
            raise JobError(f"The nodes do not share {self._folder.path}. Put --out on a shared file system.")
        (draft / STATE).write_text(state.model_dump_json(), encoding="utf-8")
        files |= {name: size_and_checksum(draft / name) for name in (STATE, ".metadata")}
        (draft / MANIFEST).write_text(
            Manifest(version=VERSION, files=files).model_dump_json(exclude={"etags"})
        )
        self._folder.storage.flush(self._folder.metrics)
        atomic.publish(path)
        atomic.flush(path.parent.parent)
        self._remove_old()

    def _remove_old(self) -> None:
        for old in Checkpoint.all_in(self._folder.checkpoints)[: -self._keep]:
            if old.path not in self._kept:
                self._folder.storage.remove(old.path)

    def _explain(self, error: OSError, step: int) -> str:
        whole = Checkpoint.all_in(self._folder.checkpoints)
        kept = f"{whole[-1].path} is intact." if whole else "There is no earlier checkpoint."
        return (
            f"Could not save step {step}: {error.strerror}. {kept} "
            "If the disk is full, free some space or lower checkpoint.keep. Then run this again."
        )

    def _gather(self, value: Any) -> list[Any]:
        return self._mesh.gather(value, self._group)
