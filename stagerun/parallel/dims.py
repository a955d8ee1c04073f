"""The named dimensions of a job's ranks, and the `DeviceMesh` from which every process group comes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Dim = Literal["pp", "replica", "data_replica", "cp", "expert_replica", "ep"]


class ParallelDims(NamedTuple):
    """The ranks are `pp` by `replicas`. A stage's replicas are divided in two ways, each by neighbours:

    - for packs, into groups of `cp` that share each pack's tokens. The groups are its data replicas;
    - for experts, into groups of `ep` that together hold each layer's. The groups are its expert replicas.

    All other weights are the same on all the replicas, whose gradients are summed.
    """

    pp: int
    replicas: int
    ep: int = 1
    cp: int = 1

    def build(
        self, order: Sequence[int], device_type: str, own_group: Callable[[Tensor], Any]
    ) -> dict[Dim, DeviceMesh]:
        """For each dimension in use, the view of the mesh that has it. `order` lists the ranks by stage.

        Neither of `ep` and `cp` need divide the other, so each is in a view of its own. `own_group` makes a
        group of each row of ranks. torch's own would sort a pipeline's ranks, and ignore our timeout.
        """
        groups: dict[Dim, Any] = {}

        def view(sizes: dict[Dim, int]) -> dict[Dim, DeviceMesh]:
            ranks = torch.tensor(order).view(*sizes.values())
            for axis, dim in enumerate(sizes):
                if dim not in groups:
                    groups[dim] = own_group(ranks.movedim(axis, -1).flatten(0, -2))
            own = [groups[dim] for dim in sizes]
            return dict.fromkeys(
                sizes, DeviceMesh.from_group(own, device_type, ranks, mesh_dim_names=tuple(sizes))
            )

        views = view({"pp": self.pp, "replica": self.replicas})
        if self.cp > 1:
            views = view({"pp": self.pp, "data_replica": -1, "cp": self.cp}) | views
        if self.ep > 1:
            views = view({"pp": self.pp, "expert_replica": -1, "ep": self.ep}) | views
        return views
