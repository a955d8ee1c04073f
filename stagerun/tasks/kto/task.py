"""train.task=kto: Kahneman-Tversky optimization (Ethayarajh et al., 2024)."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PositiveFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import NOTICE
from stagerun.tasks.base import Averaged, BuiltinTask, Reference, logprob_ratios, on_device_of
from stagerun.tasks.classify import LabelKeys
from stagerun.tasks.preference.base import (
    PairKeys,
    PreferenceTask,
    ReferenceKeys,
    check_reference,
    reference_of,
)

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.row_format import RowFormat
    from stagerun.data.samples import Pack
    from stagerun.train.hooks import TrainHooks

DESIRABLE, KL = "desirable", "kl"
"""Fields of a pack: each completion's label as 1 or 0, and the step's estimate of the KL divergence."""
_REFUSED = ("data.fields", "data.token_fields", "packing.encoder", "packing.packer", "packing.batch_encoder")


class KtoDataKeys(PairKeys, LabelKeys):
    pass


class KtoKeys(ReferenceKeys):
    desirable_weight: Annotated[PositiveFloat, NOTICE] = 1.0
    """For kto: the weight of a desirable completion's loss. Raise it if those are the fewer."""
    undesirable_weight: Annotated[PositiveFloat, NOTICE] = 1.0
    """For kto: the same for an undesirable completion."""


class Kto(BuiltinTask):
    head = "token losses"
    keys = {"data": KtoDataKeys, "train": KtoKeys}
    metrics = ("kl", "reward_chosen", "reward_rejected", "reward_margin")
    rates = PreferenceTask.rates
    own_rows = PreferenceTask.own_rows
    reads_ratings = True
    uses_dropout = False

    def row_format(self) -> RowFormat:
        from stagerun.tasks.kto.rows import KtoFormat

        return KtoFormat(self)

    def reference(self) -> Reference:
        return reference_of(self.job)._replace(unit="matched and mismatched completions")

    def hooks(self) -> type[TrainHooks]:
        from stagerun.tasks.kto.hooks import KtoHooks

        return KtoHooks

    def chunks_head(self) -> bool:
        return True

    def check(self, changed: Collection[str]) -> list[str]:
        check_reference(self.job)
        for key in (key for key in changed if key in _REFUSED):
            raise JobError(f"{key} does not go with train.task=kto, which also runs rows of its own making.")
        return []

    def weight(self, batch: Pack) -> float:
        return len(batch.lengths)

    def loss(self, outputs: Tensor, batch: Pack) -> tuple[Tensor, Mapping[str, Any]]:
        import torch

        keys, kl = self.job.train, float(batch.fields[KL][0])
        is_desirable = on_device_of(outputs, batch.fields[DESIRABLE]).bool()
        rewards = keys.beta * logprob_ratios(outputs, batch)
        gains = rewards - keys.beta * kl
        losses = torch.where(
            is_desirable,
            keys.desirable_weight * (-gains).sigmoid(),
            keys.undesirable_weight * gains.sigmoid(),
        )
        metrics = {"kl": Averaged(torch.tensor(kl * len(rewards)))}
        for name, chosen in (("reward_chosen", is_desirable), ("reward_rejected", ~is_desirable)):
            metrics[name] = Averaged((rewards.detach() * chosen).sum(), chosen.sum())
        return losses.sum().float(), metrics

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if metrics.keys() >= {"reward_chosen", "reward_rejected"}:
            return {"reward_margin": metrics["reward_chosen"] - metrics["reward_rejected"]}
        return {}
