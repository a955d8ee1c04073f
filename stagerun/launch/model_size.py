"""About how many parameters a model has, from its config and the size of its files. It reads no weight."""

import contextlib
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.models.quantization.settings import quantization_of
from stagerun.preflight.checks import ask_the_hub, hub_config
from stagerun.storage.places import in_bucket

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPE_BYTES = {"bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class ModelSize:
    layers: int
    layer: float
    """The parameters of an average layer."""
    embedding: int
    head: int
    """0 if it is tied to the embedding."""
    quantized_bytes: float | None
    """What a layer's parameter takes, if the model is stored quantized."""

    @property
    def parameters(self) -> float:
        return self.layers * self.layer + self.embedding + self.head


def model_size(name: str) -> ModelSize | None:
    """None if that cannot be told quickly. Whatever is wrong with the model, other checks report it."""
    with contextlib.suppress(JobError, OSError, ValueError, LookupError, TypeError, ZeroDivisionError):
        config = _config(name)
        if config and "base_model_name_or_path" in config:
            name = config["base_model_name_or_path"]
            config = _config(name)
        if config:
            return _size(config, _local_bytes(Path(name)) if os.path.isdir(name) else _hub_bytes(name))
    return None


def _size(config: dict[str, Any], stored_bytes: int) -> ModelSize:
    config = config | (config.get("text_config") or {})
    layers = _first(config, "num_hidden_layers", "n_layer", "n_layers")
    width = _first(config, "hidden_size", "n_embd", "d_model")
    embedding = config.get("vocab_size", 0) * width
    head = 0 if config.get("tie_word_embeddings", True) else embedding
    plain_bytes = _DTYPE_BYTES.get(config.get("dtype") or config.get("torch_dtype") or "", 4)
    quantized_bytes = None
    if quantization := quantization_of("", config):
        quantized_bytes = quantization.bits / 8
    in_layers = stored_bytes - plain_bytes * (embedding + head)
    if in_layers > 0:
        layer = in_layers / (quantized_bytes or plain_bytes) / layers
    else:
        # Without weights: a dense layer's query, output and feed-forward matrices, which errs low.
        matrices = 3 if config.get("hidden_act") == "silu" else 2
        layer = 2 * width * width + matrices * width * (config.get("intermediate_size") or 4 * width)
    return ModelSize(layers, layer, embedding, head, quantized_bytes)


def _first(config: dict[str, Any], *names: str) -> int:
    for name in names:
        if name in config:
            return config[name]
    raise KeyError(names[0])


def _config(name: str) -> dict[str, Any] | None:
    if in_bucket(name):
        return None
    if os.path.isabs(name) or os.path.isdir(name):
        files = (Path(name, "config.json"), Path(name, "adapter_config.json"))
        file = next(filter(Path.is_file, files), None)
    else:
        file = _hub_config(name)
    return dict(json.loads(file.read_bytes())) if file else None


def _local_bytes(folder: Path) -> int:
    if (folder / _WEIGHTS).is_file():
        return (folder / _WEIGHTS).stat().st_size
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))


# The hub's answers are kept, and its silences too, since each job of a sweep would ask again.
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
