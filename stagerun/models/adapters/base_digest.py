"""Records which base model an adapter was trained on, so that it is refused on any other.

The digests are of values and not of files, so a copy counts as the same wherever it is, and however it is
sharded. A quantized base has only its config recorded, so that its adapter merges into the original.
"""

import contextlib
import hashlib
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from stagerun.common.errors import JobError, require_version
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.source import ModelSource

FILE = "base_digest.json"
VERSION = 1
_TENSORS, _VALUES = 1024, 2**14
# Config fields that copies of one model may differ in: how it is stored, trained or called.
_HARMLESS = re.compile(
    r"^_|name|path|version|dtype|auto_map|architectures|quantiz|implementation|cache|^output_|return_dict|"
    r"label|problem_type|stagerun|task_specific|token_(id|index)|vocab_size|tie_|^max_position_embeddings|"
    r"drop|jitter|init|loss|checkpointing|pretraining_tp|chunk_size_feed|nextn|mtp|max_window_layers"
)


def base_digests(source: ModelSource, downloads_one: bool = False) -> dict[str, str]:
    """Digests of a sample of the tensors, from the shards that are on this machine."""
    plain = _plain_tensors(source)
    keys = sorted(plain, key=lambda key: zlib.crc32(key.encode()))[:_TENSORS]
    digests = _digests(source, keys)
    if keys and downloads_one and not digests:
        source.repo.get(plain[keys[0]].file)
        return _digests(source, keys)
    return digests


def save_base_digests(digests: dict[str, str], source: ModelSource, folder: Path) -> None:
    if digests or source.quantization:
        stored = {"version": VERSION, "tensors": digests, "config": _settings(source)}
        (folder / FILE).write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")


def require_its_base(source: ModelSource) -> None:
    """Refuses another base. It downloads no shard, so call it again after the weights are read."""
    if not (source.adapter and (file := source.given_repo.find(FILE))):
        return
    advice = f"To use the adapter all the same, remove its {FILE}."
    try:
        stored = json.loads(file.read_bytes())
        require_version(stored["version"], VERSION, file)
        recorded, settings = dict(stored["tensors"]), dict(stored.get("config", {}))
    except (ValueError, LookupError, TypeError):
        raise JobError(f"{file} is damaged. {advice}") from None
    found = [f"its {key} differs" for key, it in _digests(source, recorded).items() if it != recorded[key]]
    # Only the fields that both have are compared, since releases of transformers add and remove some.
    found += [
        f"its config has {key}={value}, and not {settings[key]}"
        for key, value in _settings(source).items()
        if settings.get(key, value) != value
    ]
    if found:
        raise JobError(
            f"{source.name} is not the model that {source.adapter} was trained on: {found[0]}. "
            "Name the original as base_model_name_or_path in adapter_config.json, or with "
            f"`stagerun export --model`. {advice}"
        )


def _settings(source: ModelSource) -> dict[str, Any]:
    """The text model's config as transformers reads it, so that old and new spellings of a field agree."""
    return _flattened(json.loads(source.language_config.get_text_config().to_json_string(use_diff=False)))


def _flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if not _HARMLESS.search(key):
            flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _plain_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    return {it.key: it for it in source.tensors.values() if isinstance(it, StoredTensor)}


def _digests(source: ModelSource, keys: Iterable[str]) -> dict[str, str]:
    plain, in_file, digests = _plain_tensors(source), defaultdict(list), {}
    for key in sorted(plain.keys() & keys):
        in_file[plain[key].file].append(key)
    for name, own in in_file.items():
        if not (path := source.repo.at_hand(name)):
            continue
        # A damaged shard is skipped here, and reported when it is loaded.
        with contextlib.suppress(SafetensorError), safe_open(path, framework="pt") as file:
            for key in own:
                stored = file.get_slice(key)
                if (shape := stored.get_shape()) and stored.get_dtype() in ("F32", "BF16", "F16"):
                    values = stored[_corner(shape)].float().contiguous()
                    digests[key] = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
    return digests


def _corner(shape: list[int]) -> tuple[slice, ...]:
    """An index for a tensor's first values, which are contiguous in its file."""
    index: list[slice] = []
    left = _VALUES
    for size in reversed(shape):
        index.insert(0, slice(0, min(size, left)))
        left = max(1, left // max(1, size))
    return tuple(index)
