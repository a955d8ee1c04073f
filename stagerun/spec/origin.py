"""What the keys become when model.name is an adapter or a checkpoint. None of it needs torch."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.job import Job, unflatten
from stagerun.spec.key_rules import join_list, split_list
from stagerun.storage.places import local_path, place

ADAPTER_CONFIG = "adapter_config.json"
INITIAL_MODEL = "initial-model"
"""In a run folder: the export of the checkpoint that the run began from."""
_PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}


def is_checkpoint(name: str) -> bool:
    """Goes by the path alone if the folder has been removed, or is in a bucket, which may be out of reach."""
    folder = place(name := os.path.expanduser(name))
    if os.path.isdir(name):
        return all(os.path.isfile(Path(name, file)) for file in ("manifest.json", "state.json"))
    return folder.parent.name == "checkpoints" and bool(re.fullmatch(r"step-\d+", folder.name))


def job_of_checkpoint(name: str) -> Job | None:
    """None for any other kind of model, and for a checkpoint that is gone."""
    if not (is_checkpoint(name) and place(name).is_dir()):
        return None
    try:
        return unflatten(json.loads((place(name) / "state.json").read_bytes())["keys"])
    except (ValueError, KeyError, TypeError):
        raise JobError(f"The checkpoint {name} is damaged, or of a later release of stagerun.") from None


def with_model_behind_checkpoint(job: Job) -> Job:
    """For checks and plans, which need no weights: the model that the checkpoint's run trained."""
    earlier = job_of_checkpoint(job.model.name)
    if not earlier:
        return job
    if earlier.code.model:
        raise JobError(f"{job.model.name} is of a run with code.model, so it is no transformers model.")
    theirs, ours = earlier.model, job.model
    initial_model = str(place(ours.name).parent.parent / INITIAL_MODEL)
    keys: dict[str, Any] = {
        "model.name": initial_model if is_checkpoint(theirs.name) else theirs.name,
        "model.revision": theirs.revision,
        "model.init": theirs.init,
        "data.chat_template": job.data.chat_template or earlier.data.chat_template,
    }
    for key in ("new_tokens", "new_special_tokens"):
        tokens = split_list(getattr(theirs, key)) + split_list(getattr(ours, key))
        keys[f"model.{key}"] = join_list(tokens) or None
    if theirs.lora.rank:
        keys |= {"model.lora": theirs.lora, "model.lora.merge": ours.lora.merge}
    return job.with_keys(keys)


def with_keys_of_local_adapter(job: Job) -> Job:
    """For the checks before the queue. The workers do the same with an adapter from anywhere."""
    if not local_path(job.model.name):
        return job
    earlier = job_of_checkpoint(job.model.name)
    if earlier and (lora := earlier.model.lora).rank:
        config = {theirs: getattr(lora, ours) for ours, theirs in _PEFT_NAMES.items()}
        return with_keys_of_adapter(job, config | {"lora_alpha": lora.alpha or 2 * lora.rank})
    if earlier:
        return _with_adapter_in(job, Path(with_model_behind_checkpoint(job).model.name))
    if is_checkpoint(job.model.name):
        # It has gone, and the run carries on from its own copy.
        return _with_adapter_in(job, Path(os.path.expanduser(job.out or "runs/train"), INITIAL_MODEL))
    return _with_adapter_in(job, Path(job.model.name))


def with_keys_of_adapter(job: Job, config: Mapping[str, Any]) -> Job:
    """`config` is the adapter's adapter_config.json. The job trains it further, with its rank and alpha."""
    name, lora = job.model.name, job.model.lora
    if not isinstance(config.get("r"), int) or config.get("peft_type", "LORA") != "LORA":
        raise JobError(f"{name} is no LoRA adapter. Merge it with peft first.")
    keys = {ours: config.get(theirs) or False for ours, theirs in _PEFT_NAMES.items()}
    for key, value in keys.items():
        if (given := getattr(lora, key)) and given != value:
            raise JobError(
                f"{name} is an adapter with model.lora.{key}={str(value).lower()}, and this job trains it "
                f"further. Remove that key, or merge the adapter first, with `stagerun export --merge`."
            )
    return job.with_keys({f"model.lora.{key}": value for key, value in keys.items()})


def holds_adapter(name: str, has_file: Callable[[str], bool]) -> bool:
    """Some trainers save the base's config.json beside an adapter."""
    if not has_file(ADAPTER_CONFIG):
        return False
    if has_file("config.json") and any(map(has_file, ("model.safetensors", "model.safetensors.index.json"))):
        raise JobError(
            f"{name} has both a whole model and an {ADAPTER_CONFIG}, so it is unclear whether the adapter is "
            "merged in already. Keep the two in separate folders, and give --model the one that you mean."
        )
    return True


def local_adapter_config(folder: Path) -> dict[str, Any]:
    """Empty unless the folder is an adapter's."""
    if not holds_adapter(str(folder), lambda file: os.path.isfile(folder / file)):
        return {}
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise JobError(f"{folder / ADAPTER_CONFIG} is malformed JSON: {error}.") from None


def _with_adapter_in(job: Job, folder: Path) -> Job:
    config = local_adapter_config(folder)
    return with_keys_of_adapter(job, config) if config else job
