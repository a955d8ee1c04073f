"""train.task=dpo: direct preference optimization (Rafailov et al., 2023), and its variants."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import NOTICE
from stagerun.tasks.base import Reference, logprob_ratios
from stagerun.tasks.preference.base import (
    PairKeys,
    PreferenceTask,
    ReferenceKeys,
    check_reference,
    label_counts,
    reference_of,
    reward_metrics,
    summed_logprobs,
)

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.spec.job import Job
    from stagerun.tasks.preference.packing import Pairs


class DpoKeys(ReferenceKeys):
    dpo_loss: Annotated[Literal["sigmoid", "ipo", "robust"], NOTICE] = "sigmoid"
    """sigmoid is plain DPO. robust is TRL's, which corrects for train.label_smoothing's share of swaps."""
    label_smoothing: Annotated[float, NOTICE] = Field(default=0.0, ge=0, lt=0.5)
    """For dpo: the share of pairs whose sides are taken to be the wrong way round."""
    sft_weight: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """For dpo: the weight of an added fine-tuning loss on the chosen sides."""


class Dpo(PreferenceTask):
    head = "token losses"
    keys = {"data": PairKeys, "train": DpoKeys}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._chosen_labels_per_pair = 1.0

    def check(self, changed: Collection[str]) -> list[str]:
        keys = self.job.train
        check_reference(self.job)
        if keys.dpo_loss == "ipo" and keys.label_smoothing:
            raise JobError("IPO has no label smoothing. Remove train.label_smoothing, or train.dpo_loss.")
        return super().check(changed)

    def reference(self) -> Reference:
        return reference_of(self.job)._replace(documents=2, unit="pairs")

    def survey(self, batches: Iterable[Pairs]) -> None:
        if self.job.train.sft_weight:
            counts = [(it.labels_of_documents[::2].sum(), it.label_count) for it in batches]
            labels, pairs = np.sum(counts, 0)
            self._chosen_labels_per_pair = float(labels / pairs)

    def loss(self, outputs: Tensor, batch: Pairs) -> tuple[Tensor, Mapping[str, Any]]:
        from torch.nn.functional import logsigmoid

        keys = self.job.train
        ratios = logprob_ratios(outputs, batch).view(-1, 2)
        margins, swapped = keys.beta * (ratios[:, 0] - ratios[:, 1]), keys.label_smoothing
        if keys.dpo_loss == "ipo":
            means = ratios / label_counts(outputs, batch)
            losses = (means[:, 0] - means[:, 1] - 1 / (2 * keys.beta)) ** 2
        elif keys.dpo_loss == "robust":
            losses = (swapped * logsigmoid(-margins) - (1 - swapped) * logsigmoid(margins)) / (
                1 - 2 * swapped
            )
        else:
            losses = -swapped * logsigmoid(-margins) - (1 - swapped) * logsigmoid(margins)
        loss = losses.sum()
        if keys.sft_weight:
            # Once divided by the step's pairs, this is the mean over the step's chosen tokens.
            chosen = summed_logprobs(outputs, batch)[:, 0].sum()
            loss = loss - keys.sft_weight * chosen / self._chosen_labels_per_pair
        return loss.float(), reward_metrics(keys.beta * ratios)
