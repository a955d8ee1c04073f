"""Where an architecture that needs more than the general route attaches its own code."""

import contextlib
import pkgutil
from collections.abc import Collection
from typing import Any

from torch import nn

from stagerun.common.errors import JobError
from stagerun.models.side_loss import SideLoss
from stagerun.spec.job import Train

_BY_MODEL_TYPE = {
    "deepseek_v32": "sparse_attention:SparseAttention",
    "deepseek_v4": "deepseek_v4.family:DeepseekV4",
    "gemma3n_text": "gemma:Gemma3n",
    "gemma4_text": "gemma:Gemma4",
    "glm_moe_dsa": "sparse_attention:SparseAttention",
    "llama4_text": "llama4:Llama4",
}


class Family:
    """Hooks for one architecture. The defaults suit all the others."""

    compiles = True
    """False if the shapes inside its layers depend on the documents."""
    gradient_tolerance = 1.0
    """Multiplies the self-check's, where a deep random copy magnifies rounding."""

    def building(self, config: Any) -> contextlib.AbstractContextManager[Any]:
        """A context that is active while a model is built from this config."""
        return contextlib.nullcontext()

    def restacked(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's tensors, in a layout that transformers' loader knows."""
        return tensors

    def make_sparse(self, model: nn.Module) -> None:
        """Changes a model with no weights so that an expert runs only on its own tokens."""

    def make_packed(self, model: nn.Module) -> None:
        """Changes a model with no weights so that it keeps documents apart. The self-check verifies it."""

    def initialize(self, module: nn.Module) -> None:
        """Runs after transformers has initialised the module, under the same seed."""

    def side_losses(self, model: nn.Module, keys: Train, adapted: Collection[str] | None) -> list[SideLoss]:
        """`model` must not be cut yet. With LoRA, `adapted` names the layers that train."""
        return []

    def stored_name(self, name: str, config: Any) -> str:
        """The name to export a tensor under, given the name that transformers would use."""
        return name

    def streams(self, config: Any) -> int:
        """How many residual streams a token has between layers."""
        return 1

    def per_layer_inputs(self, config: Any) -> tuple[int, int]:
        """For the planner: the multiplications for a token, and the parameters, of per-layer inputs."""
        return 0, 0

    def carried_values(self, config: Any) -> int:
        """For the planner: about how many extra numbers a token carries across a stage's boundary."""
        return 0


def family_of(config: Any) -> Family:
    path = _BY_MODEL_TYPE.get(config.get_text_config().model_type)
    return pkgutil.resolve_name(f"{__package__}.{path}")() if path else Family()


def family_losses(model: Any, keys: Train, adapted: Collection[str] | None) -> list[SideLoss]:
    """Refuses a family's key that would do nothing for this model."""
    losses = family_of(model.config).side_losses(model, keys, adapted)
    if keys.indexer_warmup_steps and not any(loss.warmup_steps for loss in losses):
        raise JobError(
            "train.indexer_warmup_steps is set, but no indexer trains. That takes a deepseek_v32, "
            "deepseek_v4 or glm_moe_dsa model that runs packed, and with LoRA a target inside its indexer."
        )
    return losses
