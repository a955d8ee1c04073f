"""Refuses a checkpoint that stores a tensor for which the model has no place, unless it is harmless."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from stagerun.common.errors import JobError
from stagerun.models import wrappers
from stagerun.models.classifier import HEAD
from stagerun.models.cut.skeleton import find_layers, meta_model
from stagerun.models.quantization.formats import OF_ACTIVATIONS
from stagerun.models.quantization.packed import PackedWeight
from stagerun.models.quantization.stored import StoredWeight, Tensors
from stagerun.models.weights.names import StoredNames
from stagerun.models.weights.source import ModelSource

_ALWAYS_HARMLESS = (
    # Buffers that older releases stored, and that the model computes from its config.
    r"(^|\.)((original_)?inv_freq|cos_cached|sin_cached|position_ids)$",
    r"\.(attn|attention|crossattention)\.(bias|masked_bias|causal_mask)$",
    # Transformer Engine's state from training.
    r"\._extra_state$",
    # Multi-token prediction only speeds up decoding.
    r"(^|\.)mtp(_\w+)?\.",
    # Heads that no task here reads.
    r"^(\w+\.)?pooler\.",
    r"^(cls\.seq_relationship|discriminator_predictions|multiple_choice_head|qa_outputs|v_head)\.",
)
_CLASSIFIER_HEAD, _LANGUAGE_HEAD = r"^(score|classifier)\.", r"(^|\.)lm_head\."
_JOINS_A_TOWER = r"(^|\.)(multi_modal_projector|mm_projector|connector)\."
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


class UnusedTensors:
    def __init__(self, source: ModelSource, model: Any, names: StoredNames) -> None:
        """`model` is whole, on the meta device."""
        self._source, self._model, self._names = source, model, names

    def checked(self) -> Tensors:
        """The source's tensors, if each is used or harmless."""
        source, names, tensors = self._source, self._names, dict(self._source.tensors)
        for key in self._harmful(key for key, targets in names.targets.items() if not targets):
            weight = key.removesuffix(".bias") + ".weight"
            if not (key.endswith(".bias") and isinstance(tensors.get(weight), StoredWeight)):
                raise self._refusal(key)
            tensors[weight] = self._if_bias_is_zero(tensors[weight], key)
        for name, origin in names.origins.items():
            first, *others = origin.all_keys
            for other in () if origin.converter else others:
                if not torch.equal(tensors[first][...], tensors[other][...]):
                    raise JobError(f"{source.name} stores both {first} and {other} for {name}. Remove one.")
        self.check_shards()
        return tensors

    def check_shards(self) -> None:
        """A shard can hold more than the index says. Call it again once more shards have been downloaded."""
        unlisted = self._source.files.unlisted()
        for key in self._harmful(unlisted):
            raise JobError(
                f"{self._source.name} stores {key} in {unlisted[key]}, but model.safetensors.index.json does "
                "not list it. Add it there, or remove it from that file."
            )

    def _harmful(self, keys: Iterable[str]) -> list[str]:
        source, model = self._source, self._model
        left = [key for key in keys if not key.endswith(OF_ACTIVATIONS)]
        if left:
            harmless = re.compile("|".join(f"(?:{pattern})" for pattern in self._harmless_patterns()))
            left = [key for key in left if not harmless.search(key)]
        if left and source.config is not source.language_config:
            # A classifier does not use the language model's head.
            left = _without_a_place(meta_model(source.language_config, torch.float32), left)
        if left and not source.classifier and (around := wrappers.model_around(model.config)):
            left = _without_a_place(around, left)
        return left

    def _harmless_patterns(self) -> list[str]:
        source, model = self._source, self._model
        patterns = [*_ALWAYS_HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
        if source.config is source.language_config or HEAD in source.given:
            patterns.append(_CLASSIFIER_HEAD)
        if source.embedder or source.config is not source.language_config:
            patterns.append(_LANGUAGE_HEAD)
        if wrappers.is_wrapper(source.config):
            patterns += [wrappers.TOWER.pattern, _JOINS_A_TOWER]
        # DeepSeek and GLM number their layers for multi-token prediction on from the last layer.
        config, depth = source.config.get_text_config(), len(find_layers(model)[1])
        extra = max(getattr(config, key, None) or 0 for key in MTP_COUNTS)
        return patterns + [rf"(^|\.)layers\.{index}\." for index in range(depth, depth + extra)]

    def _if_bias_is_zero(self, weight: StoredWeight, bias: str) -> StoredWeight:
        """AutoGPTQ stores zero biases for layers with none. They are checked when the weight is read."""

        def read() -> PackedWeight:
            if self._source.tensors[bias][...].any():
                raise self._refusal(bias)
            return weight.read()

        return replace(weight, read=read)

    def _refusal(self, key: str) -> JobError:
        return JobError(
            f"{self._source.name} stores {key}, and the {self._model.config.model_type} model that its "
            "config.json describes has no place for it, so its results could be wrong. Check config.json, "
            "or upgrade transformers. If the model does not need that tensor, remove it from the checkpoint."
        )


def _without_a_place(model: Any, keys: list[str]) -> list[str]:
    targets = StoredNames(model, keys).targets
    return [key for key in keys if not targets[key]]
