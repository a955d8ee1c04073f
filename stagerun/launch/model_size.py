"""How large a model is, from the size of its weight files. It reads no weight."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from stagerun.common.errors import JobError
from stagerun.models.quantization.settings import quantization_of
from stagerun.preflight.hub import ask_the_hub, hub_config
from stagerun.storage.places import local_path

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class ModelSize(NamedTuple):
    parameters: float
    quantized_bytes: int | None
    """The size of its files, if they are quantized."""


def model_size(name: str) -> ModelSize | None:
    """None if it cannot be found quickly. Other checks report whatever is wrong with the model."""
    with contextlib.suppress(JobError, OSError, ValueError, LookupError, TypeError):
        config = _config(name)
        if "base_model_name_or_path" in config:
            config = _config(name := config["base_model_name_or_path"])
        if config and (stored := _local_bytes(Path(name)) if os.path.isdir(name) else _hub_bytes(name)):
            return _size(config | (config.get("text_config") or {}), stored)
    return None


def _size(config: dict[str, Any], stored: int) -> ModelSize:
    plain = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16") else 4
    if not (quantization := quantization_of("", config)):
        return ModelSize(stored / plain, None)
    # The embedding and the head are never quantized.
    tables = config["vocab_size"] * config["hidden_size"] * (2 - config.get("tie_word_embeddings", True))
    return ModelSize(tables + (stored - plain * tables) * 8 / quantization.bits, stored)


def _config(name: str) -> dict[str, Any]:
    if not local_path(name):
        return {}
    if os.path.isabs(name) or os.path.isdir(name):
        files = (Path(name, "config.json"), Path(name, "adapter_config.json"))
        file = next(filter(Path.is_file, files), None)
    else:
        file = _hub_config(name)
    return dict(json.loads(file.read_bytes())) if file else {}


def _local_bytes(folder: Path) -> int:
    files = list(folder.glob(_WEIGHTS)) or folder.glob("model*.safetensors")
    return sum(file.stat().st_size for file in files)


# Cached even when the hub was silent, because each job of a sweep would wait for it again.
_hub_config = functools.cache(hub_config)


@functools.cache
def _hub_bytes(name: str) -> int:
    """0 if the hub has no weights for it, or gives no quick answer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    def ask() -> int | None:
        if isinstance(weights := try_to_load_from_cache(name, _WEIGHTS), str):
            return os.path.getsize(weights)
        index = try_to_load_from_cache(name, _INDEX)
        try:
            index = index if isinstance(index, str) else hf_hub_download(name, _INDEX)
        except (EntryNotFoundError, HfHubHTTPError):
            # A model in one file has no index. Mirrors say so with other errors than the hub does.
            return get_hf_file_metadata(hf_hub_url(name, _WEIGHTS)).size
        return json.loads(Path(index).read_bytes())["metadata"]["total_size"]

    with contextlib.suppress(JobError):
        return ask_the_hub(ask, denial="") or 0
    return 0
