"""Muon, as `torch.optim.Muon` computes it with `adjust_lr_fn="match_rms_adamw"`.

torch's takes neither shards nor stacks of experts. And it always works in bf16, whose rounding would make an
fp32 run depend on its layout.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import placed_like, whole
from stagerun.spec.job import Train
from stagerun.train.update_rules import Rule, Slot

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(Rule):
    takes_pieces = False

    def __init__(self, keys: Train, mesh: Mesh, dtype: torch.dtype) -> None:
        self._momentum = 0.95 if keys.momentum is None else keys.momentum
        self._mesh, self._dtype = mesh, dtype

    def state_like(self, master: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.empty_like(master, device="meta")}

    def update(self, slots: Sequence[Slot], lr: float, decay: float) -> None:
        for master, gradient, state, parameter in slots:
            buffer = state["momentum_buffer"].lerp_(gradient, 1 - self._momentum)
            direction = gradient.lerp(buffer, self._momentum).to(self._dtype)
            if isinstance(parameter, DTensor) and master.ndim == 2:
                gathered = whole(placed_like(parameter, direction), self._mesh).to(master.device)
                start = self._mesh.replica * -(-len(parameter) // self._mesh.replicas)
                direction = _orthogonalized(gathered)[start : start + len(master)]
            else:
                # A stack is sharded by experts, so each of its matrices is whole on one rank.
                direction = _orthogonalized(direction)
            # Its updates are then as large as AdamW's, and one learning rate serves both.
            scale = 0.2 * math.sqrt(max(parameter.shape[-2:]))
            master.mul_(1 - lr * decay).add_(direction, alpha=-lr * scale)


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring each singular value near 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    current = matrices.mT if is_tall else matrices
    current = current / torch.linalg.matrix_norm(current, keepdim=True).clamp(min=1e-7)
    first, third, fifth = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = current @ current.mT
        current = first * current + (third * gram + fifth * gram @ gram) @ current
    return current.mT if is_tall else current
