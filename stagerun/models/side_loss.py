"""A loss that arises inside the layers, and is minimised on whichever stage holds them."""

from typing import Any

import torch
from torch import Tensor


class SideLoss:
    """Its sums are a vector: the loss, and then whatever else its metrics are made of."""

    def __init__(self, weight: float, warmup_steps: int = 0, warmup_lr: float = 0.0) -> None:
        self.weight = weight
        self.warmup_steps, self.warmup_lr = warmup_steps, warmup_lr
        """The first steps of the run, in which it trains alone, before the usual schedule of rates begins."""
        self.alone: str | None = None
        """If set, this step trains only the parameters whose names contain it, and only by this loss."""
        self._sums: list[Tensor] = []

    def start_step(self, step: int) -> None:
        pass

    def forget(self) -> None:
        """What an earlier layer left behind."""
        raise NotImplementedError

    def sums_of_last_layer(self, lengths: tuple[int, ...]) -> Tensor | None:
        """Over the tokens of these documents, which any padding follows."""
        raise NotImplementedError

    def metrics(self, sums: Tensor) -> dict[str, float]:
        """For the metrics, from the whole step's sums divided by its tokens."""
        raise NotImplementedError

    def count(self, sums: Tensor) -> Tensor:
        """Adds to what is logged, and returns what is minimised."""
        self._sums.append(sums.detach())
        return self.weight * sums[0]

    def take_sums(self) -> Tensor:
        """This rank's, since the last call."""
        sums, self._sums = self._sums, []
        return torch.stack(sums).sum(0).cpu() if sums else torch.zeros(1)


def with_gradient_of(loss: Tensor, hidden: Tensor, skipping_to: Tensor | None = None) -> Tensor:
    """`hidden` unchanged, whose backward pass also starts that of `loss`. So no loss has to travel.

    With `skipping_to`, the pass leaves out what made `hidden`, and goes on from that tensor of its shape.
    """
    return _Attached.apply(loss, hidden if skipping_to is None else skipping_to, hidden.detach())


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, _: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient.new_ones((), dtype=torch.float32), gradient, None
