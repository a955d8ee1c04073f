"""Completes a step's gradients across ranks."""

import torch
from torch import Tensor

from stagerun.models.share import Share
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.placement import local


def sum_gradients(share: Share, mesh: Mesh) -> dict[str, Tensor]:
    """Sums over replicas, unless FSDP has, and over the two ranks that hold a tied weight."""
    gradients, only = {}, next((side.alone for side in share.side_losses if side.alone), "")
    for name, (parameter, master) in share.trained.items():
        if only not in name:
            continue
        gradients[name] = torch.zeros_like(master) if parameter.grad is None else local(parameter.grad)
        if not share.sharded:
            mesh.sum_in_place(gradients[name], mesh.replica_group)
    for name in sorted(share.tied & gradients.keys()):
        mesh.sum_in_place(gradients[name], mesh.ends_group)
    return gradients


def global_norm(gradients: dict[str, Tensor], share: Share, mesh: Mesh) -> float:
    # A dot product sums in blocks. `vector_norm` on CPU loses digits on a large embedding.
    flat = [gradient.flatten() for name, gradient in gradients.items() if share.owns(name)]
    square = (
        torch.stack([torch.zeros((), device=mesh.device), *(values @ values for values in flat)])
        .double()
        .sum()
    )
    mesh.sum_in_place(square, None if share.sharded else mesh.pipeline_group)
    return square.sqrt().item()
