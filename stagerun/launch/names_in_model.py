"""Checks before the queue that LoRA's targets, and the patterns of what trains, name parts of the model.

The names of the stored tensors confirm nearly every job at once. They cannot refuse a job, because they are
not always the modules' names. When they do not confirm it, another process builds the model without weights.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from stagerun.common.environment import NAMES_REFUSED
from stagerun.common.errors import JobError
from stagerun.preflight.hub import ask_the_hub
from stagerun.spec.job import Job, flatten
from stagerun.spec.key_rules import split_list

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Experts are stored one by one, and run stacked. The others are no linear layers of the text model.
_MISLEADING = re.compile(r"experts\.|norm|ln_|conv|router|\.gate\.|vision|visual|audio|embed")
_PATIENCE_SECONDS = 60


def check_names(job: Job) -> None:
    keys = job.model
    words = set(split_list(keys.lora.targets)) - {"all", "all-linear"}
    has_patterns = keys.freeze or keys.unfreeze or (keys.lora.dora and keys.lora.targets)
    if has_patterns or (words and not words <= _linear_layers(keys.name)):
        asked = {key: it for key, it in flatten(job).items() if key.startswith(("model.", "train.task"))}
        if refusal := _ask_the_model(json.dumps(asked)):
            raise JobError(refusal)


def _linear_layers(model: str) -> set[str]:
    """The last parts of their names, as far as the stored tensors tell."""
    names: list[str] = []
    with contextlib.suppress(JobError, OSError, ValueError, KeyError, TypeError):
        names = _tensors_in(Path(model)) if os.path.isdir(model) else _tensors_on_hub(model)
    in_layers = [name for name in names if re.search(r"\.\d+\.", name) and not _MISLEADING.search(name)]
    return {name.split(".")[-2] for name in in_layers}


def _tensors_in(folder: Path) -> list[str]:
    if not (folder / _WEIGHTS).is_file():
        return list(json.loads((folder / _INDEX).read_bytes())["weight_map"])
    from safetensors import SafetensorError, safe_open

    with contextlib.suppress(SafetensorError), safe_open(folder / _WEIGHTS, "numpy") as file:
        return file.keys()
    return []


@functools.cache
def _tensors_on_hub(name: str) -> list[str]:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for file in (_WEIGHTS, _INDEX):
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return _tensors_in(Path(cached).parent)
    index = ask_the_hub(lambda: hf_hub_download(name, _INDEX), denial="")
    return _tensors_in(Path(index).parent) if index else []


@functools.cache
def _ask_the_model(keys: str) -> str | None:
    """Returns the refusal, if any. Other failures are ignored: the workers may have what this host lacks."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-P", "-m", "stagerun.apps.check_names"]
        done = subprocess.run(command, input=keys, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
        if done.returncode == NAMES_REFUSED:
            return done.stdout.strip()
    return None
