"""What the pipeline needs of one rank's part of a model, whoever built it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.models.capture import Watch
from stagerun.models.side_loss import SideLoss


@dataclass(frozen=True)
class Work:
    """One microbatch."""

    inputs: Any
    key: tuple[int, ...] = ()
    """Seeds its dropout."""
    documents: int = 0
    """The most documents in any replica's microbatch. Replicas in step must make equally many calls."""
    step_tokens: int = 1
    watch: Watch | None = None
    predictors: np.ndarray | None = None
    """The positions whose logits are wanted. By default, those before the labelled tokens."""
    step_weight: float = 1.0
    """What the step's summed loss is divided by."""
    is_warm_up: bool = False
    """Whether it only starts the trials of the fast paths, before the first real pack."""


class Trained(NamedTuple):
    parameter: nn.Parameter
    master: Tensor
    """The fp32 values that this rank updates: all of the parameter's, or its shard."""


class RankModel(nn.Module):
    """Tensors travel between stages with tokens, or rows, along their first axis."""

    def __init__(
        self,
        stages: list[int],
        count: int,
        device: torch.device,
        budget: int,
        sharded: bool,
    ) -> None:
        super().__init__()
        self.sharded = sharded
        self.divided: frozenset[str] = frozenset()
        """The stacks of experts of which it holds only a share."""
        self.stages = stages
        self.count = count
        """Stages in the whole pipeline."""
        self.device = device
        self.budget = budget
        """The most tokens, or rows, in a microbatch."""
        self.is_first, self.is_last = 0 in stages, count - 1 in stages
        self.trained: dict[str, Trained] = {}
        self.tied: set[str] = set()
        """Tensors that the ranks of the first and the last stage both hold."""
        self.filler: Any = None
        """The inputs of an empty microbatch, which pads a step to the count that its schedule needs."""
        self.runs_layers_once = False
        """Whether a microbatch is known to pass through each layer in one call."""
        self.side_losses: list[SideLoss] = []
        self.unused: frozenset[str] = frozenset()
        """Modules that never run, such as a vision tower, and that weight decay must leave alone."""
        self.after_layer_backward: Callable[[int], None] | None = None
        """Called with a layer's index when a microbatch's backward pass has finished that layer."""

    @property
    def runs_in_step(self) -> bool:
        """Whether its layers have collectives, so that a replica with no work must run them all the same."""
        return self.sharded or bool(self.divided)

    def forward(self, stage: int, work: Work, *received: Tensor) -> Any:
        raise NotImplementedError

    def expect(self, works: Sequence[Work]) -> None:
        """Tells it which microbatches it will run next, so that it can read what they need ahead."""

    def boundary(self, stage: int) -> tuple[Tensor, ...]:
        """Meta tensors like those that this stage sends on."""
        raise NotImplementedError

    def rows_used(self, work: Work) -> int:
        """How many rows of the received buffers this microbatch uses."""
        raise NotImplementedError

    def tied_table(self) -> str | None:
        """The name of a trained, tied table of which the first stage reads only `tokens_looked_up`."""
        return None

    def tokens_looked_up(self, works: Sequence[Work]) -> np.ndarray:
        raise NotImplementedError

    def stored_buffers(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint holds."""
        raise NotImplementedError

    def capture(self, names: set[str]) -> None:
        """Adds hooks that pass these modules' outputs to each microbatch's watch."""
        raise NotImplementedError

    def layer_of(self, name: str) -> int | None:
        """The index of the layer that holds this tensor, if any does."""
        return None

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float32

    def hidden_matrices(self) -> list[str]:
        """The trained matrices and stacks of experts, without embeddings, convolutions and biases."""
        others = {
            parameter
            for module in self.modules()
            if isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d)
            for parameter in module.parameters(recurse=False)
        }
        return [
            name
            for name, (parameter, _) in self.trained.items()
            if parameter.ndim in (2, 3) and min(parameter.shape) > 1
            if parameter not in others and not name.endswith("bias")
        ]

    def owns(self, name: str) -> bool:
        """Whether this rank counts and saves the tensor. A tied tensor has exactly one owner."""
        return self.is_first or name not in self.tied


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    stored = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers() if name in stored}
