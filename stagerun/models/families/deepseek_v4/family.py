"""What DeepSeek-V4 adds to the general route."""

from typing import Any, ClassVar

import torch
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4Attention,
    DeepseekV4HashRouter,
    DeepseekV4HyperConnection,
)

from stagerun.models.classifier import wants_head
from stagerun.models.families.deepseek_v4.attention import PackedAttention
from stagerun.models.families.deepseek_v4.streams import TokenwiseHyperConnection
from stagerun.models.families.indexer_loss import IndexedFamily


class DeepseekV4(IndexedFamily):
    packed_classes: ClassVar[dict[type, type]] = {
        DeepseekV4Attention: PackedAttention,
        DeepseekV4HyperConnection: TokenwiseHyperConnection,
    }
    attention_class = PackedAttention

    def initialize(self, module: nn.Module) -> None:
        if isinstance(module, DeepseekV4HashRouter):
            module.tid2eid.copy_(_balanced_table(len(module.tid2eid), module.num_experts, module.top_k))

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
