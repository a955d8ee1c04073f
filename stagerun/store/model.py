"""Writes model/ from the ranks. Each writes its own tensors, so none holds the whole model."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stagerun.filesystem import atomic, lock
from stagerun.models.adapters.saving import save_adapter
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.weights.export import Exporter
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import whole


def export_model(exporter: Exporter, weights: Iterable[tuple[str, Tensor]], mesh: Mesh, folder: Path) -> None:
    with drafting(folder, mesh) as draft:
        write_model(exporter, _for_first_replica(weights, mesh), mesh, draft, mesh.stage, mesh.pipeline_size)


def write_model(
    exporter: Exporter,
    tensors: Iterable[tuple[str, Tensor]],
    mesh: Mesh,
    draft: Path,
    writer: int,
    writers: int,
    declared: torch.dtype | None = None,
) -> None:
    """A collective, to which each writer gives its own tensors."""
    shards = exporter.write_shards(tensors, draft, writer, writers)
    for file in shards:
        atomic.flush(draft / file)
    everyones = {file: sizes for written in mesh.gather(shards) for file, sizes in written.items()}
    if mesh.leads:
        lock.confirm()
        exporter.finish(everyones, draft, declared)


def export_adapter(
    tuning: Tuning, source: ModelSource, weights: dict[str, Tensor], mesh: Mesh, folder: Path
) -> dict[str, Tensor]:
    """peft reads an adapter from one file. Returns this rank's part of it."""
    with drafting(folder, mesh) as draft:
        own = _write_own(weights, mesh, draft)
        if mesh.leads:
            parts = sorted(draft.glob("*.safetensors"))
            tensors = {name: tensor for part in parts for name, tensor in load_file(part).items()}
            lock.confirm()
            save_adapter(tuning, tensors, source, draft)
            for part in parts:
                part.unlink()
    return own


def export_tensors(weights: dict[str, Tensor], mesh: Mesh, folder: Path) -> None:
    with drafting(folder, mesh) as draft:
        _write_own(weights, mesh, draft)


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
def drafting(folder: Path, mesh: Mesh) -> Iterator[Path]:
    if mesh.leads:
        atomic.fresh_draft(folder)
    mesh.barrier()
    yield atomic.partial(folder)
    if mesh.leads:
        atomic.publish(folder)
    mesh.barrier()
