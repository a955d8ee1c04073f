"""Which weights an adapter was trained on, so that it is not put on others.

The digests are of values and not of files, so a copy counts as the same wherever it is, and however it is
sharded. Quantized tensors are left out, so that an adapter of a 4-bit copy merges into the original.
"""

import contextlib
import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from stagerun.common.errors import JobError, require_version
from stagerun.models.weights.source import ModelSource, StoredTensor

FILE = "base_digest.json"
VERSION = 1
_TENSORS, _VALUES = 1024, 2**14


def base_digests(source: ModelSource, downloads_one: bool = False) -> dict[str, str]:
    """For a sample of the tensors, in the shards that this machine has."""
    plain = _plain_tensors(source)
    keys = sorted(plain, key=lambda key: zlib.crc32(key.encode()))[:_TENSORS]
    digests = _digests(source, keys)
    if keys and downloads_one and not digests:
        source.repo.get(plain[keys[0]].file)
        return _digests(source, keys)
    return digests


def save_base_digests(digests: dict[str, str], folder: Path) -> None:
    if digests:
        stored = {"version": VERSION, "tensors": digests}
        (folder / FILE).write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")


def require_its_base(source: ModelSource) -> None:
    """It downloads no shard, so call it again once the weights have been read."""
    if not (source.adapter and (file := source._given_repo.find(FILE))):
        return
    advice = f"To use the adapter all the same, remove its {FILE}."
    try:
        stored = json.loads(file.read_bytes())
        require_version(stored["version"], VERSION, file)
        recorded = dict(stored["tensors"])
    except (ValueError, LookupError, TypeError):
        raise JobError(f"{file} is damaged. {advice}") from None
    for key, digest in _digests(source, recorded).items():
        if digest != recorded[key]:
            raise JobError(
                f"{source.name} is not the model that {source.adapter} was trained on: its {key} differs. "
                "Name the original as base_model_name_or_path in adapter_config.json, or with "
                f"`stagerun export --model`. {advice}"
            )


def _plain_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    return {it.key: it for it in source.tensors.values() if isinstance(it, StoredTensor)}


def _digests(source: ModelSource, keys: Iterable[str]) -> dict[str, str]:
    plain, in_file, digests = _plain_tensors(source), defaultdict(list), {}
    for key in sorted(plain.keys() & keys):
        in_file[plain[key].file].append(key)
    for name, own in in_file.items():
        if not (path := source.repo.at_hand(name)):
            continue
        # Loading names a damaged shard.
        with contextlib.suppress(SafetensorError), safe_open(path, framework="pt") as file:
            for key in own:
                stored = file.get_slice(key)
                if (shape := stored.get_shape()) and stored.get_dtype() in ("F32", "BF16", "F16"):
                    values = stored[_corner(shape)].float().contiguous()
                    digests[key] = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
    return digests


def _corner(shape: list[int]) -> tuple[slice, ...]:
    """A tensor's first values, which lie together in its file."""
    index: list[slice] = []
    left = _VALUES
    for size in reversed(shape):
        index.insert(0, slice(0, min(size, left)))
        left = max(1, left // max(1, size))
    return tuple(index)
