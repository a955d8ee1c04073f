"""Caches the latent of multi-head latent attention (MLA), as in DeepSeek-V3, and not each head's keys.

Expanding a latent into keys and values is linear. So the queries can be multiplied by the keys' matrix
instead, and attention's output by the values' matrix. All heads then attend to the latent itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.kv_cache import DecodeBatch


class Absorbed:
    """Takes the place of the `expand_kv` method of transformers' attention modules."""

    def __init__(self, module: Any, current_batch: Callable[[], DecodeBatch | None]) -> None:
        self._expand, self._current_batch = module.expand_kv, current_batch
        self._matrices: list[Tensor] = []
        """For the keys and the values, as heads by the latent's width by a head's width."""

    def __call__(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or not (batch := self._current_batch()):
            return self._expand(latent, rotated)
        batch.cache.forbids_compiling = True
        # A trial cache has no blocks. The engine runs one each time it starts, and the weights may be new.
        if not (self._matrices and batch.cache.blocks):
            self._measure(latent, rotated)
        return torch.cat([latent, rotated], -1), latent

    def attend(self, query: Tensor, kernel: Callable[[Tensor], Tensor]) -> Tensor:
        """`kernel` attends to the cache. Its output has tokens before heads."""
        to_keys, to_values = self._matrices
        plain, rotated = query.tensor_split([to_keys.shape[2]], -1)
        output = kernel(torch.cat([plain @ to_keys.mT, rotated], -1))
        return (output.transpose(1, 2) @ to_values).transpose(1, 2)

    def _measure(self, latent: Tensor, rotated: Tensor) -> None:
        """Expanding the identity gives the matrices, with any quantization or adapter in them."""
        width, rotated_width = latent.shape[3], rotated.shape[3]
        identity = torch.eye(width, dtype=latent.dtype, device=latent.device)[None, None]
        keys, values = self._expand(identity, rotated.new_zeros(1, 1, width, rotated_width))
        found = [keys[0, :, :, : keys.shape[3] - rotated_width], values[0]]
        # They stay in place, since CUDA graphs hold their addresses.
        self._matrices = self._matrices or [it.new_empty(it.shape) for it in found]
        for kept, new in zip(self._matrices, found, strict=True):
            kept.copy_(new)


def has_latents(model: nn.Module) -> bool:
    return any(hasattr(module, "expand_kv") for module in model.modules())


def absorb(model: nn.Module, current_batch: Callable[[], DecodeBatch | None]) -> None:
    for module in model.modules():
        if hasattr(module, "expand_kv"):
            vars(module)["expand_kv"] = Absorbed(module, current_batch)


def absorbed_in(module: nn.Module) -> Absorbed | None:
    return found if isinstance(found := getattr(module, "expand_kv", None), Absorbed) else None
