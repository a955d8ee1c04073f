"""What the ranks that divide a layer's experts, or a pack's tokens, need of their process group."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Exchange(Protocol):
    rank: int
    size: int

    def __call__(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank in turn so many of the rows. The gradient goes back the same way."""
