"""What an adapter adds to the embedding and the head: some tokens' rows that train, or LoRA's matrices.

Hooks change the modules' outputs, so the tables stay frozen, and no gradient of their size is built.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS = "token_rows"


def attach_rows(module: Any, tokens: Sequence[int], rows: nn.Parameter) -> None:
    module.register_parameter(ROWS, rows)
    ids = torch.tensor(tokens, device=rows.device)
    if isinstance(module, nn.Embedding):
        places = torch.full((module.num_embeddings,), -1, device=rows.device)
        places[ids] = torch.arange(len(ids), device=rows.device)
        module.register_buffer("places_of_rows", places, persistent=False)
        module.register_forward_hook(_look_rows_up)
    else:
        module.register_buffer("tokens_of_rows", ids, persistent=False)
        module.register_forward_hook(_multiply_by_rows)


def attach_matrices(module: Any, a: Tensor, b: Tensor, scaling: float, dropout: float) -> None:
    module.lora_A, module.lora_B = nn.Parameter(a), nn.Parameter(b)
    module.register_forward_hook(functools.partial(_add_product, scaling, dropout))


def _look_rows_up(module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    places = module.places_of_rows[args[0]]
    rows = _scaled(module, F.embedding(places.clamp(min=0), getattr(module, ROWS)))
    return torch.where(places[..., None] < 0, output, rows.to(output.dtype))


def _multiply_by_rows(module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    tokens = module.tokens_of_rows
    bias = None if module.bias is None else module.bias[tokens]
    return output.index_copy(-1, tokens, F.linear(args[0], getattr(module, ROWS), bias))


def _add_product(
    scaling: float, dropout: float, module: Any, args: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    a, b = module.lora_A, module.lora_B
    if isinstance(module, nn.Embedding):
        inner = _scaled(module, F.embedding(args[0], a.T))
    else:
        inner = F.linear(F.dropout(args[0], dropout, module.training), a)
    return output + F.linear(inner * scaling, b)


def _scaled(embedding: Any, rows: Tensor) -> Tensor:
    """Some tables, such as Gemma's, scale what they look up."""
    scale = getattr(embedding, "embed_scale", 1)
    return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)
