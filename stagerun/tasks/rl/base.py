"""What the tasks that train on their own sampled completions have in common."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from stagerun.common.errors import JobError
from stagerun.spec.episodes import EPISODE_COUNTS
from stagerun.tasks.base import BuiltinTask, PromptSharing

if TYPE_CHECKING:
    from stagerun.data.row_format import RowFormat
    from stagerun.spec.job import Job
    from stagerun.spec.sampling import Sampling

_REFUSED = {
    "code.task": "It has a loss of its own.",
    "packing.": "Its packs are made of replies.",
    "capture.": "It would hold several replies for each row.",
    "data.group": "A row's replies are its group.",
    "data.fields": "Reward functions get every column.",
    "data.token_fields": "Reward functions get every column.",
    "data.streaming": "To read only the start of a large set, use data.limit.",
}
NEEDS_A_TEMPERATURE = (
    "This task learns from replies that differ, and at a temperature of 0 none do. Set infer.temperature=1."
)


class OnPolicyTask(BuiltinTask):
    """Its hooks derive from `RolloutHooks`."""

    head = "token losses"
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

    def with_largest_step(self, job: Job, longest_prompt: int) -> Job:
        from stagerun.tasks.rl.packing import with_largest_step

        return with_largest_step(job, longest_prompt)

    def evaluation_metrics(self) -> tuple[str, ...]:
        return (*self.metrics, *(EPISODE_COUNTS if self.episodes() else ()))

    def chunks_head(self) -> bool:
        return True

    def check(self, changed: Collection[str]) -> list[str]:
        job, keys = self.job, self.job.infer
        self.refuse(changed, _REFUSED)
        if keys.temperature == 0:
            raise JobError(NEEDS_A_TEMPERATURE)
        if keys.max_new_tokens >= job.data.micro_tokens:
            raise JobError(
                f"A pack of data.micro_tokens={job.data.micro_tokens} must hold a prompt and a reply of "
                f"infer.max_new_tokens={keys.max_new_tokens}. Raise the first, or lower the second."
            )
        return []

    def check_sampling(self, sampling: Sampling) -> None:
        if not sampling.temperature:
            raise JobError(f"The model's generation_config.json is greedy. {NEEDS_A_TEMPERATURE}")

    def unused(self) -> Mapping[str, str]:
        return {
            "model.lora.dropout": "Dropout is off, so that the model learns as it generated.",
            "infer.samples": f"{self.job.train.task} takes rl.samples.",
        }
