"""Which modules of an image-text model turn pixels into features."""

import re
from typing import Any

from transformers import PreTrainedModel

from stagerun.models import wrappers

TOWER, PROJECTOR = WORDS = "vision", "projector"
"""What model.freeze, model.unfreeze and model.lora.targets call the two parts."""
_FOR_SOUND = re.compile(r"audio|speech")


def vision_modules(model: Any) -> list[str]:
    """The outermost of them. There are none unless the job has images."""
    if not wrappers.takes_images(model.config):
        return []
    base, text = model.base_model, model.get_input_embeddings()
    prefix = "" if base is model else f"{model.base_model_prefix}."
    return [
        prefix + name
        for name, child in base.named_children()
        if text not in set(child.modules()) and child is not model.get_output_embeddings()
        if not _FOR_SOUND.search(name) and next(child.parameters(), None) is not None
    ]


def modules_of(model: Any, word: str) -> set[str]:
    """All that one of WORDS names. Qwen has its projector inside its tower, under the name merger."""
    found = set()
    for outermost in vision_modules(model):
        module = model.get_submodule(outermost)
        for name, _ in module.named_modules(prefix=outermost):
            is_tower = isinstance(module, PreTrainedModel) and "merger" not in name
            if word == (TOWER if is_tower else PROJECTOR):
                found.add(name)
    return found


def values_in_a_patch(config: Any) -> int:
    vision = config.vision_config
    side = getattr(vision, "patch_size", None) or 14
    side = side if isinstance(side, int) else side[0]
    return 3 * side * side * (getattr(vision, "temporal_patch_size", None) or 1)
