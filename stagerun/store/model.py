"""Writes model/ from the ranks. Each writes its own tensors, so none holds the whole model."""

from collections.abc import Callable, Container, Iterable, Iterator

import torch
import torch.distributed as dist
from safetensors.torch import load, save, save_file
from torch import Tensor

from stagerun.models.adapters.saving import save_adapter
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.weights.export.exporter import INDEX, Exporter, numbered_names, usual_names
from stagerun.models.weights.export.shards import Shards
from stagerun.models.weights.export.training import Training
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import local, whole
from stagerun.spec.job import Job
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place
from stagerun.storage.transaction import Transaction
from stagerun.store.best import Best
from stagerun.store.experts import ExpertWriter
from stagerun.store.folder import RunFolder, read_lines


def exporting(folder: Place, mesh: Mesh) -> Transaction:
    return storage_of(folder).transaction(folder, mesh.leads, mesh.gather)


def export_model(
    exporter: Exporter,
    weights: Iterable[tuple[str, Tensor]],
    mesh: Mesh,
    folder: Place,
    divided: Container[str] = (),
) -> None:
    """`divided` are the stacks of experts of which a rank has a share."""
    with exporting(folder, mesh) as transaction:
        experts = ExpertWriter(exporter, mesh, transaction.scratch)

        def others() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name not in divided:
                    yield name, tensor
                elif not mesh.expert_replica:
                    experts.add(name, local(tensor))

        tensors = _for_first_replica(others(), mesh)
        write_model(exporter, tensors, mesh, transaction, mesh.stage, mesh.pipeline_size, more=experts.finish)


def write_model(
    exporter: Exporter,
    tensors: Iterable[tuple[str, Tensor]],
    mesh: Mesh,
    transaction: Transaction,
    writer: int,
    writers: int,
    declared: torch.dtype | None = None,
    more: Callable[[], Shards] = dict,
) -> None:
    """A collective, to which each writer gives its own tensors. `more` then gives any further files."""

    def names_for(count: int) -> list[str]:
        """Beside an earlier export, one object must switch readers over: the only file, or the index."""
        earlier = transaction.earlier_files
        if not earlier or (count == 1 and INDEX not in earlier):
            return usual_names(count)
        return list(map(transaction.unique, numbered_names(count)))

    scratch = transaction.scratch
    shards = exporter.write_shards(tensors, scratch, writer, writers) | more()
    everyones = {file: sizes for written in mesh.gather(shards) for file, sizes in written.items()}
    names = mesh.from_leader(lambda: exporter.finish(everyones, scratch, declared, names_for))
    for file in () if mesh.leads else shards:
        (scratch / file).rename(scratch / names[file])


def export_adapter(
    tuning: Tuning, source: ModelSource, weights: dict[str, Tensor], mesh: Mesh, folder: Place
) -> dict[str, Tensor]:
    """peft reads an adapter from one file. Returns this rank's part of it."""
    own = _on_host(weights, mesh)
    everyones = _sent_to_leader(own, mesh)
    with exporting(folder, mesh) as transaction:
        if mesh.leads:
            save_adapter(tuning, everyones, source, transaction.scratch)
    return own


def export_tensors(weights: dict[str, Tensor], mesh: Mesh, folder: Place) -> None:
    """For a model from the user's code: a file for each stage."""
    with exporting(folder, mesh) as transaction:
        # No index says which files belong together, so a reader must never find those of two steps.
        mesh.from_leader(transaction.remove_earlier_files)
        if own := _on_host(weights, mesh):
            save_file(own, transaction.scratch / f"rank-{mesh.stage}.safetensors")


def _on_host(weights: dict[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    return {name: tensor.cpu().contiguous() for name, tensor in _for_first_replica(weights.items(), mesh)}


def _sent_to_leader(own: dict[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    """One rank at a time. A gather would pad every rank's part to the size of the largest."""
    message = bytearray(save(own) if own and not mesh.leads else b"")
    sizes, everyones = mesh.to_leader(len(message)), dict(own)
    if message:
        dist.send(torch.frombuffer(message, dtype=torch.uint8), 0)
    for rank, size in enumerate(sizes):
        if size:
            dist.recv(part := torch.empty(size, dtype=torch.uint8), rank)
            everyones |= load(part.numpy().tobytes())
    return everyones


def _for_first_replica(weights: Iterable[tuple[str, Tensor]], mesh: Mesh) -> Iterator[tuple[str, Tensor]]:
    """The other replicas get nothing, but must take part in putting each sharded tensor together."""
    for name, tensor in weights:
        gathered = whole(tensor, mesh)
        if mesh.replica == 0:
            yield name, gathered


def training_in(folder: RunFolder, job: Job, tuning: Tuning, step: int | None = None) -> Training:
    """What a model card says of the run. With no `step`, it is of the best step, or else of the last."""
    record = folder.read_record()
    if step is None and record and (best := Best.kept_in(folder, record)):
        step = best.step or None
    line = {"step": step or 0}
    for found in read_lines(folder.metrics) if record else ():
        if step in (None, found["step"]):
            line = found
    method = "lora" if tuning.adapter else "full" if tuning.trains_all else "partial"
    return Training.of(job, "from-scratch" if job.model.init == "random" else method, line["step"], line)
