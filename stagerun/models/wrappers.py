"""Text models inside a wrapper that also takes images or sound. Without images, only the text path runs."""

import copy
import re
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

TOWER = re.compile(r"vision|audio|visual|image|speech|vq_")
"""Matches the name of a config or a module that handles images or sound."""


def is_wrapper(config: Any) -> bool:
    return getattr(config, "text_config", None) is not None


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def takes_images(config: Any) -> bool:
    """Whether the job has images, and so runs the whole wrapper. `ModelSource.use_images` says so."""
    return getattr(config, "stagerun_images", False)


def language_class(config: Any) -> Any:
    """The class that runs. For a few wrappers, such as Qwen3.5, that is the text model's own."""
    mappings = [MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for mapping in reversed(mappings) if takes_images(config) else mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    return None


def auto_class(config: Any) -> Any:
    is_whole = takes_images(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    with_images = is_whole and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if with_images else AutoModelForCausalLM


def class_around(config: Any) -> Any:
    """The wrapper's own class, if it is not the one that runs."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return None if whole is language_class(config) else whole


def model_around(config: Any) -> Any:
    """The model of `class_around`, on the meta device."""
    if not (around := class_around(config)):
        return None
    with torch.device("meta"):
        return around._from_config(copy.deepcopy(config))


def has_class_of_its_own(config: Any) -> bool:
    """Whether it is a wrapper that AutoModelForCausalLM does not give."""
    return bool(class_around(config)) or auto_class(config) is not AutoModelForCausalLM
