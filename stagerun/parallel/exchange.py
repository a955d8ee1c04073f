"""All-to-all with a gradient: the only collective that expert and context parallelism run in a layer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllToAll:
    """It is an `Exchange`. Tensors travel from `comm_device`."""

    def __init__(self, group: Any, comm_device: torch.device) -> None:
        self.group, self._comm_device = group, comm_device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def __call__(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return _Exchanged.apply(rows, self, sent, received)

    def run(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        own = rows.to(self._comm_device).contiguous()
        room = own.new_empty(sum(received), *own.shape[1:])
        dist.all_to_all_single(room, own, list(received), list(sent), self.group)
        return room.to(rows.device)


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: AllToAll, sent: Any, received: Any) -> Tensor:
        ctx.exchange, ctx.sent, ctx.received = exchange, sent, received
        return exchange.run(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.exchange.run(gradient, ctx.received, ctx.sent), None, None, None
