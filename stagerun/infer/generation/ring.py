"""Sends and receives round a pipeline's ranks, for decoding, which torch's schedules do not cover."""

from collections import deque
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline import int8


class Ring:
    """Integers travel over gloo. Only hidden states use NCCL, in one direction, so it cannot deadlock."""

    def __init__(self, mesh: Mesh, compresses: bool) -> None:
        self._mesh, self._compresses = mesh, compresses
        self._next, self._previous = (
            mesh.pipeline_ranks[(mesh.stage + step) % mesh.pipeline_size] for step in (1, -1)
        )
        self._sent: deque[Any] = deque()
        self._own: deque[np.ndarray] = deque()

    def send_integers(self, values: np.ndarray) -> None:
        if self._mesh.pipeline_size == 1:
            return self._own.append(values)
        self._send(torch.tensor([len(values)]))
        if len(values):
            self._send(torch.as_tensor(values, dtype=torch.long))

    def receive_integers(self) -> np.ndarray:
        if self._mesh.pipeline_size == 1:
            return self._own.popleft()
        count = int(self._receive(torch.empty(1, dtype=torch.long)))
        return self._receive(torch.empty(count, dtype=torch.long)).numpy() if count else np.empty(0, np.int64)

    def send_hidden(self, hidden: Tensor, like: Tensor) -> None:
        if self._compresses and like.is_floating_point():
            return self._send(int8.encode(hidden).to(self._mesh.comm_device))
        self._send(hidden.to(self._mesh.comm_device, like.dtype).contiguous())

    def receive_hidden(self, tokens: int, like: Tensor) -> Tensor:
        room = torch.empty(tokens, *like.shape[1:], dtype=like.dtype, device=self._mesh.comm_device)
        if self._compresses and like.is_floating_point():
            int8.decode(self._receive(int8.room_for(room, room.device)), room)
        else:
            self._receive(room)
        return room.to(self._mesh.device)

    def close(self) -> None:
        while self._sent:
            self._sent.popleft().wait()

    def _send(self, tensor: Tensor) -> None:
        self._sent.append(dist.isend(tensor, self._next, self._mesh.pipeline_group))
        # The ring holds one batch for each stage, of up to four messages, so these have arrived.
        while len(self._sent) > 10 * self._mesh.pipeline_size:
            self._sent.popleft().wait()

    def _receive(self, room: Tensor) -> Tensor:
        dist.recv(room, self._previous, self._mesh.pipeline_group)
        return room
