"""What the tasks that learn from a chosen and a rejected reply have in common."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated

from pydantic import PositiveFloat

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import NOTICE, SAME_CONTENT, Section
from stagerun.tasks.base import Averaged, BuiltinTask, OwnRows, Rates, on_device_of

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.row_format import RowFormat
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
    """Column or template of the better reply, for dpo, orpo and reward. One named chosen needs no key."""
    rejected: Annotated[str | None, SAME_CONTENT] = None
    """The same for the worse reply."""


class BetaKeys(Section):
    beta: Annotated[PositiveFloat, NOTICE] = 0.1
    """For dpo, how near the model stays to the reference. For orpo, the weight of the odds ratio."""


class PreferenceTask(BuiltinTask):
    """Its batch is `Pairs`, and the step's loss is the mean over pairs."""

    metrics = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
    rates = Rates(full=1e-6, lora=1e-5, most_boost=10)
    own_rows = OwnRows("preference pairs", ("chosen", "rejected"))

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


def summed_logprobs(token_losses: Tensor, batch: Pairs) -> Tensor:
    """A row for each pair: the chosen side's, and the rejected. In fp64, since only differences count."""
    import torch

    counts = on_device_of(token_losses, batch.labels_of_documents)
    # Checking the counts would make the host wait for the GPU.
    return -torch.segment_reduce(token_losses.double(), "sum", lengths=counts, unsafe=True).view(-1, 2)


def label_counts(like: Tensor, batch: Pairs) -> Tensor:
    """In the shape of `summed_logprobs`."""
    return on_device_of(like, batch.labels_of_documents).view(-1, 2)


def reward_metrics(rewards: Tensor) -> dict[str, Averaged]:
    chosen, rejected = rewards.detach().unbind(1)
    totals = (chosen, rejected, chosen - rejected, chosen > rejected)
    return {name: Averaged(it.sum()) for name, it in zip(PreferenceTask.metrics, totals, strict=True)}
