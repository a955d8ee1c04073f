"""A tied embedding table whose two uses are on different ranks.

The head needs all of the table, and the first stage only the rows of a step's tokens. So the head's rank
alone trains it. It sends those rows to the first stage before the passes, and then gets their gradients back.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.common.transfer import integers_on
from stagerun.models.cut.rank_model import RankModel, Work
from stagerun.parallel.mesh import Mesh


class TiedTable:
    @classmethod
    def of(cls, rank_model: RankModel, mesh: Mesh) -> Self | None:
        name = rank_model.tied_table()
        return cls(rank_model, name, mesh) if name else None

    def __init__(self, rank_model: RankModel, name: str, mesh: Mesh) -> None:
        self._rank_model, self._mesh = rank_model, mesh
        self.parameter = rank_model.trained[name].parameter
        self._ids = torch.zeros(0, dtype=torch.long, device=mesh.device)
        self._gradient = torch.zeros(0)
        mesh.connect(mesh.ends_group)
        rank_model.tied.remove(name)
        if rank_model.is_first:
            del rank_model.trained[name]
            # NaN, so that a result is visibly wrong if the model reads a row that was not sent.
            self.parameter.data.fill_(torch.nan)
            self.parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def send_rows(self, works: Sequence[Work]) -> None:
        mesh, table = self._mesh, self.parameter.data
        stale = self._ids
        self._ids = integers_on(mesh.device, np.unique(self._rank_model.tokens_looked_up(works)))
        rows = table.index_select(0, self._ids)
        mesh.broadcast(rows, mesh.pipeline_ranks[-1], mesh.ends_group)
        if self._rank_model.is_first:
            table.index_fill_(0, stale, torch.nan).index_copy_(0, self._ids, rows)
        if self._rank_model.training:
            self._gradient = torch.zeros(rows.shape, device=mesh.device)

    @contextlib.contextmanager
    def whole_on_first(self) -> Iterator[None]:
        """Sends the whole table to the first stage, for generation, whose tokens are not known in advance."""
        mesh, table = self._mesh, self.parameter.data
        mesh.broadcast(table, mesh.pipeline_ranks[-1], mesh.ends_group)
        yield
        if self._rank_model.is_first:
            table.fill_(torch.nan)

    def add_gradient(self, totals: dict[Tensor, Tensor]) -> None:
        """Adds the first stage's gradient to the sum on the head's rank."""
        mesh = self._mesh
        mesh.broadcast(self._gradient, mesh.pipeline_ranks[0], mesh.ends_group)
        if self._rank_model.is_last:
            totals[self.parameter].index_add_(0, self._ids, self._gradient)

    def _take_gradient(self, parameter: nn.Parameter) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if gradient.is_sparse:
            # Coalescing it first would make the host wait for the GPU.
            places = torch.searchsorted(self._ids, gradient._indices()[0])
            self._gradient.index_add_(0, places, gradient._values().float())
        else:
            self._gradient += gradient.index_select(0, self._ids)
