"""distill.on_policy=true: the teacher scores completions that the student samples (Agarwal et al., 2024)."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from stagerun.common.errors import JobError
from stagerun.spec.episodes import EpisodeKeys
from stagerun.tasks.base import REFERENCE, Averaged, Reference, on_device_of
from stagerun.tasks.distill.task import Distill, teacher_of
from stagerun.tasks.rl.base import OnPolicyTask

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.samples import Pack
    from stagerun.train.hooks import TrainHooks

_FOR_FIXED_ROWS = "It is for fixed rows. On policy, the teacher gives one number for each sampled token."


class OnPolicyDistill(OnPolicyTask):
    keys = Distill.keys
    borrowed_keys: ClassVar[tuple[str, ...]] = (
        "rl.prompts",
        "rl.samples",
        "rl.eval_temperature",
        "rl.keep_rollouts",
    )
    borrowed_keys += tuple(f"rl.{name}" for name in EpisodeKeys.model_fields)
    metrics = ("kl", "reply_tokens", "cut_off_share", "entropy")
    reference_key = Distill.reference_key

    def reference(self) -> Reference:
        return teacher_of(self, {})

    def hooks(self) -> type[TrainHooks]:
        from stagerun.tasks.distill.hooks import OnPolicyHooks

        return OnPolicyHooks

    def evaluation_metrics(self) -> tuple[str, ...]:
        return ("loss", *super().evaluation_metrics())

    def check(self, changed: Collection[str]) -> list[str]:
        self.refuse(changed, {"train.eval_metric": "Score the exported model with infer.rewards."})
        if not self.job.distill.teacher:
            raise JobError("distill.on_policy needs the teacher itself. Set distill.teacher.")
        return super().check(changed)

    def unused(self) -> Mapping[str, str]:
        found = {f"distill.{name}": _FOR_FIXED_ROWS for name in ("top_k", "label_weight", "teacher_pass")}
        return {**super().unused(), **found, "distill.temperature": "Both models take infer.temperature."}

    def loss(self, outputs: Tensor, batch: Pack) -> tuple[Tensor, Mapping[str, Any]]:
        """Its gradient is the policy gradient, and its value estimates KL(student, teacher)."""
        logprobs = -outputs
        advantages = on_device_of(outputs, batch.token_fields[REFERENCE][batch.labelled]) - logprobs.detach()
        loss = -(advantages * (logprobs - logprobs.detach()).exp()).sum()
        return loss, {"kl": Averaged(loss.detach())}
