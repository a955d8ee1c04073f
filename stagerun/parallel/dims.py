"""The named dimensions of a job's ranks. Every process group is some of them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Dim = Literal["pp", "replica", "cp", "ep", "expert_replica"]


class ParallelDims(NamedTuple):
    """The ranks are `pp` by `replicas`. A stage's replicas are divided in two ways, each by neighbours:

    - for packs, into groups of `cp` that share each pack's tokens;
    - for experts, into groups of `ep` that together hold each layer's. The groups are its expert replicas.

    All other weights are the same on all the replicas, whose gradients are summed.
    """

    pp: int
    replicas: int
    ep: int = 1
    cp: int = 1

    def groups(self, order: Sequence[int], dim: Dim) -> Tensor:
        """A row of ranks for each group. `order` lists the replicas of the first stage, then the second's."""
        inner = {"pp": 1, "replica": self.replicas, "cp": self.cp, "ep": self.ep, "expert_replica": self.ep}[
            dim
        ]
        grid = torch.tensor(order).view(self.pp, -1, inner)
        axis = {"pp": 0, "expert_replica": 1}.get(dim, 2)
        return grid.movedim(axis, -1).flatten(0, 1)
