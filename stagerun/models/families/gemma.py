"""Gemma 3n and 4. What they pass between layers needs no code here: the self-check finds it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from stagerun.models.families.base import Family

# What the wrapper itself reads from the config of its vision tower.
_VISION_KEYS = ("hidden_size", "rms_norm_eps", "vocab_offset", "vocab_size")


class Gemma4(Family):
    # Its attention scores are not scaled down, and at 60 layers rounding alone reaches twice the usual limit.
    gradient_tolerance = 5.0

    def per_layer_inputs(self, config: Any) -> tuple[int, int]:
        width = config.num_hidden_layers * (config.hidden_size_per_layer_input or 0)
        return config.hidden_size * width, (config.hidden_size + config.vocab_size_per_layer_input) * width

    def carried_values(self, config: Any) -> int:
        """Half of the per-layer inputs are still to come at the middle boundary."""
        return config.num_hidden_layers * (config.hidden_size_per_layer_input or 0) // 2


class Gemma3n(Gemma4):
    gradient_tolerance = Family.gradient_tolerance

    @contextlib.contextmanager
    def building(self, config: Any) -> Iterator[None]:
        """Builds the model without its vision tower, which never runs and needs timm and torchvision."""
        vision = getattr(config, "vision_config", None)
        if vision is None:
            yield
            return
        # A normal assignment would fail the config's type check.
        vars(config)["vision_config"] = _NoTowerConfig(**{key: getattr(vision, key) for key in _VISION_KEYS})
        try:
            yield
        finally:
            config.vision_config = vision

    def streams(self, config: Any) -> int:
        return config.altup_num_inputs


class _NoTowerConfig(PreTrainedConfig):
    model_type = "stagerun_no_tower"


class _NoTower(PreTrainedModel):
    config_class = _NoTowerConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.post_init()


AutoModel.register(_NoTowerConfig, _NoTower, exist_ok=True)
