"""train.task=distill on fixed rows (Hinton et al., 2015). `on_policy.py` has the other form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import split_list
from stagerun.tasks.base import Averaged, BuiltinTask, Objective, Reference
from stagerun.tasks.distill.keys import TrainKeys

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.samples import Pack

_AHEAD = "The teacher scores all the rows before training"
_REFUSED = {
    "code.task": "It has a loss of its own.",
    "data.streaming": f"{_AHEAD}. To read only the start of a large set, use data.limit.",
    **dict.fromkeys(
        ("packing.encoder", "packing.packer", "packing.batch_encoder"), f"{_AHEAD}, so they must not change."
    ),
}


class Distill(BuiltinTask):
    head = "token losses"
    keys = {"distill": TrainKeys}
    metrics = ("kl", "cross_entropy", "top1_agreement", "top_k_mass")
    reference_key = "distill.teacher"

    @classmethod
    def variant(cls, value_of: Callable[[str], Any]) -> type[BuiltinTask]:
        from stagerun.tasks.distill.on_policy import OnPolicyDistill

        return OnPolicyDistill if value_of("distill.on_policy") else cls

    def reference(self) -> Reference:
        return teacher_of(self, {"infer.task": "distill"})._replace(records=_soft_labels, unit="rows")

    def chunks_head(self) -> bool:
        return True

    def sums_token_losses(self) -> bool:
        return True

    def objective(self) -> Objective:
        from stagerun.tasks.distill.losses import student_losses

        keys = self.job.distill
        return functools.partial(student_losses, temperature=keys.temperature, label_weight=keys.label_weight)

    def loss(self, outputs: Tensor, batch: Pack) -> tuple[Tensor, Mapping[str, Any]]:
        loss, *totals = outputs.sum(0)
        return loss, {name: Averaged(it.detach()) for name, it in zip(self.metrics, totals, strict=True)}

    def check(self, changed: Collection[str]) -> list[str]:
        keys = self.job.distill
        self.refuse(changed, _REFUSED)
        if not (keys.teacher or keys.teacher_pass):
            raise JobError("distill needs a teacher. Set distill.teacher to its hub name or folder.")
        return []

    def check_inputs(self, sees: Callable[[str], bool]) -> None:
        from stagerun.tasks.distill.stored import check_passes

        check_passes(self.job, filter(sees, split_list(self.job.distill.teacher_pass)))

    def unused(self) -> Mapping[str, str]:
        names = () if self.job.distill.teacher else ("revision", "quantize", "pp")
        return {f"distill.{name}": "It needs distill.teacher." for name in names}


def teacher_of(task: BuiltinTask, more_keys: Mapping[str, Any]) -> Reference:
    """It takes none of the keys that change the student, or that lay the student out."""
    keys = task.job.distill
    own = {"model.revision": keys.revision, "model.quantize": keys.quantize, "data.chat_template": None}
    own |= {"model.new_tokens": None, "model.new_special_tokens": None, "parallel.shard": False}
    stages = keys.pp if task.job.model.self_check else 1
    return Reference(keys.teacher, name="teacher", keys=own | {"parallel.pp": stages} | dict(more_keys))


def _soft_labels(*args: Any) -> Any:
    from stagerun.tasks.distill.records import SoftLabels

    return SoftLabels(*args)
