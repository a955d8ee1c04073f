"""Some rotary embeddings rescale with the sequence's length. In a pack, that is each document's own."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from stagerun.models.attention import document_lengths


def scale_by_document(model: nn.Module) -> None:
    for module in filter(_rescales, model.modules()):
        module.register_forward_hook(_per_document, with_kwargs=True)


def steady_length(model: nn.Module) -> float:
    """Up to this length, a longer sequence leaves the earlier tokens' keys as they were."""
    lengths = [
        module.config.rope_parameters.get("original_max_position_embeddings", module.original_max_seq_len)
        for module in cast(list[Any], list(filter(_rescales, model.modules())))
    ]
    return min(lengths, default=float("inf"))


def _rescales(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))
    return "dynamic" in kinds or "longrope" in kinds


def _per_document(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any
) -> tuple[Tensor, ...]:
    named = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    tables = []
    for positions in named["position_ids"].split(document_lengths(), -1):
        # Dynamic scaling remembers the longest sequence so far, until a short one resets it.
        module.forward(**named | {"position_ids": positions[..., :1]})
        tables.append(module.forward(**named | {"position_ids": positions}))
    return tuple(torch.cat(parts, -2) for parts in zip(*tables, strict=True))
