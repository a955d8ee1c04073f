"""Writes model/ from the ranks. Each writes its own tensors, so none holds the whole model."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stagerun.models.adapters.saving import save_adapter
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import whole
from stagerun.storage import atomic, lock
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place


class Draft(NamedTuple):
    path: Path
    is_shared: bool
    """If not, each rank has a folder of its own there."""


def export_model(
    exporter: Exporter, weights: Iterable[tuple[str, Tensor]], mesh: Mesh, folder: Place
) -> None:
    with drafting(folder, mesh) as draft:
        write_model(exporter, _for_first_replica(weights, mesh), mesh, draft, mesh.stage, mesh.pipeline_size)


def write_model(
    exporter: Exporter,
    tensors: Iterable[tuple[str, Tensor]],
    mesh: Mesh,
    draft: Draft,
    writer: int,
    writers: int,
    declared: torch.dtype | None = None,
) -> None:
    """A collective, to which each writer gives its own tensors."""
    shards = exporter.write_shards(tensors, draft.path, writer, writers)
    for file in shards:
        atomic.flush(draft.path / file)
    everyones = {file: sizes for written in mesh.gather(shards) for file, sizes in written.items()}
    names: dict[str, str] = {}
    if mesh.leads:
        lock.confirm()
        elsewhere = () if draft.is_shared else everyones.keys() - shards.keys()
        names = exporter.finish(everyones, draft.path, declared, elsewhere)
    if not draft.is_shared:
        names = mesh.from_leader(lambda: names)
        for file in () if mesh.leads else shards:
            (draft.path / file).rename(draft.path / names[file])


def export_adapter(
    tuning: Tuning, source: ModelSource, weights: dict[str, Tensor], mesh: Mesh, folder: Place
) -> dict[str, Tensor]:
    """peft reads an adapter from one file. Returns this rank's part of it."""
    with drafting(folder, mesh) as draft:
        own = _write_own(weights, mesh, draft.path)
        if not draft.is_shared:
            _bring_to_the_leader(draft.path, folder, mesh)
        if mesh.leads:
            parts = sorted(draft.path.glob("*.safetensors"))
            tensors = {name: tensor for part in parts for name, tensor in load_file(part).items()}
            lock.confirm()
            save_adapter(tuning, tensors, source, draft.path)
            for part in parts:
                part.unlink()
    return own


def export_tensors(weights: dict[str, Tensor], mesh: Mesh, folder: Place) -> None:
    with drafting(folder, mesh) as draft:
        _write_own(weights, mesh, draft.path)


def _bring_to_the_leader(draft: Path, folder: Place, mesh: Mesh) -> None:
    """Through the storage, since a collective would give every rank all the parts."""
    storage, parts = storage_of(folder), folder.with_name(f"{folder.name}.{lock.job_tag()}{atomic.PARTIAL}")
    for file in () if mesh.leads else list(draft.iterdir()):
        storage.write(parts / file.name, file.read_bytes())
        file.unlink()
    mesh.barrier()
    if mesh.leads:
        for part in parts.iterdir():
            (draft / part.name).write_bytes(part.read_bytes())
        storage.remove(parts)


def _write_own(weights: dict[str, Tensor], mesh: Mesh, draft: Path) -> dict[str, Tensor]:
    own = {name: tensor.cpu().contiguous() for name, tensor in _for_first_replica(weights.items(), mesh)}
    if own:
        save_file(own, file := draft / f"rank-{mesh.stage}.safetensors")
        atomic.open_up(file)
        atomic.flush(file)
    mesh.barrier()
    return own


def _for_first_replica(weights: Iterable[tuple[str, Tensor]], mesh: Mesh) -> Iterator[tuple[str, Tensor]]:
    """The other replicas get nothing, but must take part in putting each sharded tensor together."""
    for name, tensor in weights:
        gathered = whole(tensor, mesh)
        if mesh.replica == 0:
            yield name, gathered


@contextlib.contextmanager
def drafting(folder: Place, mesh: Mesh) -> Iterator[Draft]:
    storage = storage_of(folder)
    if mesh.leads:
        storage.begin(folder)
    mesh.barrier()
    yield Draft(storage.draft_of(folder), storage.shares_drafts)
    storage.hand_in(folder)
    mesh.barrier()
    if mesh.leads:
        storage.publish(folder)
    mesh.barrier()
