"""Writes an export's config.json."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from stagerun.models.weights.source import ModelSource


def save_config(
    source: ModelSource, model: PreTrainedModel, folder: Path, dtype: torch.dtype, copies_the_rest: bool
) -> None:
    if copies_the_rest:
        config = _changed(_dequantized(source.stored_config(), dtype), source.config_changes)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    if model._auto_class:
        custom_object_save(model, folder, model.config)
    model.config.save_pretrained(folder)


def _dequantized(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A wrapper's config.json, for plain weights of this dtype."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = _dequantized(plain["text_config"], dtype)
    keys = plain.keys() & {"dtype", "torch_dtype"} or {"dtype"}
    return plain | dict.fromkeys(keys, str(dtype).removeprefix("torch."))


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A wrapper may have such a key beside its text model's config too."""
    outer = {key: value for key, value in changes.items() if key in config or key == "tie_word_embeddings"}
    return config | outer | ({"text_config": config.get("text_config", {}) | changes} if changes else {})
