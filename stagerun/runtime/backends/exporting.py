"""Writes a trained transformers model from the ranks that hold it: whole, as an adapter, or merged."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DTensor

from stagerun.models.adapters.targets import OF_EXPERTS
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.export.merging import Merge
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import local, whole
from stagerun.runtime import hardware
from stagerun.runtime.backends.base import LoadedModel
from stagerun.runtime.backends.opened import OpenedModel
from stagerun.runtime.backends.pinning import PinnedWeights
from stagerun.spec.job import Job
from stagerun.storage.places import Place
from stagerun.store.folder import RunFolder
from stagerun.store.model import export_adapter, export_model, training_in
from stagerun.telemetry.console import Console


@dataclass
class RankExport:
    """Its methods are collectives."""

    opened: OpenedModel
    loaded: LoadedModel
    exporter: Exporter
    pinned: PinnedWeights
    mesh: Mesh
    console: Console

    def write(self, job: Job, weights: dict[str, Tensor], folder: RunFolder) -> None:
        """`weights` are those that this rank owns."""
        mesh, source, tuning = self.mesh, self.opened.source, self.opened.tuning
        if mesh.leads:
            source.training = training_in(folder, job, tuning)
        if tuning.trains_all:
            export_model(self._exporter_for(weights), weights.items(), mesh, folder.model, self._divided)
        elif not tuning.adapter:
            rows = {it.name: whole(weights[it.name], mesh) for it in tuning.rows if it.name in weights}
            self._write_merged(weights | rows, folder.model)
        else:
            values = export_adapter(tuning, source, weights, mesh, folder.model)
            if job.model.lora.merge:
                # Every rank that holds experts merges its own.
                of_experts = (name for name in weights if OF_EXPERTS in name and self._divided)
                values |= {name: whole(weights[name], mesh).cpu() for name in of_experts}
                self._write_merged(values, folder.merged)

    @property
    def _divided(self) -> frozenset[str]:
        return self.loaded.rank_model.divided

    def _exporter_for(self, trained: dict[str, Tensor]) -> Exporter:
        """It measures the whole update, in which each trained value must count once."""
        mesh, layout, is_first = self.mesh, self.loaded.placement.layout, self.mesh.replica == 0
        holds_first_experts, experts = not mesh.expert_replica, self.loaded.rank_model.experts

        def counts_here(name: str, tensor: Tensor) -> bool:
            if name in self._divided or OF_EXPERTS in name:
                return holds_first_experts
            return is_first or isinstance(tensor, DTensor)

        own = {name: local(it) for name, it in trained.items() if counts_here(name, it)}
        stages = layout.stages_of(mesh.stage) if holds_first_experts else []
        exporter = Merge(self.opened.tuning, own, (layout.cut, stages), experts).exporter(
            self.exporter, self.opened.precision, mesh.gather
        )
        if exporter.rounding:
            self.console.say(exporter.rounding.describe())
        return exporter

    def _write_merged(self, trained: dict[str, Tensor], folder: Place) -> None:
        self.pinned.require_unchanged("since the run began to train, so the two are not merged")
        self._drop_frozen_weights()
        exporter = self._exporter_for(trained)
        export_model(exporter, self._merged(exporter, trained), self.mesh, folder, self._divided)

    def _merged(self, exporter: Exporter, trained: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Only the first holder of a tensor reads the base. The others give their trained shards."""
        layout, reads = self.loaded.placement.layout, not self.mesh.expert_replica
        stages = layout.stages_of(self.mesh.stage) if reads or trained else []
        merge = Merge(self.opened.tuning, trained, (layout.cut, stages), self.loaded.rank_model.experts)
        yield from merge.tensors(exporter, lambda _: reads)
        self.pinned.require_unchanged("during the merge")

    def _drop_frozen_weights(self) -> None:
        """The merge reads them again, and needs their memory."""
        rank_model = self.loaded.rank_model
        for parameter in rank_model.parameters():
            if not parameter.requires_grad and not rank_model.sharded:
                parameter.data = parameter.new_empty(0)
        hardware.return_freed_memory()
