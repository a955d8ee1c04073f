"""Completes a step's gradients across ranks."""

import torch
from torch import Tensor

from stagerun.models.stage import Stage
from stagerun.pipeline.mesh import Mesh


def sum_gradients(stage: Stage, mesh: Mesh) -> dict[str, Tensor]:
    """Sums over replicas, and over the two stages that hold a tied weight."""
    gradients = {}
    for name, parameter in stage.model.named_parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
        gradients[name] = parameter.grad
        mesh.sum_in_place(parameter.grad, mesh.replica_group)
    for name in sorted(stage.tied):
        mesh.sum_in_place(gradients[name], mesh.ends_group)
    return gradients


def global_norm(gradients: dict[str, Tensor], stage: Stage, mesh: Mesh) -> float:
    # A dot product sums in blocks. `vector_norm` on CPU loses digits on a large embedding.
    flat = [gradient.flatten() for name, gradient in gradients.items() if stage.owns(name)]
    square = torch.stack([values @ values for values in flat]).double().sum()
    mesh.sum_in_place(square, mesh.pipeline_group)
    return square.sqrt().item()
