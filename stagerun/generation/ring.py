"""Sends and receives round a pipeline's ranks, for decoding, which torch's schedules do not cover."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagerun.parallel import messages
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline import int8
from stagerun.parallel.pipeline.schedules import Schedule


class Ring:
    """Messages travel over gloo. Only hidden states use NCCL, in one direction, so it cannot deadlock.

    Each method takes the stage that sends or receives.
    """

    def __init__(self, mesh: Mesh, schedule: Schedule, compresses: bool) -> None:
        self._mesh, self._compresses = mesh, compresses
        ranks = {
            stage: rank
            for place, rank in enumerate(mesh.pipeline_ranks)
            for stage in schedule.stages_of(place, mesh.pipeline_size)
        }
        self._ranks = [ranks[stage] for stage in sorted(ranks)]
        # With two stages on a rank, hidden states go both ways, so they take gloo too.
        self._device = mesh.comm_device if len(ranks) == mesh.pipeline_size else torch.device("cpu")
        self._sent: deque[Any] = deque()
        self._own: deque[Any] = deque()

    def send(self, stage: int, message: Any) -> None:
        if (peer := self._rank_of(stage + 1)) is None:
            return self._own.append(message)
        encoded = torch.frombuffer(messages.encode(message), dtype=torch.uint8)
        self._send(torch.tensor([len(encoded)]), peer)
        self._send(encoded, peer)

    def receive(self, stage: int) -> Any:
        if (peer := self._rank_of(stage - 1)) is None:
            return self._own.popleft()
        size = int(self._receive(torch.empty(1, dtype=torch.long), peer))
        return messages.decode(self._receive(torch.empty(size, dtype=torch.uint8), peer).numpy())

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

    def wait_for_sends(self) -> None:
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
