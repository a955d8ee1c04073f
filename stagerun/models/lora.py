"""LoRA adapters in peft's format, attached a layer at a time."""

import copy
import math
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stagerun.errors import JobError
from stagerun.key_rules import split_list
from stagerun.models import lora_targets, wrappers
from stagerun.models.classifier import HEAD, wants_head
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.experts import adapter as experts_adapter
from stagerun.models.lora_targets import OF_EXPERTS, parameter_name
from stagerun.models.seeds import seed_by
from stagerun.models.weights.side_files import save_side_files
from stagerun.models.weights.source import ModelSource
from stagerun.spec.job import Lora

WEIGHTS_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_MATRICES = ("lora_A", "lora_B")


@dataclass(frozen=True)
class _Naming:
    """Inside a wrapper, the layers can have one name in the model that runs and another in the adapter."""

    ours: str
    theirs: str

    def __call__(self, name: str) -> str:
        return self.theirs + name.removeprefix(self.ours)


@dataclass(frozen=True)
class Adapter:
    config: Any
    targets: frozenset[str]
    """The global names of the modules that it adapts."""
    in_adapter: _Naming
    keys: Mapping[str, str]
    """For each of its tensors, the key in its file."""
    values: Mapping[str, Tensor] | None = None
    seed: int = 0
    """Draws the values, where there are none."""

    @classmethod
    def new(cls, keys: Lora, model: nn.Module, base: ModelSource, seed: int, skips_useless: bool) -> Self:
        """Without `skips_useless`, the default targets include those that peft refuses or that never run."""
        from peft import LoraConfig

        targets = lora_targets.chosen(model, split_list(keys.targets), skips_useless)
        whole = lora_targets.source_class_model(base.config, model)
        naming = _Naming(find_layers(model)[0], find_layers(whole)[0])
        linears = [naming(name) for name in targets if OF_EXPERTS not in name]
        stacks = [naming(parameter_name(name)) for name in targets if OF_EXPERTS in name]
        others = [name for name, _ in whole.named_modules()]
        if lora_targets.expert_stacks(model):
            # peft takes these endings to mean the experts too.
            others += [f".experts.{name}" for name in ("gate_proj", "up_proj", "down_proj", "gate")]
        config = LoraConfig(
            task_type="SEQ_CLS" if wants_head(model.config) else "CAUSAL_LM",
            modules_to_save=["score"] if wants_head(model.config) else None,
            base_model_name_or_path=base.name,
            revision=base.repo.commit,
            r=keys.rank,
            lora_alpha=keys.alpha or 2 * keys.rank,
            lora_dropout=keys.dropout,
            fan_in_fan_out=any(
                isinstance(it, Conv1D) for name, it in model.named_modules() if name in targets
            ),
            target_modules=lora_targets.shortest(linears, others, 1),
            target_parameters=lora_targets.shortest(stacks, dict(whole.named_parameters()), 2) or None,
        )
        if not wants_head(model.config) and wrappers.has_class_of_its_own(base.config):
            # With a task, peft's auto classes would load another model, and leave the adapter out.
            config.task_type = None
            config.auto_mapping = {"base_model_class": type(whole).__name__, "parent_library": "transformers"}
        return cls(config, targets, naming, _keys(targets, model, naming), seed=seed)

    @classmethod
    def stored(cls, source: ModelSource, model: nn.Module) -> Self:
        from peft import PeftConfig

        config = PeftConfig.from_pretrained(str(Path(source.adapter_file("adapter_config.json")).parent))
        stored = load_file(source.adapter_file(WEIGHTS_FILE))
        if source.classifier and _PEFT_PREFIX + HEAD in stored:
            source.given[HEAD] = stored.pop(_PEFT_PREFIX + HEAD)
        layers = find_layers(model)[0]
        naming = _Naming(layers, layers)
        if not any(key.startswith(_PEFT_PREFIX + layers) for key in stored):
            naming = _Naming(layers, find_layers(lora_targets.source_class_model(source.config, model))[0])
        modules = {key.removeprefix(_PEFT_PREFIX).rpartition(".lora_")[0] for key in stored}
        endings = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
        targets = frozenset(
            [name for name in lora_targets.linears(model) if naming(name) in modules]
            + [
                it
                for it in lora_targets.expert_stacks(model)
                if f".{naming(parameter_name(it))}".endswith(endings)
            ]
        )
        keys = _keys(targets, model, naming)
        variant = any(
            getattr(config, name, None) for name in ("alora_invocation_tokens", "layer_replication")
        )
        # Initialisations such as PiSSA change the base's weights too.
        if (
            set(keys.values()) != stored.keys()
            or variant
            or config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal")
        ):
            raise JobError(
                f"{source.adapter} is not plain LoRA on the linear layers and experts of {source.name}. "
                "Merge it with peft first."
            )
        return cls(config, targets, naming, keys, {name: stored[key] for name, key in keys.items()})

    def attach(self, prefix: str, layer: nn.Module) -> dict[str, nn.Parameter]:
        """Returns the new parameters, in fp32."""
        own = sorted(name for name in self.targets if name.startswith(prefix))
        self._attach_to_linears(prefix, layer, [name for name in own if OF_EXPERTS not in name])
        for name in own:
            if OF_EXPERTS in name:
                module, _, leaf = name.removeprefix(prefix).partition(OF_EXPERTS)
                sizes = self._rank_and_scaling(self.in_adapter(parameter_name(name)))
                experts_adapter.attach(layer.get_submodule(module), leaf, *sizes, self.config.lora_dropout)
        added = {name: it for name, it in layer.named_parameters(prefix.rstrip(".")) if name in self.keys}
        for name, parameter in added.items():
            parameter.data = self._value(name, parameter.shape).to(parameter.device)
        return added

    @torch.no_grad()
    def merge_into(self, module: Any, path: str, leaf: str) -> None:
        """Adds the update to one of the module's weights. `path` is the module's global name."""
        target = self.target_of(path, leaf)
        assert target and self.values
        a, b = (self.values[f"{target}.{matrix}.default.weight"].float() for matrix in _MATRICES)
        rank, scaling = self._rank_and_scaling(self.in_adapter(parameter_name(target)))
        if OF_EXPERTS in target:
            experts_adapter.merge(module, leaf, rank, scaling, a, b)
        else:
            (module.weight.T if isinstance(module, Conv1D) else module.weight).addmm_(b, a, alpha=scaling)

    def target_of(self, path: str, leaf: str) -> str | None:
        target = path if leaf == "weight" else path + OF_EXPERTS + leaf
        return target if target in self.targets else None

    def save(self, tensors: Mapping[str, Tensor], source: ModelSource, folder: Path) -> None:
        save_side_files(source, folder, generates=not source.classifier)
        if HEAD in tensors and source.classifier:
            source.classifier.save(folder)
        config = copy.copy(self.config)
        config.inference_mode = True
        if config.target_parameters:
            # peft has no dropout for experts, and would not open the adapter.
            config.lora_dropout = 0.0
        config.save_pretrained(folder, auto_mapping_dict=config.auto_mapping)
        named = {self.keys.get(name, _PEFT_PREFIX + name): tensor for name, tensor in tensors.items()}
        save_file(named, folder / WEIGHTS_FILE, {"format": "pt"})
        shutil.copymode(folder / "adapter_config.json", folder / WEIGHTS_FILE)

    def _attach_to_linears(self, prefix: str, layer: nn.Module, targets: list[str]) -> None:
        from peft import inject_adapter_in_model

        if not targets:
            return
        config = copy.copy(self.config)
        config.target_modules = set(map(self.in_adapter, targets))
        config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
        config.target_parameters = None
        # Under its global name, so that patterns of ranks and alphas match as they would in the whole model.
        holder = layer
        for part in reversed(self.in_adapter(prefix).rstrip(".").split(".")):
            inner, holder = holder, nn.Module()
            holder.add_module(part, inner)
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, holder)

    def _rank_and_scaling(self, name: str) -> tuple[int, float]:
        from peft.utils.other import get_pattern_key

        config = self.config
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), config.r)
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _value(self, name: str, shape: torch.Size) -> Tensor:
        if self.values is not None:
            if name not in self.values or self.values[name].shape != shape:
                raise JobError(
                    f"The adapter does not fit its base model: {name} must have the shape {list(shape)}."
                )
            return self.values[name].float()
        if ".lora_B." in name:
            return torch.zeros(shape)
        seed_by(torch.device("cpu"), self.seed, name)
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))


def _keys(targets: frozenset[str], model: nn.Module, naming: _Naming) -> dict[str, str]:
    return {
        f"{target}.{matrix}.default.weight": f"{_PEFT_PREFIX}{naming(module)}.{matrix}.weight"
        for target, module in lora_targets.peft_modules(targets, model).items()
        for matrix in _MATRICES
    }
