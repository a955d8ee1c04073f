"""What DeepSeek-V4 adds to the general route."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4Attention,
    DeepseekV4HashRouter,
    DeepseekV4HyperConnection,
)

from stagerun.models.classifier import wants_head
from stagerun.models.families.base import Family
from stagerun.models.families.deepseek_v4.attention import PackedAttention
from stagerun.models.families.deepseek_v4.streams import TokenwiseHyperConnection
from stagerun.models.families.indexer_loss import indexer_losses
from stagerun.models.side_loss import SideLoss
from stagerun.spec.job import Train

_OURS: dict[type, type] = {
    DeepseekV4Attention: PackedAttention,
    DeepseekV4HyperConnection: TokenwiseHyperConnection,
}


class DeepseekV4(Family):
    compiles = False

    def make_packed(self, model: nn.Module) -> None:
        for module in model.modules():
            module.__class__ = _OURS.get(type(module), type(module))

    def initialize(self, module: nn.Module) -> None:
        if isinstance(module, DeepseekV4HashRouter):
            module.tid2eid.copy_(_balanced_table(len(module.tid2eid), module.num_experts, module.top_k))

    def side_losses(self, model: nn.Module, keys: Train, adapted: Collection[str] | None) -> list[SideLoss]:
        return indexer_losses(
            [it for it in model.modules() if isinstance(it, PackedAttention)], keys, adapted
        )

    def stored_name(self, name: str, config: Any) -> str:
        # Only AutoModel opens such a classifier, and it would mistake the longer name for a kv_norm.
        return "norm.weight" if name == "model.norm.weight" and wants_head(config) else name

    def streams(self, config: Any) -> int:
        return config.hc_mult


def _balanced_table(tokens: int, experts: int, chosen: int) -> torch.Tensor:
    """Each run of `experts` tokens slides a window once round a newly shuffled ring of the experts."""
    rings = torch.rand(-(-tokens // experts), experts).argsort()
    windows = (torch.arange(experts)[:, None] + torch.arange(chosen)) % experts
    return rings[:, windows].flatten(0, 1)[:tokens]
