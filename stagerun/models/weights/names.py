"""Which stored tensors make up each tensor of a model, by transformers' own rules for renaming and fusing."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass
class Origin:
    converter: Any = None
    """None if the tensor is stored as it is."""
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The stored keys for each of the converter's patterns, in the order of the experts."""

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    @property
    def is_stack(self) -> bool:
        """Whether it is stored expert by expert."""
        return self._steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

    def keys_by_matrix(self, shape: Sequence[int]) -> list[tuple[str, ...]] | None:
        """For each matrix, the keys whose rows are concatenated to make it. None if it is made otherwise."""
        if not (self.is_stack or self._steps in ([], [(Concatenate, 0)])):
            return None
        patterns = self.converter.source_patterns if self.converter else [None]
        lists = [self.keys[pattern] for pattern in patterns if pattern in self.keys]
        is_complete = {len(keys) for keys in lists} == {shape[0] if self.is_stack else 1}
        return list(zip(*lists, strict=True)) if is_complete else None

    @property
    def _steps(self) -> list[tuple[type, int | None]]:
        operations = self.converter.operations if self.converter else ()
        return [(type(it), getattr(it, "dim", None)) for it in operations]


class StoredNames:
    def __init__(self, model: Any, keys: Iterable[str]) -> None:
        """`model` is whole, on the meta device."""
        self._model = model
        self.origins: dict[str, Origin] = {}
        self.targets: dict[str, list[str]] = {}
        """For each key, the model's tensors that it goes into."""
        self._before_fusing: dict[str, str] = {}
        mapping, held = get_model_conversion_mapping(model), model.state_dict()
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        self._converters = converters
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, held)
            if name not in held and key in held:
                name, pattern = key, None
            converter = by_pattern.get(pattern)
            ends = converter.target_patterns if converter else [""]
            self.targets[key] = [name.replace(ends[0], end) for end in ends] if name in held else []
            for target in self.targets[key]:
                self.origins.setdefault(target, Origin(converter)).keys[pattern].append(key)
            if converter:
                self._before_fusing[rename_source_key(key, renamings, [])[0]] = key

    def keys_for(self, names: Iterable[str]) -> list[str]:
        return [key for name in names if name in self.origins for key in self.origins[name].all_keys]

    def not_reversible(self) -> str | None:
        """A fused tensor that `as_stored` would not split into the keys that it was read from."""
        held = self._model.state_dict()
        for origin in {id(it.converter): it for it in self.origins.values() if it.converter}.values():
            names = self.targets[origin.all_keys[0]]
            if self.as_stored({name: held[name] for name in names}).keys() != set(origin.all_keys):
                return names[0]
        return None

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Renames and splits the tensors as the checkpoint has them."""
        stored, fused = {}, {}
        for name, tensor in tensors.items():
            origin = self.origins.get(name)
            if origin and origin.converter:
                fused[name] = tensor
            else:
                stored[origin.all_keys[0] if origin else name] = tensor
        model = copy.copy(self._model)
        model._weight_conversions = [it for it in self._converters if it.was_used()]
        split = revert_weight_conversion(model, fused)
        return stored | {self._before_fusing.get(name, name): tensor for name, tensor in split.items()}
