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
    document_logprobs,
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
    """Its batch is `Rollouts`. Its loss is TRL's default, a mean over the step's sampled tokens."""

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
        return RewardSpec(
            "rl.rewards", paths, weights, "rl", keys.answer, keys.regex, *limits
        ).with_environment(keys.environment)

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
            warnings.append(
                "train.epsilon is the optimizer's, and not TRL's range for clipping, rl.clip_low."
            )
        if keys.top_k == 1:
            warnings.append("With infer.top_k=1 all replies to a row are the same, so nothing is learnt.")
        return warnings

    def unused(self) -> Mapping[str, str]:
        found = {**super().unused(), "train.beta": "For grpo, what TRL calls beta is rl.kl."}
        if set(READ_ANSWERS).isdisjoint(paths := self.rewards().paths) and not any(":" in it for it in paths):
            found["rl.answer"] = "It needs final_number, exact_match or math_verify in rl.rewards."
        return found

    def weight(self, batch: Rollouts) -> float:
        return batch.label_count + batch.tokens_passed_over

    def loss(self, outputs: Tensor, batch: Rollouts) -> tuple[Tensor, Mapping[str, Any]]:
        keys, logprobs, advantages = self.job.rl, -outputs, on_device_of(outputs, batch.advantages_of_labels)
        if not batch.sampling_logprobs:
            batch.sampling_logprobs.append(logprobs.detach())
        changes, metrics = logprobs - batch.sampling_logprobs[0], {}
        if keys.updates == 1:
            loss = (advantages * outputs).sum()
        else:
            loss, metrics["clipped_share"] = self._clipped(changes, advantages, batch)
        if not keys.kl:
            return loss, metrics
        gaps = on_device_of(outputs, batch.token_fields[REFERENCE][batch.labelled]) - logprobs
        # The ratio accounts for the tokens' being sampled from the model that trains.
        kl = ((gaps.expm1() - gaps) * changes.exp()).sum()
        return loss + keys.kl * kl, metrics | {"kl": Averaged(kl.detach())}

    def _clipped(self, changes: Tensor, advantages: Tensor, batch: Rollouts) -> tuple[Tensor, Averaged]:
        """`changes` are those of the log-probabilities since the tokens were sampled."""
        keys = self.job.rl
        if keys.ratio == "sequence":
            counts = on_device_of(changes, batch.labels_of_documents)
            means = document_logprobs(-changes, batch).float() / counts
            changes = means.repeat_interleave(counts, output_size=len(changes))
        ratios = changes.exp()
        free, clipped = (
            ratios * advantages,
            ratios.clamp(1 - keys.clip_low, 1 + (keys.clip_high or keys.clip_low)) * advantages,
        )
        return -free.minimum(clipped).sum(), Averaged((clipped < free).sum())
