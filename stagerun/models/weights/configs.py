"""Reads a model's config.json and generation_config.json, and what follows from them."""

import json
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, GenerationConfig

from stagerun.models.weights.files import reading
from stagerun.storage.hub import Repo

# transformers has these architectures built in. The code in their repositories is for its older releases.
_NATIVE_TYPES = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"}


def stored_config(repo: Repo) -> dict[str, Any]:
    """The content of config.json, without the notes on who saved it."""
    with reading("the config", repo):
        config = json.loads(repo.get("config.json").read_bytes())
    return _without(config, "transformers_version", "_name_or_path")


def read_config(repo: Repo, remote_code: bool) -> Any:
    stored = stored_config(repo)
    with reading("the config", repo):
        if native := _NATIVE_TYPES.get(stored.get("model_type", "")):
            return AutoConfig.for_model(native, **_without(stored, "model_type", "auto_map"))
        if not (remote_code and repo.commit):
            return AutoConfig.from_pretrained(repo.location(), trust_remote_code=remote_code, **repo.options)
        # Given a hub name, transformers would later build the model from the newest commit's code.
        for name in repo.listing or ():
            if name.endswith(".py"):
                repo.get(name)
        return AutoConfig.from_pretrained(repo.get("config.json").parent, trust_remote_code=True)


def read_generation_config(file: Path | None, repo: Repo, config: Any) -> Any:
    """Keeps the fields that transformers does not know. With no file, the settings are in config.json."""
    if file:
        found = GenerationConfig.from_pretrained(file.parent)
        vars(found).update(_without(json.loads(file.read_bytes()), *vars(found)))
        return found
    found = GenerationConfig.from_model_config(stored_config(repo))
    if found.eos_token_id is None:
        found.eos_token_id = getattr(config.get_text_config(), "eos_token_id", None)
    return found


def is_encoder(config: Any) -> bool:
    """Whether a token attends to later tokens."""
    text = config.get_text_config()
    if type(text) in MODEL_FOR_MASKED_LM_MAPPING:
        return not (getattr(text, "is_decoder", False) or getattr(text, "causal", False))
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return both_ways or getattr(text, "is_causal", True) is False


def max_positions(config: Any) -> int | None:
    """The size of a learned table of positions. None with rotary embeddings, which have no hard limit."""
    text = config.get_text_config()
    rows = getattr(text, "max_position_embeddings", None)
    if getattr(text, "rope_parameters", None) or not rows:
        return None
    # RoBERTa counts positions on from its padding token.
    is_offset = "roberta" in text.model_type or text.model_type in ("camembert", "data2vec-text")
    return rows - (text.pad_token_id or 0) - 1 if is_offset else rows


def _without(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}
