"""train.task=reward: a head with one output, which learns to score the chosen side higher."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stagerun.tasks.base import Rates, on_device_of
from stagerun.tasks.preference.base import PairKeys, PreferenceTask, reward_metrics

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.tasks.preference.packing import Pairs


class Reward(PreferenceTask):
    head = "classifier"
    keys = {"data": PairKeys}
    rates = Rates(full=1e-5, lora=1e-4, most_boost=10)
    output_name = "reward"

    def optional_fields(self) -> list[str]:
        return ["margin"]

    def loss(self, outputs: Tensor, batch: Pairs) -> tuple[Tensor, Mapping[str, Any]]:
        from torch.nn.functional import logsigmoid

        rewards = outputs.view(-1, 2)
        leads = rewards[:, 0] - rewards[:, 1]
        if "margin" in batch.fields:
            leads = leads - on_device_of(outputs, batch.fields["margin"][::2])
        return -logsigmoid(leads).sum(), reward_metrics(rewards)
