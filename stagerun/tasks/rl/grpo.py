"""train.task=grpo: group relative policy optimization (Shao et al., 2024)."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import split_list
from stagerun.spec.rewards import HOW_TO_NAME, READ_ANSWERS, RewardSpec
from stagerun.tasks.base import (
    REFERENCE,
    Averaged,
    Rates,
    Reference,
    on_device_of,
)
from stagerun.tasks.rl.base import OnPolicyTask
from stagerun.tasks.rl.keys import RlKeys

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.tasks.rl.packing import Rollouts
    from stagerun.train.hooks import TrainHooks

_MOST_LIKELY_EPSILON = 0.01
# Where advantages are not divided, the square of a gradient must stay finite in fp32.
_LARGEST_UNDIVIDED = 1e12


class Grpo(OnPolicyTask):
    """Its batch is `Rollouts`. Each step's completions are learnt from once, so there is no ratio to clip."""

    keys = {"rl": RlKeys}
    metrics = ("reward", "reply_tokens", "cut_off_share", "entropy")
    metric_prefixes = ("reward_", "logged_")
    headline_metric = "reward"
    rates = Rates(full=1e-6, lora=1e-5)

    def reference(self) -> Reference | None:
        return Reference() if self.job.rl.kl else None

    def hooks(self) -> type[TrainHooks]:
        from stagerun.tasks.rl.hooks import GrpoHooks

        return GrpoHooks

    def rewards(self) -> RewardSpec:
        keys = self.job.rl
        paths = split_list(keys.rewards)
        weights = list(map(float, split_list(keys.weights))) or [1.0] * len(paths)
        limits = keys.reward_seconds, "rl.reward_seconds", None if keys.divide_by_std else _LARGEST_UNDIVIDED
        return RewardSpec("rl.rewards", paths, weights, "rl", keys.answer, keys.regex, *limits)

    def check(self, changed: Collection[str]) -> list[str]:
        job, keys = self.job, self.job.infer
        self.refuse(
            changed,
            {"train.eval_metric": "Add the function to rl.rewards, with a weight of 0 in rl.weights."},
        )
        super().check(changed)
        if job.rl.samples < 2:
            raise JobError("grpo compares the completions of a row, so rl.samples must be at least 2.")
        if not self.rewards().paths:
            raise JobError(f"grpo needs rl.rewards: {HOW_TO_NAME}.")
        self.rewards().check()
        warnings = []
        if "train.epsilon" in changed and job.train.epsilon > _MOST_LIKELY_EPSILON:
            warnings.append("train.epsilon is the optimizer's, and not TRL's range for clipping.")
        if keys.top_k == 1:
            warnings.append("With infer.top_k=1 all replies to a row are the same, so nothing is learnt.")
        return warnings

    def unused(self) -> Mapping[str, str]:
        found = {**super().unused(), "train.beta": "For grpo, what TRL calls beta is rl.kl."}
        if set(READ_ANSWERS).isdisjoint(self.rewards().paths):
            found["rl.answer"] = "It needs final_number or exact_match in rl.rewards."
        return found

    def weight(self, batch: Rollouts) -> float:
        return batch.label_count + batch.tokens_passed_over

    def loss(self, outputs: Tensor, batch: Rollouts) -> tuple[Tensor, Mapping[str, Any]]:
        loss = (on_device_of(outputs, batch.advantages_of_labels) * outputs).sum()
        if not self.job.rl.kl:
            return loss, {}
        logprobs = -outputs
        gaps = on_device_of(outputs, batch.token_fields[REFERENCE][batch.labelled]) - logprobs
        divergences = gaps.expm1() - gaps
        # The ratio is 1. Its gradient accounts for the tokens' being sampled from the model that trains.
        ratios = (logprobs - logprobs.detach()).exp()
        kl = (divergences * ratios).sum()
        return loss + self.job.rl.kl * kl, {"kl": Averaged(kl.detach())}
