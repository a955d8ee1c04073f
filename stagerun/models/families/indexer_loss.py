"""The loss that teaches the indexer which entries attention cares for, as in the DeepSeek-V3.2 report."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stagerun.models.families.base import Family
from stagerun.models.side_loss import SideLoss
from stagerun.spec.job import Train

INDEXER = ".indexer."
"""Part of the name of each of the indexer's parameters."""


class IndexerLoss(SideLoss):
    def __init__(self, keys: Train, layers: int) -> None:
        super().__init__(keys.indexer_loss, keys.indexer_warmup_steps, keys.indexer_warmup_lr)
        self._layers = layers
        self._by_token: list[Tensor] = []

    @property
    def warms_up(self) -> bool:
        return bool(self.alone)

    def start_step(self, step: int) -> None:
        self.alone = INDEXER if step <= self.warmup_steps else None

    def add(self, metrics: Tensor) -> None:
        """Records the `metrics_by_token` of the next block of queries."""
        self._by_token.append(metrics)

    def forget(self) -> None:
        self._by_token = []

    def sums_of_last_layer(self, lengths: tuple[int, ...]) -> Tensor | None:
        parts, self._by_token = self._by_token, []
        return torch.cat(parts)[: sum(lengths)].sum(0) / self._layers if parts else None

    def metrics(self, sums: Tensor) -> dict[str, float]:
        loss, captured, choosing = sums.tolist()
        return {"indexer_loss": loss} | ({"indexer_share": captured / choosing} if choosing else {})


def metrics_by_token(scores: Tensor, attention: Tensor, seen: Tensor, selected: Tensor) -> Tensor:
    """`attention` has log-probabilities by query, head and entry. The other tensors have no head axis."""
    # Finite, since a query that sees no entry yet must give 0 and not NaN.
    hidden = torch.finfo(torch.float32).min
    target = attention.logsumexp(1).masked_fill(~seen, hidden).softmax(1) * seen
    guess = scores.masked_fill(~seen, hidden).log_softmax(1)
    divergence = (torch.xlogy(target, target) - target * guess).sum(1)
    chooses = (seen & ~selected).any(1)
    captured = (target * selected).sum(1) * chooses
    return torch.stack([divergence, captured, chooses], 1)


class IndexedFamily(Family):
    """An architecture whose attention has an indexer, and is replaced in order to run packed."""

    compiles = False
    packed_classes: ClassVar[dict[type, type]]
    """Our replacement for each of transformers' module classes."""
    attention_class: type

    def make_packed(self, model: nn.Module) -> None:
        for module in model.modules():
            module.__class__ = self.packed_classes.get(type(module), type(module))

    def side_losses(self, model: nn.Module, keys: Train, adapted: Collection[str] | None) -> list[SideLoss]:
        attentions: list[Any] = [it for it in model.modules() if isinstance(it, self.attention_class)]
        indexed = sum(bool(attention.indexer) for attention in attentions)
        trains = adapted is None or any(INDEXER in name for name in adapted)
        if not (indexed and trains and keys.indexer_loss):
            return []
        loss = IndexerLoss(keys, indexed)
        for attention in attentions:
            attention.loss = loss
        return [loss]
