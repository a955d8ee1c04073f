"""Runs packs through the stages, on torch's schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from stagerun.data.samples import EMPTY, Pack
from stagerun.models.stage import Stage
from stagerun.pipeline.mesh import Mesh

Finish = Callable[[Tensor, Pack], Tensor]
"""Runs on the last stage, and turns a pack's logits into the scalar to minimise."""

_SCHEDULES = {"auto": Schedule1F1B, "1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}
# Stages idle while a round of inference fills and drains the pipeline: for under 1/8 of it at this depth.
_ROUND_DEPTH = 8


class _Adapter(nn.Module):
    """Schedules split tensors of one shape. Every rank has the packs already, so they split only an index."""

    def __init__(self, stage: Stage, wire: torch.device) -> None:
        super().__init__()
        self.stage = stage
        self.wire = wire
        like = stage.skeleton.hidden
        self.hidden = torch.empty(1, stage.budget, *like.shape[2:], dtype=like.dtype, device="meta")
        """The shape and type of what travels between stages."""
        self.work: list[tuple[Pack, tuple[int, ...]]] = []
        self.finish: Finish

    def forward(self, received: Tensor, slot: Tensor) -> Tensor:
        stage = self.stage
        pack, dropout_key = self.work[int(slot)]
        if not len(pack) and not stage.training:
            return torch.zeros(()) if stage.is_last else torch.zeros_like(self.hidden, device=self.wire)
        output = stage(pack, None if stage.is_first else received.to(stage.device), dropout_key)
        if stage.is_last:
            return self.finish(output, pack)
        room = output.new_zeros(1, stage.budget - output.shape[1], *output.shape[2:])
        return torch.cat([output, room], 1).to(self.wire)


class Pipeline:
    def __init__(self, stage: Stage, mesh: Mesh, schedule: str) -> None:
        self._stage = stage
        self._mesh = mesh
        self._schedule = _SCHEDULES[schedule]
        self._adapter = _Adapter(stage, mesh.wire)
        self._built: dict[tuple[bool, int], Any] = {}
        self.packs_per_round = _ROUND_DEPTH * mesh.size
        """How many packs to give `infer` at once."""

    def train(self, packs: Sequence[Pack], finish: Finish, dropout_key: tuple[int, ...]) -> None:
        """Adds the gradients of this replica's share of the packs."""
        self._stage.train()
        self._run(packs, finish, dropout_key)

    @torch.no_grad()
    def infer(self, packs: Sequence[Pack], finish: Finish) -> None:
        self._stage.eval()
        self._run(packs, finish, ())

    def _run(self, packs: Sequence[Pack], finish: Finish, dropout_key: tuple[int, ...]) -> None:
        mesh, training = self._mesh, self._stage.training
        count = max(-(-len(packs) // mesh.replicas), mesh.stages)
        numbers = range(mesh.replica, count * mesh.replicas, mesh.replicas)
        self._adapter.work = [(packs[n] if n < len(packs) else EMPTY, (*dropout_key, n)) for n in numbers]
        self._adapter.finish = finish
        slots = torch.arange(count)
        if mesh.stages == 1:
            for slot in slots:
                loss = self._adapter(slot, slot)
                if training:
                    loss.backward()
            return
        if (training, count) not in self._built:
            self._built[training, count] = self._build(count, training)
        first_input = (slots,) if self._stage.is_first else ()
        target = slots if training and self._stage.is_last else None
        self._built[training, count].step(*first_input, target=target, return_outputs=False, slot=slots)

    def _build(self, count: int, training: bool) -> Any:
        stage, mesh = self._stage, self._mesh
        hidden = torch.empty_like(self._adapter.hidden, requires_grad=training)
        piped = PipelineStage(
            self._adapter,
            mesh.stage,
            mesh.stages,
            mesh.wire,
            input_args=torch.zeros(1, dtype=torch.long) if stage.is_first else hidden,
            output_args=torch.zeros((), requires_grad=training) if stage.is_last else hidden,
            group=mesh.pipeline_group,
        )
        if not training:
            return ScheduleGPipe(piped, count)
        # `finish` has already divided by the step's label count.
        return self._schedule(piped, count, loss_fn=lambda loss, _: loss, scale_grads=False)
