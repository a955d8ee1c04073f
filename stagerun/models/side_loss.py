"""A loss that arises inside the layers, and is minimised on whichever stage holds them."""

from typing import Any

import torch
from torch import Tensor


class SideLoss:
    """Its sums are a vector: the loss first, and then any terms of its other metrics."""

    def __init__(self, weight: float, warmup_steps: int = 0, warmup_lr: float = 0.0) -> None:
        self.weight = weight
        self.warmup_steps, self.warmup_lr = warmup_steps, warmup_lr
        """It trains alone for these first steps, before the usual learning rate schedule begins."""
        self.alone: str | None = None
        """If set, this step uses only this loss, and trains only parameters with this in their name."""
        self.context: Any = None
        """The `Context`, if ranks divide each pack. Each of them then counts a share of the whole sums."""
        self._sums: list[Tensor] = []

    def start_step(self, step: int) -> None:
        pass

    def forget(self) -> None:
        """Drops anything that an earlier layer has recorded."""
        raise NotImplementedError

    def sums_of_last_layer(self, lengths: tuple[int, ...]) -> Tensor | None:
        """The sums over these documents' tokens, for the layer that has just run. Padding is left out."""
        raise NotImplementedError

    def metrics(self, sums: Tensor) -> dict[str, float]:
        """The metrics to log, given the whole step's sums divided by its tokens."""
        raise NotImplementedError

    def count(self, sums: Tensor) -> Tensor:
        """Adds to what is logged, and returns what is minimised."""
        self._sums.append(sums.detach())
        return self.weight * sums[0]

    def take_sums(self) -> Tensor:
        """This rank's sums since the last call."""
        sums, self._sums = self._sums, []
        return torch.stack(sums).sum(0).cpu() if sums else torch.zeros(1)


def with_gradient_of(loss: Tensor, hidden: Tensor, skipping_to: Tensor | None = None) -> Tensor:
    """`hidden` unchanged, whose backward pass also starts that of `loss`. So no loss has to travel.

    With `skipping_to`, the backward pass skips the layer that made `hidden`, and continues at that tensor.
    """
    return _Attached.apply(loss, hidden if skipping_to is None else skipping_to, hidden.detach())


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, _: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient.new_ones((), dtype=torch.float32), gradient, None
