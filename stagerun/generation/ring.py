"""Sends and receives round a pipeline's ranks, for decoding, which torch's schedules do not cover."""

from collections import deque
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline import int8
from stagerun.planner.layout import Layout


class Ring:
    """Integers travel over gloo. Only hidden states use NCCL, in one direction, so it cannot deadlock.

    Each method takes the stage that sends or receives.
    """

    def __init__(self, mesh: Mesh, layout: Layout, compresses: bool) -> None:
        self._mesh, self._compresses = mesh, compresses
        ranks = {
            stage: rank for place, rank in enumerate(mesh.pipeline_ranks) for stage in layout.stages_of(place)
        }
        self._ranks = [ranks[stage] for stage in sorted(ranks)]
        # With two stages on a rank, hidden states go both ways, so they take gloo too.
        self._device = mesh.comm_device if len(ranks) == mesh.pipeline_size else torch.device("cpu")
        self._sent: deque[Any] = deque()
        self._own: deque[Any] = deque()

    def send_integers(self, stage: int, values: np.ndarray) -> None:
        if (peer := self._rank_of(stage + 1)) is None:
            return self._own.append(values)
        self._send(torch.tensor([len(values)]), peer)
        if len(values):
            self._send(torch.as_tensor(values, dtype=torch.long), peer)

    def receive_integers(self, stage: int) -> np.ndarray:
        if (peer := self._rank_of(stage - 1)) is None:
            return self._own.popleft()
        if count := int(self._receive(torch.empty(1, dtype=torch.long), peer)):
            return self._receive(torch.empty(count, dtype=torch.long), peer).numpy()
        return np.empty(0, np.int64)

    def send_hidden(self, stage: int, hidden: Tensor, like: Tensor) -> None:
        if (peer := self._rank_of(stage + 1)) is None:
            self._own.append(hidden.to(like.dtype))
        elif self._compresses and like.is_floating_point():
            self._send(int8.encode(hidden).to(self._device), peer)
        else:
            self._send(hidden.to(self._device, like.dtype).contiguous(), peer)

    def receive_hidden(self, stage: int, tokens: int, like: Tensor) -> Tensor:
        if (peer := self._rank_of(stage - 1)) is None:
            return self._own.popleft()
        room = torch.empty(tokens, *like.shape[1:], dtype=like.dtype, device=self._device)
        if self._compresses and like.is_floating_point():
            int8.decode(self._receive(int8.room_for(room, room.device), peer), room)
        else:
            self._receive(room, peer)
        return room.to(self._mesh.device)

    def close(self) -> None:
        while self._sent:
            self._sent.popleft().wait()

    def _rank_of(self, stage: int) -> int | None:
        """None for this rank."""
        rank = self._ranks[stage % len(self._ranks)]
        return None if rank == self._mesh.rank else rank

    def _send(self, tensor: Tensor, peer: int) -> None:
        self._sent.append(dist.isend(tensor, peer, self._mesh.pipeline_group))
        # The ring holds one batch for each rank, of up to four messages, so these have arrived.
        while len(self._sent) > 10 * self._mesh.pipeline_size:
            self._sent.popleft().wait()

    def _receive(self, room: Tensor, peer: int) -> Tensor:
        dist.recv(room, peer, self._mesh.pipeline_group)
        return room
