"""train.task=reward: a head with one output, which learns to score the chosen side higher."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stagerun.tasks.preference import PairKeys, PreferenceTask, reward_metrics

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.pairs import Pairs


class Reward(PreferenceTask):
    head = "classifier"
    keys = {"data": PairKeys}

    def loss(self, outputs: Tensor, batch: Pairs) -> tuple[Tensor, Mapping[str, Any]]:
        from torch.nn.functional import logsigmoid

        rewards = outputs.view(-1, 2)
        return -logsigmoid(rewards[:, 0] - rewards[:, 1]).sum(), reward_metrics(rewards)
