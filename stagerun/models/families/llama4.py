"""Llama 4: experts that see only their own tokens, and attention temperatures for each document."""

import functools
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextAttention, Llama4TextMoe

from stagerun.common.transfer import integers_on
from stagerun.models.attention import own_positions
from stagerun.models.experts import stacked as experts
from stagerun.models.families.base import Family
from stagerun.models.quantization.packed import PackedWeight
from stagerun.models.quantization.stored import (
    StoredWeight,
    Tensors,
    UnlikeParts,
    joined,
    require_matrices,
    stacked,
)

_ONE_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Llama4(Family):
    def restacked(self, tensors: Tensors) -> Tensors:
        """Its quantized checkpoints have a linear layer for each expert."""
        layers: dict[str, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        restacked = {}
        for key, stored in tensors.items():
            if (found := _ONE_EXPERT.fullmatch(key)) and isinstance(stored, StoredWeight):
                layers[found[1]][int(found[2])][found[3]] = stored
            else:
                restacked[key] = stored
        for module, own in layers.items():
            for leaf, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                name, read = f"{module}.{leaf}", functools.partial(_stack, own, parts)
                restacked[name] = StoredWeight(name, read, read_some=read)
        return restacked

    def make_sparse(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, Llama4TextMoe):
                module.__class__ = _SparseMoe
                vars(module.experts).update(has_gate=True, has_bias=False)
                module.experts._apply_gate = functools.partial(_gated, module.experts.act_fn)
                experts.take_over(module.experts)

    def make_packed(self, model: nn.Module) -> None:
        for module in model.modules():
            if (
                isinstance(module, Llama4TextAttention)
                and module.attn_temperature_tuning
                and not module.use_rope
            ):
                module.__class__ = _PackedAttention


def _stack(
    stored: dict[int, dict[str, StoredWeight]],
    parts: tuple[str, ...],
    experts: slice = slice(None),
    count: int | None = None,
) -> PackedWeight:
    require_matrices(len(stored), count)
    numbers = range(len(stored))[experts]
    matrices = (joined([stored[number][part].packed() for part in parts]) for number in numbers)
    try:
        return stacked(matrices, len(numbers)).transposed()
    except UnlikeParts:
        raise ValueError("its experts are quantized in different ways") from None


def _gated(activation: nn.Module, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


class _SparseMoe(Llama4TextMoe):
    """transformers gives every token to every expert, and scales most of them by zero."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(rows)
        chosen = logits.topk(self.top_k).indices
        return self.shared_expert(rows) + self.experts(rows, chosen, scores.gather(1, chosen)), logits


class _PackedAttention(Llama4TextAttention):
    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        return super().forward(hidden_states, **kwargs | {"cache": _Offsets(_offsets(hidden_states.device))})


class _Offsets:
    """A fake cache. Llama 4 adds the cache's length to a token's index to get its position."""

    def __init__(self, offsets: Tensor) -> None:
        self._offsets = offsets

    def get_seq_length(self, _: int) -> Tensor:
        return self._offsets

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


@torch.compiler.disable
def _offsets(device: torch.device) -> Tensor:
    positions = own_positions()
    return integers_on(device, positions - np.arange(len(positions)))
