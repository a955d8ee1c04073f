"""A job on a model that the user's own code builds."""

import datetime
import hashlib
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stagerun.common.errors import JobError
from stagerun.data.pack.items import ItemFeed
from stagerun.data.read.files import find_files
from stagerun.data.read.rows import Reader
from stagerun.models import capture
from stagerun.models.cut.custom_model import CustomRankModel, provided_stage
from stagerun.parallel.pipeline.schedules import SCHEDULES
from stagerun.planner.layout import Layout, named_schedule, why_backward_stays_whole
from stagerun.runtime.backends.base import Built, LoadedModel, ModelBackend, announce_ranks
from stagerun.runtime.backends.parallelize import parallelize_custom
from stagerun.runtime.backends.planning import Placement
from stagerun.storage.digests import short_hash
from stagerun.store.checkpoints.format import State
from stagerun.store.folder import RunFolder
from stagerun.store.model import export_tensors


class CustomBackend(ModelBackend):
    unit = "rows"

    @property
    def digest(self) -> str:
        """A checkpoint that does not fit the code is refused when it is read."""
        return "code.model"

    def weights_digest(self) -> str | None:
        """Of what no checkpoint holds: in inference every tensor, and in training the frozen parameters."""
        own: dict[str, str] = {}
        for module in self._stages.values():
            frozen = {name: it for name, it in module.named_parameters() if not it.requires_grad}
            tensors = frozen if self.training else module.state_dict()
            own |= {name: _digest(it) for name, it in tensors.items() if isinstance(it, Tensor)}
        everyones = {name: digest for found in self.mesh.gather(own) for name, digest in found.items()}
        return short_hash(sorted(everyones.items()))

    def feeds(self, began: datetime.date) -> tuple[ItemFeed, ItemFeed | None]:
        data = self.job.data
        rows = self._rows(self.kind, data.path)
        if rows is None or not len(rows):
            raise JobError("The data has no rows.")
        held_out = self._rows("eval", data.eval_path) if self.training else None
        self.console.say(f"{self.job.code.data or data.path}: {len(rows):,} rows")
        seed = self.job.train.seed if self.training and data.shuffle else None
        evaluated = None if held_out is None else ItemFeed(held_out, data.micro_rows, None)
        return ItemFeed(rows, data.micro_rows, seed), evaluated

    def inputs(self, contents: list[Any]) -> tuple[Any, int]:
        inputs = self.task.inputs(contents)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.mesh.device), inputs), len(contents)

    def place(self, feed: ItemFeed, saved: State | None = None, steps: int | None = None) -> Placement:
        return Placement(self._layout)

    def _build(self, placement: Placement, feed: ItemFeed, resuming: bool) -> Built:
        job, mesh, layout = self.job, self.mesh, placement.layout
        stages = layout.stages_of(mesh.stage)
        rank_model = CustomRankModel(
            self._stages,
            len(layout.cut),
            mesh.device,
            job.data.micro_rows,
            filler=self.inputs([feed.items[0]]),
            sharded=job.parallel.shard and mesh.replicas > 1,
            recomputes=bool(job.parallel.recompute),
        )
        own = " + ".join(f"stage {stage}" for stage in stages)
        holding = announce_ranks(
            f"{job.code.model} on {mesh.device.type}", own, rank_model, mesh, self.console
        )
        rank_model.agree_with_other_ranks(mesh.gather)
        defers = layout.schedule.splits_backward and not why_backward_stays_whole(job)
        names = [
            name for own in mesh.gather(capture.callable_names(rank_model.named_parts())) for name in own
        ]
        captured = capture.matching(job.capture.patterns, list(dict.fromkeys(names)))
        parallelize_custom(rank_model, mesh, self.training, defers, captured)
        return Built(rank_model, holding)

    def export(self, loaded: LoadedModel, weights: dict[str, Tensor], folder: RunFolder) -> None:
        export_tensors(weights, self.mesh, folder.model)

    @cached_property
    def _layout(self) -> Layout:
        named = named_schedule(self.job, self.mesh.pipeline_size, self.training)
        schedule = named or SCHEDULES["1f1b"]
        cut = [range(stage, stage + 1) for stage in range(schedule.stages_per_rank * self.mesh.pipeline_size)]
        return Layout(schedule, cut, "" if named else "the depth of code.model is unknown")

    @cached_property
    def _stages(self) -> dict[int, nn.Module]:
        count, seed = len(self._layout.cut), self.job.train.seed
        own = self._layout.stages_of(self.mesh.stage)
        return {stage: provided_stage(self.code.model, stage, count, seed) for stage in own}

    def _rows(self, split: str, path: str | None) -> Sequence[Any] | None:
        if self.code.data:
            rows = self.code.data(split)
            if rows is not None and self.job.data.limit:
                return list(itertools.islice(rows, self.job.data.limit))
            return (
                rows
                if rows is None or (hasattr(rows, "__len__") and hasattr(rows, "__getitem__"))
                else list(rows)
            )
        if not path:
            return None
        files = find_files(path, self.job.data, held_out=split == "eval").paths
        return [row.cells for row in Reader(files, self.job.data, []).rows()]


def _digest(tensor: Tensor) -> str:
    values = tensor.detach().cpu().to_dense().flatten().contiguous()
    return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()
