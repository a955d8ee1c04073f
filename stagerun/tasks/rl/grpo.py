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
    BuiltinTask,
    PromptSharing,
    Rates,
    Reference,
    on_device_of,
)
from stagerun.tasks.rl.keys import RlKeys

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.row_format import RowFormat
    from stagerun.spec.job import Job
    from stagerun.spec.sampling import Sampling
    from stagerun.tasks.rl.packing import Rollouts
    from stagerun.train.hooks import TrainHooks

_REFUSED = {
    "code.task": "It has a loss of its own.",
    "packing.": "Its packs are made of replies.",
    "capture.": "It would hold several replies for each row.",
    "data.group": "A row's replies are its group.",
    "data.fields": "Reward functions get every column.",
    "data.token_fields": "Reward functions get every column.",
    "data.streaming": "To read only the start of a large set, use data.limit.",
    "train.eval_metric": "Add the function to rl.rewards, with a weight of 0 in rl.weights.",
}
_MOST_LIKELY_EPSILON = 0.01
# Where advantages are not divided, the square of a gradient must stay finite in fp32.
_LARGEST_UNDIVIDED = 1e12
NEEDS_A_TEMPERATURE = (
    "grpo learns from replies that differ, and at a temperature of 0 none do. Set infer.temperature=1."
)


class Grpo(BuiltinTask):
    """Its batch is `Rollouts`. Each step's completions are learnt from once, so there is no ratio to clip."""

    head = "token losses"
    keys = {"rl": RlKeys}
    metrics = ("reward", "reply_tokens", "cut_off_share", "entropy")
    metric_prefixes = ("reward_", "logged_")
    headline_metric = "reward"
    rates = Rates(full=1e-6, lora=1e-5)
    default_temperature = 1.0
    uses_dropout = False
    on_policy = True
    prompt_sharing = PromptSharing(
        "In training, a prompt is computed once for its group.",
        "In training, a prompt is computed for each reply.",
    )

    def row_format(self) -> RowFormat:
        from stagerun.tasks.rl.prompts import RolloutPromptFormat

        return RolloutPromptFormat(self)

    def reference(self) -> Reference | None:
        return Reference(ahead=False) if self.job.rl.kl else None

    def hooks(self) -> type[TrainHooks]:
        from stagerun.tasks.rl.hooks import GrpoHooks

        return GrpoHooks

    def with_largest_step(self, job: Job, longest_prompt: int) -> Job:
        from stagerun.tasks.rl.packing import with_largest_step

        return with_largest_step(job, longest_prompt)

    def rewards(self) -> RewardSpec:
        keys = self.job.rl
        paths = split_list(keys.rewards)
        weights = list(map(float, split_list(keys.weights))) or [1.0] * len(paths)
        limits = keys.reward_seconds, "rl.reward_seconds", None if keys.divide_by_std else _LARGEST_UNDIVIDED
        return RewardSpec("rl.rewards", paths, weights, "rl", keys.answer, keys.regex, *limits)

    def chunks_head(self) -> bool:
        return True

    def check(self, changed: Collection[str]) -> list[str]:
        job, keys = self.job, self.job.infer
        for key in changed:
            for start, why in _REFUSED.items():
                if key.startswith(start):
                    raise JobError(f"{key} does not go with train.task=grpo. {why}")
        if keys.temperature == 0:
            raise JobError(NEEDS_A_TEMPERATURE)
        if keys.max_new_tokens >= job.data.micro_tokens:
            raise JobError(
                f"A pack of data.micro_tokens={job.data.micro_tokens} must hold a prompt and a reply of "
                f"infer.max_new_tokens={keys.max_new_tokens}. Raise the first, or lower the second."
            )
        if not self.rewards().paths:
            raise JobError(f"grpo needs rl.rewards: {HOW_TO_NAME}.")
        self.rewards().check()
        warnings = []
        if "train.epsilon" in changed and job.train.epsilon > _MOST_LIKELY_EPSILON:
            warnings.append("train.epsilon is the optimizer's, and not TRL's range for clipping.")
        if keys.top_k == 1:
            warnings.append("With infer.top_k=1 all replies to a row are the same, so nothing is learnt.")
        return warnings

    def check_sampling(self, sampling: Sampling) -> None:
        if not sampling.temperature:
            raise JobError(f"The model's generation_config.json is greedy. {NEEDS_A_TEMPERATURE}")

    def unused(self) -> Mapping[str, str]:
        found = {
            "model.lora.dropout": "Dropout is off, so that the model learns as it generated.",
            "infer.samples": "grpo takes rl.samples.",
            "train.beta": "For grpo, what TRL calls beta is rl.kl.",
        }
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
