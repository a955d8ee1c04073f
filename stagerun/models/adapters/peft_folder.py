"""The names in a peft adapter's files, and reading a folder of them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from stagerun.common.errors import JobError
from stagerun.models.adapters import targets
from stagerun.models.adapters.patterns import aliases, end_names
from stagerun.models.adapters.peft_config import why_unsupported
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.source import ModelSource

PREFIX = "base_model.model."
ROWS_KEY = ".token_adapter.trainable_tokens_delta"
_WRAPPING = re.compile(r"\.(token_adapter|base_layer)(?=\.)")


@dataclass(frozen=True)
class Naming:
    """Maps a module's name in the running model to its name in the adapter. In a wrapper they differ."""

    prefixes: tuple[tuple[str, str], ...] = ()
    """Pairs of our prefix and the adapter's. The first match is used."""

    @classmethod
    def between(cls, ours: Any, theirs: Any) -> Self:
        if ours is theirs:
            return cls()

        def landmarks(model: Any) -> list[str | None]:
            layers = find_layers(model)[0]
            return [*end_names(model), layers, layers.rpartition(".")[0]]

        pairs = zip(landmarks(ours), landmarks(theirs), strict=True)
        return cls(tuple((own, other) for own, other in pairs if own and other))

    def __call__(self, name: str) -> str:
        for ours, theirs in self.prefixes:
            if name == ours or name.startswith(f"{ours}."):
                return (theirs + name.removeprefix(ours)).lstrip(".")
        return name


def _without_copies(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Drops the extra copies that peft stores of a resized table under modules_to_save."""
    tensors = {key.removeprefix(PREFIX): it for key, it in stored.items()}
    for key in [key for key in tensors if ".modules_to_save." in key]:
        tensors.setdefault(key.replace(".modules_to_save.", "."), tensors.pop(key))
    for key in [key for key in tensors if ".original_module." in key]:
        if key.replace(".original_module.", ".") in tensors:
            del tensors[key]
    return tensors


class PeftFolder:
    """A stored adapter, whose tensors are read lazily. `model` is the base, on the meta device."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        from peft import PeftConfig

        self._source, self._model = source, model
        if why := why_unsupported(source.adapter_config):
            raise self.refusal(why)
        self.config = PeftConfig.from_pretrained(str(source.given_repo.get("adapter_config.json").parent))
        self.tensors = _without_copies(source.adapter_tensors())
        self.naming = Naming()
        layers, backbone = find_layers(model)[0], model.base_model_prefix
        if any(f"{backbone}.{key}".startswith(f"{layers}.") for key in self.tensors):
            # The adapter was trained on the model without its head, as is usual for embeddings.
            self.naming = Naming(((backbone, ""),))
        elif not any(key.startswith(layers) for key in self.tensors):
            self.naming = Naming.between(model, targets.source_class_model(source.config, model))
        if self.adapted_ends and (self.config.use_dora or self.config.ensure_weight_tying):
            raise self.refusal("it has DoRA, or tied matrices, on the embedding or the head")

    @cached_property
    def whole(self) -> dict[str, tuple[str, StoredTensor]]:
        """The base's tensors that the adapter replaces: by our name, the stored key and the tensor."""
        ours = {self.naming(name): name for name in self._model.state_dict()}
        found = ((_WRAPPING.sub("", key), key) for key in self.tensors)
        return {ours[name]: (key, self.tensors[key]) for name, key in found if name in ours}

    @cached_property
    def rows(self) -> dict[str, tuple[int, ...]]:
        """For the embedding and the head: the tokens whose rows the adapter holds."""
        listed = self.config.trainable_token_indices or {}
        embedding, head = end_names(self._model)
        if not isinstance(listed, dict):
            listed = {self.naming(str(embedding)): listed}
        return {
            name: tuple(tokens)
            for name in filter(None, (embedding, head))
            for theirs, tokens in listed.items()
            if self.naming(name).endswith(theirs)
        }

    @property
    def adapted_ends(self) -> list[str]:
        return [name for name in end_names(self._model) if name and self.end_keys(name)[0] in self.tensors]

    def end_keys(self, name: str) -> list[str]:
        is_head = name == end_names(self._model)[1]
        endings = ("lora_A.weight", "lora_B.weight") if is_head else ("lora_embedding_A", "lora_embedding_B")
        return [f"{self.naming(name)}.{ending}" for ending in endings]

    def trains(self, name: str) -> bool:
        """Whether a tensor of `whole` was trained. peft also stores tables that were only resized."""
        modules = [self.naming(name).rsplit(".", count)[0] for count in range(1, name.count(".") + 1)]
        is_listed = any(it.endswith(tuple(self.config.modules_to_save or ())) for it in modules)
        return is_listed or (name.endswith(".bias") and self.config.bias != "none")

    @property
    def unties(self) -> bool:
        """Whether it changes only one end of a tied table, as peft does without ensure_weight_tying."""
        embedding, head = end_names(self._model)
        ends = [f"{embedding}.weight", f"{head}.weight"]
        if ends not in aliases(self._model).values():
            return False
        if head in self.rows and self.rows[head] != self.rows.get(str(embedding)):
            return True
        has_a_copy = any(name in self.whole and self.trains(name) for name in ends)
        return bool(self.adapted_ends) or (has_a_copy and not self.config.ensure_weight_tying)

    def refusal(self, what: str) -> JobError:
        return JobError(
            f"{self._source.adapter} cannot run as an adapter of {self._source.name}: {what}. "
            "Merge it with peft first."
        )
