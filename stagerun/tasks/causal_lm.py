"""train.task=causal_lm: predict each labelled token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagerun.spec.episodes import EpisodeKeys
from stagerun.tasks.base import BuiltinTask

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.samples import Pack


class CausalLM(BuiltinTask):
    head = "token losses"
    keys = {"rl": EpisodeKeys}

    def chunks_head(self) -> bool:
        return self.sums_token_losses()

    def sums_token_losses(self) -> bool:
        # A subclass may bring a loss that is no plain sum.
        return type(self).loss is CausalLM.loss

    def loss(self, outputs: Tensor, batch: Pack) -> Tensor:
        return outputs.sum()
