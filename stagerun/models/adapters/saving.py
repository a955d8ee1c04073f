"""Writes an adapter, with all that trained beside it, as a folder that plain peft opens."""

import copy
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from stagerun.models.adapters.base_digest import save_base_digests
from stagerun.models.adapters.lora import Adapter
from stagerun.models.adapters.peft_folder import PREFIX, ROWS_KEY
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.classifier import wants_head
from stagerun.models.weights.export.side_files import save_side_files
from stagerun.models.weights.source import ADAPTER_WEIGHTS, ModelSource
from stagerun.models.weights.vocabulary import BaseTensor


def save_adapter(tuning: Tuning, trained: Mapping[str, Tensor], source: ModelSource, folder: Path) -> None:
    adapter = tuning.adapter
    assert adapter
    save_side_files(source, folder, generates=not source.classifier)
    if source.classifier:
        source.classifier.save(folder)
    save_base_digests(adapter.base_digests, source, folder)
    config = _config(tuning, adapter)
    config.save_pretrained(folder, auto_mapping_dict=config.auto_mapping)
    # safetensors refuses two names for the same memory, as a tied table has.
    tensors = {
        PREFIX + key: it.contiguous().clone() for key, it in _tensors(tuning, adapter, trained, source)
    }
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    shutil.copymode(folder / "adapter_config.json", folder / ADAPTER_WEIGHTS)


def _config(tuning: Tuning, adapter: Adapter) -> Any:
    config, naming = copy.copy(adapter.config), adapter.in_adapter
    config.inference_mode = True
    if config.target_parameters:
        # peft has no dropout for experts, and would not open the adapter.
        config.lora_dropout = 0.0
    if wants_head(tuning.model.config):
        config.task_type, config.auto_mapping = "SEQ_CLS", None
    modules = [*(config.modules_to_save or ()), *map(naming, tuning.saved_modules)]
    config.modules_to_save = list(dict.fromkeys(modules)) or None
    if any(len(names) > 1 and first in tuning.trained for first, names in tuning.aliases.items()):
        config.ensure_weight_tying = True
    rows = {naming(module): list(it.tokens) for it in tuning.rows for module in it.modules}
    config.trainable_token_indices = rows or None
    return config


def _tensors(
    tuning: Tuning, adapter: Adapter, trained: Mapping[str, Tensor], source: ModelSource
) -> Iterator[tuple[str, Tensor]]:
    naming = adapter.in_adapter
    for name, key in adapter.keys.items():
        yield key, trained[name] if name in trained else adapter.values[name][...]
    for rows in tuning.rows:
        yield from ((naming(module) + ROWS_KEY, trained[rows.name]) for module in rows.modules)
    wrapping = dict.fromkeys([*adapter.targets, *adapter.ends], ".base_layer")
    wrapping |= {module: ".token_adapter.base_layer" for rows in tuning.rows for module in rows.modules}
    first_names = {name: first for first, names in tuning.aliases.items() for name in names}
    saved = tuple(f"{module}." for module in tuning.saved_modules)
    for name in tuning.model.state_dict():
        first = first_names.get(name, name)
        if first in trained:
            tensor = trained[first]
        elif name in tuning.replaced or name.startswith(saved):
            # A saved module's buffers go with it.
            tensor = source.given.get(name, BaseTensor(source, [name]))[...]
        else:
            continue
        module, _, leaf = name.rpartition(".")
        yield f"{naming(module)}{wrapping.get(module, '')}.{leaf}", tensor
