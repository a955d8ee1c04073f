"""train.task=dpo: direct preference optimization (Rafailov et al., 2023), and its variants."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import NOTICE, SAME_CONTENT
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

    from stagerun.spec.job import Job
    from stagerun.tasks.preference.packing import Pairs


class DpoKeys(BetaKeys):
    dpo_loss: Annotated[Literal["sigmoid", "ipo", "robust"], NOTICE] = "sigmoid"
    """sigmoid is plain DPO. robust is TRL's, which corrects for train.label_smoothing's share of swaps."""
    label_smoothing: Annotated[float, NOTICE] = Field(default=0.0, ge=0, lt=0.5)
    """For dpo: the share of pairs whose sides are taken to be the wrong way round."""
    sft_weight: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """For dpo: the weight of an added fine-tuning loss on the chosen sides."""
    reference: Annotated[str | None, SAME_CONTENT] = None
    """For dpo: hub name or folder of the reference model. Default: the model as the run starts."""


class Dpo(PreferenceTask):
    head = "token losses"
    keys = {"data": PairKeys, "train": DpoKeys}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.reference: dict[bytes, tuple[float, float]] = {}
        """The reference's log-probabilities of both sides, by the pair's digest. The workers fill it."""
        self._chosen_labels_per_pair = 1.0

    def check(self, changed: Collection[str]) -> list[str]:
        job, keys = self.job, self.job.train
        if job.code.task:
            raise JobError("code.task gets no reference's log-probabilities. For pairs, set train.task=orpo.")
        if job.model.init == "random" and not keys.reference:
            raise JobError("dpo needs stored weights as its reference. Set train.reference, or model.init.")
        if keys.dpo_loss == "ipo" and keys.label_smoothing:
            raise JobError("IPO has no label smoothing. Remove train.label_smoothing, or train.dpo_loss.")
        if job.data.streaming and not self.switches_adapter_off():
            raise JobError(
                "On a stream, dpo's reference is the model with its adapter off. So it needs a new adapter "
                "(model.lora.rank), and no train.reference, model.unfreeze or new tokens. "
                "Or unset data.streaming."
            )
        return super().check(changed)

    def switches_adapter_off(self) -> bool:
        """Whether the keys let that stand for the reference."""
        model = self.job.model
        others = self.job.train.reference or model.unfreeze or model.new_tokens or model.new_special_tokens
        return bool(model.lora.rank and not others)

    def compares_with_the_start(self) -> bool:
        return not self.job.train.reference

    def survey(self, batches: Iterable[Pairs]) -> None:
        if self.job.train.sft_weight:
            counts = [(it.labels_of_documents[::2].sum(), it.label_count) for it in batches]
            labels, pairs = np.sum(counts, 0)
            self._chosen_labels_per_pair = float(labels / pairs)

    def loss(self, outputs: Tensor, batch: Pairs) -> tuple[Tensor, Mapping[str, Any]]:
        import torch
        from torch.nn.functional import logsigmoid

        keys, logprobs = self.job.train, summed_logprobs(outputs, batch)
        reference = torch.tensor([self.reference[digest] for digest in batch.digests], dtype=torch.float64)
        ratios = logprobs - reference.to(outputs.device, non_blocking=True)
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
        # Once divided by the step's pairs, this is the mean over the step's chosen tokens.
        fine_tuning = -logprobs[:, 0].sum() / self._chosen_labels_per_pair
        return (losses.sum() + keys.sft_weight * fine_tuning).float(), reward_metrics(keys.beta * ratios)
