"""Text models inside a wrapper that also takes images or sound. Only the text path runs."""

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


def language_class(config: Any) -> Any:
    """The class that runs. For a few wrappers, such as Qwen3.5, that is the text model's own."""
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    return None


def auto_class(config: Any) -> Any:
    only_with_images = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if only_with_images else AutoModelForCausalLM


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
