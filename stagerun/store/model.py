"""Writes model/ from the ranks. Each writes its own tensors, so none holds the whole model."""

from pathlib import Path

from torch import Tensor

from stagerun.models.export import Exporter
from stagerun.pipeline.mesh import Mesh
from stagerun.store import durable


def export_model(exporter: Exporter, weights: dict[str, Tensor], mesh: Mesh, folder: Path) -> None:
    if mesh.leads:
        durable.fresh_draft(folder)
    mesh.barrier()
    draft = durable.partial(folder)
    shards = exporter.write_shards(weights.items(), draft, mesh.stage) if mesh.replica == 0 else {}
    for file in shards:
        durable.flush(draft / file)
    everyones = {file: sizes for written in mesh.gather(shards) for file, sizes in written.items()}
    if mesh.leads:
        exporter.finish(everyones, draft)
        durable.publish(folder)
    mesh.barrier()
