"""Writes an export's config.json: the source's, with only what training changed.

transformers would save it in its own release's terms, which older releases misread without a warning.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from stagerun.models.weights.export.copying import editing
from stagerun.models.weights.loading.unused import MTP_COUNTS
from stagerun.models.weights.source import ModelSource

_OF_QUANTIZATION = ("quantization_config", "expert_dtype")


def save_config(
    source: ModelSource, model: PreTrainedModel, folder: Path, dtype: torch.dtype, copies_the_rest: bool
) -> None:
    if not copies_the_rest and type(model.config) is not type(source.config):
        # Only a wrapper's text model is exported, and the source has no file for that.
        model.config.save_pretrained(folder)
    else:
        shutil.copyfile(source.repo.get("config.json"), folder / "config.json")
    with editing(folder / "config.json") as config:
        text = config.get("text_config") or config
        _apply_changes(config, text, source)
        if source.classifier:
            _make_classifier(config, text, source)
        if not copies_the_rest:
            config["architectures"] = [type(model).__name__]
            if config.get("model_type") != model.config.model_type:
                # It ran as one of transformers' own architectures, as Kimi-K2 does.
                config["model_type"] = model.config.model_type
                config.pop("auto_map", None)
            # The export has no multi-token prediction layers. If any were counted, llama.cpp would fail.
            counts = vars(source.config.get_text_config()) | config | text
            for key in filter(counts.get, MTP_COUNTS):
                _set(config, text, key, 0)
        for part in (config, text):
            for key in _OF_QUANTIZATION if source.quantization else ():
                part.pop(key, None)
            keys = sorted(part.keys() & {"dtype", "torch_dtype"}) or ["dtype"]
            part |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))


def _set(config: dict[str, Any], text: dict[str, Any], key: str, value: Any) -> None:
    """Sets a field of the text config, and also of a wrapper's config that repeats it."""
    text[key] = value
    if key in config or key == "tie_word_embeddings":
        config[key] = value


def _apply_changes(config: dict[str, Any], text: dict[str, Any], source: ModelSource) -> None:
    aliases = source.config.get_text_config().attribute_map
    for key, value in source.config_changes.items():
        _set(config, text, key if key in text else aliases.get(key, key), value)


def _make_classifier(config: dict[str, Any], text: dict[str, Any], source: ModelSource) -> None:
    before, after = vars(source.language_config), vars(source.config)
    for key, value in after.items():
        if key not in source.config.sub_configs and (key not in before or before[key] != value):
            config[key] = value
    config["id2label"] = {str(number): label for number, label in source.config.id2label.items()}
    config["label2id"] = source.config.label2id
    if "num_labels" in config:
        config["num_labels"] = source.config.num_labels
    _set(config, text, "pad_token_id", source.config.get_text_config().pad_token_id)
