"""train.task=orpo: fine-tuning with an odds ratio between the sides (Hong et al., 2024)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stagerun.tasks.base import Rates
from stagerun.tasks.preference.base import (
    BetaKeys,
    PairKeys,
    PreferenceTask,
    label_counts,
    reward_metrics,
    summed_logprobs,
)

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.tasks.preference.packing import Pairs

# A side that the model is sure of would have infinite odds.
_MOST_LOGPROB = -1e-10


class Orpo(PreferenceTask):
    head = "token losses"
    keys = {"data": PairKeys, "train": BetaKeys}
    # Most of its loss is plain fine-tuning, so it needs more than DPO does.
    rates = Rates(full=8e-6, lora=8e-5, most_boost=2)

    def loss(self, outputs: Tensor, batch: Pairs) -> tuple[Tensor, Mapping[str, Any]]:
        from torch.nn.functional import logsigmoid

        beta, means = self.job.train.beta, summed_logprobs(outputs, batch) / label_counts(outputs, batch)
        log_odds = means - (-means.clamp(max=_MOST_LOGPROB).expm1()).log()
        losses = -means[:, 0] - beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return losses.sum().float(), reward_metrics(beta * means)
