"""Some rotary embeddings rescale with the sequence's length. In a pack, that is each document's own."""

from collections import defaultdict
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.common.transfer import integers_on
from stagerun.models.attention import current_decode_batch, own_and_whole_lengths


def scale_by_document(model: nn.Module) -> None:
    for module in _rescaling(model):
        module.register_forward_hook(_per_document, with_kwargs=True)


def switching_lengths(model: nn.Module) -> frozenset[int]:
    """The lengths at which LongRoPE changes its frequencies, which invalidates a row's cached keys."""
    return frozenset(length for it in _rescaling(model) for kind, length in _rules(it) if kind == "longrope")


def rescales(model: nn.Module, length: int) -> bool:
    """Whether a row of that length has other frequencies than a short one."""
    return any(steady < length for module in _rescaling(model) for _, steady in _rules(module))


def _rescaling(model: nn.Module) -> list[Any]:
    kinds = {module: str(getattr(module, "rope_type", "")) for module in model.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


def _rules(module: Any) -> list[tuple[str, int]]:
    """For each type of layer: the kind of scaling, and the length up to which it changes nothing."""
    parameters = module.config.rope_parameters
    by_layer_type = [it for it in parameters.values() if isinstance(it, dict)] or [parameters]
    longest = module.original_max_seq_len
    return [
        (it.get("rope_type", ""), min(longest, it.get("original_max_position_embeddings") or longest))
        for it in by_layer_type
    ]


def _per_document(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], usual: Any) -> Any:
    named = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    positions, (lengths, wholes), decode_batch = (
        named["position_ids"],
        own_and_whole_lengths(),
        current_decode_batch(),
    )
    totals = [chunk.total for chunk in decode_batch.chunks] if decode_batch else wholes
    rules, ends = _rules(module), np.cumsum(lengths)
    # Documents with the same frequencies share a call.
    groups = defaultdict(list)
    for number, total in enumerate(totals):
        scaling = [total > steady and (kind == "longrope" or total) for kind, steady in rules]
        groups[tuple(scaling)].append(number)
    tables = [torch.empty_like(table) for table in cast(tuple[Tensor, ...], usual)]
    for numbers in groups.values():
        own = np.concatenate([np.arange(ends[it] - lengths[it], ends[it]) for it in numbers])
        tokens = integers_on(positions.device, own)
        # The frequencies follow the largest position. Dynamic scaling also remembers it, until it sees a 0.
        last = torch.full_like(positions[..., :1], max(totals[it] for it in numbers) - 1)
        module.forward(**named | {"position_ids": torch.zeros_like(last)})
        parts = module.forward(**named | {"position_ids": torch.cat([positions[..., tokens], last], -1)})
        for table, part in zip(tables, parts, strict=True):
            table[..., tokens, :] = part[..., :-1, :]
    return tuple(tables)
