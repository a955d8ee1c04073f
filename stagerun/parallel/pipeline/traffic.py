"""Changes the sends and receives that torch's stages ask for, so that less travels, and sooner.

torch sends tensors of the full budget. Here only the rows that a microbatch uses go, in 8 bits if asked.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from stagerun.parallel.pipeline import int8

# A sent tensor stays in memory until its send is waited for.
_MOST_SENDS_UNDER_WAY = 16
# A stage of the user's own may send several tensors.
_TAGS_FOR_A_MESSAGE = 256


class Message(NamedTuple):
    """The activations, or the gradients, that a stage receives for one microbatch."""

    stage: int
    is_gradient: bool
    microbatch: int


class Traffic:
    def __init__(self, compresses: bool, overlaps: bool) -> None:
        self._compresses = compresses
        self.overlaps = overlaps
        """Whether transfers start here, without waiting, and torch gets none to start.

        gloo moves nothing until its receiver is ready, and torch asks to receive only when it needs the data.
        With NCCL a receive that waits would hold up the sends behind it, so there torch keeps its own order.
        """
        self._lengths: Sequence[int] = ()
        self._receiving: dict[Message, list[Any]] = defaultdict(list)
        self._encoded: dict[Message, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._sending: deque[Any] = deque()

    def begin(self, lengths: Sequence[int]) -> None:
        """`lengths` has the rows of each microbatch."""
        self._lengths = lengths

    def send(self, message: Message, ops: list[dist.P2POp]) -> list[dist.P2POp]:
        for op in ops:
            rows = op.tensor.detach()[: self._lengths[message.microbatch]]
            op.tensor = int8.encode(rows) if self._compresses and rows.is_floating_point() else rows
        if not self.overlaps:
            return ops
        self._sending += self._start(message, ops)
        while len(self._sending) > _MOST_SENDS_UNDER_WAY:
            self._sending.popleft().wait()
        return []

    def receive(self, message: Message, ops: list[dist.P2POp]) -> list[dist.P2POp]:
        for op in ops:
            op.tensor = rows = op.tensor.detach()[: self._lengths[message.microbatch]]
            if self._compresses and rows.is_floating_point():
                op.tensor = int8.room_for(rows, rows.device)
                self._encoded[message].append((op.tensor, rows))
        if not self.overlaps:
            return ops
        self._receiving[message] += self._start(message, ops)
        return []

    def wait_for(self, message: Message) -> None:
        for work in self._receiving.pop(message, ()):
            work.wait()
        for octets, rows in self._encoded.pop(message, ()):
            int8.decode(octets, rows)

    def end(self) -> None:
        while self._sending:
            self._sending.popleft().wait()

    def _start(self, message: Message, ops: list[dist.P2POp]) -> list[Any]:
        """Messages with one tag meet in order, and some schedules run their microbatches backwards."""
        number = (2 * message.stage + message.is_gradient) * len(self._lengths) + message.microbatch
        first_tag = 1 + number * _TAGS_FOR_A_MESSAGE % 2**30
        return [op.op(op.tensor, op.peer, op.group, first_tag + place) for place, op in enumerate(ops)]
