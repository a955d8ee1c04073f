"""What the tasks that learn from a chosen and a rejected reply have in common."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PositiveFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import NAMES_INPUTS, NOTICE, SAME_CONTENT, Section
from stagerun.tasks.base import (
    Averaged,
    BuiltinTask,
    OwnRows,
    PromptSharing,
    Rates,
    Reference,
    document_logprobs,
    on_device_of,
)

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.row_format import RowFormat
    from stagerun.spec.job import Job
    from stagerun.tasks.preference.packing import Pairs

_NOT_FOR_PAIRS = (
    "data.text",
    "data.completion",
    "data.messages",
    "data.tokens",
    "data.token_fields",
    "packing.encoder",
    "packing.packer",
    "packing.batch_encoder",
)


class PairKeys(Section):
    chosen: Annotated[str | None, SAME_CONTENT] = None
    """The column or template of a preference pair's better completion. One named chosen needs no key."""
    rejected: Annotated[str | None, SAME_CONTENT] = None
    """The same for the worse completion."""


class BetaKeys(Section):
    beta: Annotated[PositiveFloat, NOTICE] = 0.1
    """For dpo and kto, how near the model stays to the reference. For orpo, the weight of the odds ratio."""


class ReferenceKeys(BetaKeys):
    reference: Annotated[str | None, SAME_CONTENT, NAMES_INPUTS] = None
    """For dpo and kto: hub name or folder of the reference model. Default: the model as the run starts."""


class PreferenceTask(BuiltinTask):
    """Its batch is `Pairs`, and the step's loss is the mean over pairs."""

    metrics = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
    rates = Rates(full=1e-6, lora=1e-5, most_boost=10)
    own_rows = OwnRows("preference pairs", ("chosen", "rejected"))
    uses_dropout = False
    prompt_sharing = PromptSharing(
        "Each pair's prompt is computed once.", "Each pair's prompt is computed twice."
    )

    def row_format(self) -> RowFormat:
        from stagerun.tasks.preference.row_format import PairFormat

        return PairFormat(self)

    def chunks_head(self) -> bool:
        return True

    def check(self, changed: Collection[str]) -> list[str]:
        task = self.job.train.task
        for key in (key for key in changed if key in _NOT_FOR_PAIRS):
            raise JobError(
                f"{key} does not go with train.task={task}, whose rows are pairs. Their columns are named by "
                "data.prompt, data.chosen and data.rejected."
            )
        return []

    def unused(self) -> Mapping[str, str]:
        return {"model.lora.dropout": "Dropout is off where two replies are compared."}


def reference_of(job: Job) -> Reference:
    """For a task with `ReferenceKeys`. A stream's rows are not known ahead."""
    return Reference(job.train.reference, None if job.data.streaming else _summed_logprobs)


def _summed_logprobs(*args: Any) -> Any:
    from stagerun.tasks.preference.records import SummedLogprobs

    return SummedLogprobs(*args)


def check_reference(job: Job) -> None:
    task, other = job.train.task, job.train.reference
    if job.code.task:
        raise JobError("code.task gets no reference's log-probabilities. For pairs, set train.task=orpo.")
    if job.model.init == "random" and not other:
        raise JobError(f"{task} needs stored weights as its reference. Set train.reference, or model.init.")
    if job.data.streaming and other:
        raise JobError(
            "train.reference scores all rows before training, and those of a stream are not known by then. "
            "Remove it, or unset data.streaming."
        )


def summed_logprobs(token_losses: Tensor, batch: Pairs) -> Tensor:
    """A row for each pair: the chosen side's, and the rejected side's."""
    return document_logprobs(token_losses, batch).view(-1, 2)


def label_counts(like: Tensor, batch: Pairs) -> Tensor:
    """In the shape of `summed_logprobs`."""
    return on_device_of(like, batch.labels_of_documents).view(-1, 2)


def reward_metrics(rewards: Tensor) -> dict[str, Averaged]:
    chosen, rejected = rewards.detach().unbind(1)
    totals = (chosen, rejected, chosen - rejected, chosen > rejected)
    return {name: Averaged(it.sum()) for name, it in zip(PreferenceTask.metrics, totals, strict=True)}
