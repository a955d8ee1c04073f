"""Exports stacks of experts that ranks have divided. No rank holds more than one expert of another's."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from stagerun.models.experts.share import Share
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.export.shards import StackWriter
from stagerun.parallel.mesh import Mesh


class ExpertWriter(StackWriter):
    """For the ranks of a stage's first expert replica, which all give it the same names in the same order."""

    def __init__(self, exporter: Exporter, mesh: Mesh, folder: Path) -> None:
        stem = folder / f"{mesh.stage:05d}-experts-{mesh.replica:05d}"
        limit, share = exporter.shard_bytes(mesh.size), Share(mesh.replica, mesh.dims.ep)
        super().__init__(exporter.stacks, exporter.run_as_stored, stem, limit, share)
        self._mesh = mesh

    def _write_run(self, key: str, run: Tensor, first: int, count: int) -> None:
        """The source has the stack as one tensor, so the first rank writes everyone's experts."""
        mesh = self._mesh
        for place, sender in enumerate(dist.get_process_group_ranks(group := mesh.group("ep"))):
            for number, expert in enumerate(run.split(1), first + place * count // mesh.dims.ep):
                room = expert.clone(memory_format=torch.contiguous_format)
                mesh.broadcast(room, sender, group)
                if not mesh.replica:
                    super()._write_run(key, room, number, count)
