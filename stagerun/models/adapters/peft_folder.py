"""The names in a peft adapter's files, and reading a folder of them."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stagerun.errors import JobError
from stagerun.models.adapters import targets
from stagerun.models.adapters.patterns import aliases, end_names
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.weights.source import ModelSource, StoredTensor

PREFIX = "base_model.model."
ROWS_KEY = ".token_adapter.trainable_tokens_delta"
_WRAPPING = re.compile(r"\.(token_adapter|base_layer)(?=\.)")


@dataclass(frozen=True)
class Naming:
    """Inside a wrapper, a module can have one name in the model that runs and another in the adapter."""

    prefixes: tuple[tuple[str, str], ...] = ()
    """Ours and theirs. The first that fits counts."""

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
                return theirs + name.removeprefix(ours)
        return name


class PeftFolder:
    """It reads no tensor. `model` is the base, on the meta device."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        from peft import PeftConfig

        self._source, self._model = source, model
        self.config = PeftConfig.from_pretrained(str(Path(source.adapter_file("adapter_config.json")).parent))
        self.tensors = {key.removeprefix(PREFIX): it for key, it in source.adapter_tensors().items()}
        self.naming = Naming()
        if not any(key.startswith(find_layers(model)[0]) for key in self.tensors):
            self.naming = Naming.between(model, targets.source_class_model(source.config, model))
        self._refuse_variants()

    @cached_property
    def whole(self) -> dict[str, tuple[str, StoredTensor]]:
        """The model's own tensors that it replaces, by their names here, each with its key."""
        ours = {self.naming(name): name for name in self._model.state_dict()}
        found = ((_WRAPPING.sub("", key), key) for key in self.tensors)
        return {ours[name]: (key, self.tensors[key]) for name, key in found if name in ours}

    @cached_property
    def rows(self) -> dict[str, tuple[int, ...]]:
        """For the embedding and the head: the tokens whose rows it holds."""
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
        """For one of `whole`. peft also stores tables that were only resized."""
        modules = [self.naming(name).rsplit(".", count)[0] for count in range(1, name.count(".") + 1)]
        is_listed = any(it.endswith(tuple(self.config.modules_to_save or ())) for it in modules)
        return is_listed or (name.endswith(".bias") and self.config.bias != "none")

    @property
    def unties(self) -> bool:
        """Whether it changes one end of a tied table and not the other, as peft does unless it is told."""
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

    def _refuse_variants(self) -> None:
        config = self.config
        if config.peft_type != "LORA":
            raise self.refusal(f"it is {config.peft_type.value}, and not LoRA")
        for name in ("alora_invocation_tokens", "layer_replication", "lora_bias", "use_qalora"):
            if getattr(config, name, None):
                raise self.refusal(f"it uses {name}")
        if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
            raise self.refusal(f"its initialisation, {config.init_lora_weights}, changed the base's weights")
        if self.adapted_ends and (config.use_dora or config.ensure_weight_tying):
            raise self.refusal("it has DoRA, or tied matrices, on the embedding or the head")
