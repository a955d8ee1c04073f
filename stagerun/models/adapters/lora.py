"""LoRA's matrices, attached a layer at a time, with the names and the config that peft has for them."""

import copy
import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stagerun.common.errors import JobError
from stagerun.models import wrappers
from stagerun.models.adapters import dora, ends
from stagerun.models.adapters import targets as lora_targets
from stagerun.models.adapters.peft_folder import Naming, PeftFolder
from stagerun.models.adapters.targets import OF_EXPERTS, parameter_name
from stagerun.models.classifier import wants_head
from stagerun.models.experts import adapter as experts_adapter
from stagerun.models.seeds import seed_by
from stagerun.models.weights.source import ModelSource
from stagerun.spec.keys.model import Lora

_MATRICES = ("lora_A", "lora_B")


@dataclass(frozen=True)
class Adapter:
    config: Any
    targets: frozenset[str]
    """The global names of the modules that it adapts in the layers."""
    in_adapter: Naming
    keys: Mapping[str, str]
    """For each adapter tensor, its key in the adapter's file, without peft's prefix."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The tensors of a stored adapter. Indexing one with `[...]` reads it."""
    seed: int = 0
    """Seeds the initial values of a new adapter."""
    ends: tuple[str, ...] = ()
    """The embedding or the head, where a stored adapter has matrices for them."""
    base_digests: dict[str, str] = field(default_factory=dict)
    """Digests of the base's weights. They are filled in once those have been downloaded."""

    @classmethod
    def new(cls, keys: Lora, targets: frozenset[str], model: Any, base: ModelSource, seed: int) -> Self:
        from peft import LoraConfig

        whole = lora_targets.source_class_model(base.config, model)
        naming = Naming.between(model, whole)
        linears = [naming(name) for name in targets if OF_EXPERTS not in name]
        stacks = [naming(parameter_name(name)) for name in targets if OF_EXPERTS in name]
        if keys.dora and stacks:
            raise JobError("peft has no DoRA for stacked experts. Remove them from model.lora.targets.")
        others = [name for name, _ in whole.named_modules()]
        if lora_targets.expert_stacks(model):
            # peft would take these endings to match the stacked experts too.
            others += [f".experts.{name}" for name in ("gate_proj", "up_proj", "down_proj", "gate")]
        config = LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base.name,
            revision=base.repo.commit,
            r=keys.rank,
            lora_alpha=keys.alpha or 2 * keys.rank,
            lora_dropout=keys.dropout or 0.0,
            use_rslora=keys.rslora,
            use_dora=keys.dora,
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
        return cls(config, targets, naming, _keys(targets, model, naming, keys.dora), seed=seed)

    @classmethod
    def stored(cls, folder: PeftFolder, model: Any, base: ModelSource, dropout: float | None) -> Self:
        config, naming = copy.copy(folder.config), folder.naming
        config.base_model_name_or_path, config.revision = base.name, base.repo.commit
        if dropout is not None:
            config.lora_dropout = dropout
        modules = {key.rpartition(".lora_")[0] for key in folder.tensors}
        endings = tuple(f".{name}" for name in config.target_parameters or ())
        stacks = lora_targets.expert_stacks(model)
        linears = lora_targets.linears(model) + lora_targets.vision_linears(model)
        targets = frozenset(
            [name for name in linears if naming(name) in modules]
            + [name for name in stacks if f".{naming(parameter_name(name))}".endswith(endings)]
        )
        keys = _keys(targets, model, naming, config.use_dora)
        for end in folder.adapted_ends:
            keys |= dict(zip((f"{end}.{it}" for it in _MATRICES), folder.end_keys(end), strict=True))
        for key in sorted(set(keys.values()) - folder.tensors.keys()):
            raise folder.refusal(f"it lacks {key}")
        values = {name: folder.tensors[key] for name, key in keys.items()}
        return cls(config, targets, naming, keys, values, ends=tuple(folder.adapted_ends))

    def attach(self, prefix: str, layer: nn.Module) -> dict[str, nn.Parameter]:
        """Returns the new parameters, in fp32."""
        own = sorted(name for name in self.targets if name.startswith(prefix))
        self._attach_to_linears(prefix, layer, [name for name in own if OF_EXPERTS not in name])
        for name in own:
            if OF_EXPERTS in name:
                module, _, leaf = name.removeprefix(prefix).partition(OF_EXPERTS)
                sizes = self._rank_and_scaling(parameter_name(name))
                experts_adapter.attach(layer.get_submodule(module), leaf, *sizes, self.config.lora_dropout)
            elif self.config.use_dora:
                dora.attach(layer.get_submodule(name.removeprefix(prefix)))
        added = {name: it for name, it in layer.named_parameters(prefix.rstrip(".")) if name in self.keys}
        for name, parameter in added.items():
            if self.values or dora.MAGNITUDE not in name:
                parameter.data = self._value(name, parameter.shape).to(parameter.device)
        return added

    def attach_to_end(self, name: str, module: Any, device: torch.device) -> dict[str, nn.Parameter]:
        rank, scaling = self._rank_and_scaling(name)
        outputs, inputs = module.weight.shape[:: -1 if isinstance(module, nn.Embedding) else 1]
        a = self._value(f"{name}.lora_A", torch.Size((rank, inputs))).to(device)
        b = self._value(f"{name}.lora_B", torch.Size((outputs, rank))).to(device)
        ends.attach_matrices(module, a, b, scaling, self.config.lora_dropout)
        return {f"{name}.{matrix}": getattr(module, matrix) for matrix in _MATRICES}

    def target_of(self, path: str, leaf: str) -> str | None:
        target = path if leaf == "weight" else path + OF_EXPERTS + leaf
        return target if target in self.targets or target in self.ends else None

    def names_in(self, targets: Collection[str]) -> set[str]:
        """The names of the adapter's tensors for these targets."""
        return {name for name in self.keys if name.rpartition(".lora_")[0] in targets}

    def matrices(self, path: str, leaf: str, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Reads the two that adapt this weight, if any do."""
        target = self.target_of(path, leaf)
        return dict(self._read(target, part, trained) for part in _MATRICES) if target else {}

    @torch.no_grad()
    def merge_into(self, module: Any, path: str, leaf: str, trained: Mapping[str, Tensor]) -> None:
        """Adds the update to one of the module's weights. `path` is the module's global name."""
        target = self.target_of(path, leaf)
        assert target
        a, b = self.matrices(path, leaf, trained).values()
        rank, scaling = self._rank_and_scaling(parameter_name(target))
        if OF_EXPERTS in target:
            return experts_adapter.merge(module, leaf, rank, scaling, a, b)
        weight = module.weight.T if isinstance(module, Conv1D | nn.Embedding) else module.weight
        weight.addmm_(b, a, alpha=scaling)
        if self.config.use_dora:
            dora.rescale(weight, self._read(target, dora.MAGNITUDE, trained)[1])

    def _read(self, target: str, part: str, trained: Mapping[str, Tensor]) -> tuple[str, Tensor]:
        name = f"{target}.{part}" if target in self.ends else f"{target}.{part}.default.weight"
        return name, (trained[name] if name in trained else self.values[name][...]).float().cpu()

    def _attach_to_linears(self, prefix: str, layer: nn.Module, targets: list[str]) -> None:
        from peft import inject_adapter_in_model

        if not targets:
            return
        config = copy.copy(self.config)
        config.target_modules = set(map(self.in_adapter, targets))
        config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
        # Let peft add only the two LoRA matrices. We add everything else.
        config.target_parameters = config.modules_to_save = config.trainable_token_indices = None
        config.use_dora = config.ensure_weight_tying = False
        config.bias, config.init_lora_weights = "none", True
        # Nest the layer under its global name, so that rank_pattern and alpha_pattern match as usual.
        holder = layer
        for part in reversed(self.in_adapter(prefix).rstrip(".").split(".")):
            inner, holder = holder, nn.Module()
            holder.add_module(part, inner)
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, holder)

    def _rank_and_scaling(self, name: str) -> tuple[int, float]:
        from peft.utils.other import get_pattern_key

        config, name = self.config, self.in_adapter(name)
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), config.r)
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _value(self, name: str, shape: torch.Size) -> Tensor:
        if self.values:
            value = self.values[name][...]
            if value.shape != shape:
                raise JobError(
                    f"The adapter does not fit its base model: {name} must have the shape {list(shape)}."
                )
            return value.float()
        if ".lora_B." in name:
            return torch.zeros(shape)
        seed_by(torch.device("cpu"), self.seed, name)
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))


def _keys(targets: frozenset[str], model: nn.Module, naming: Naming, has_dora: bool) -> dict[str, str]:
    keys = {}
    for target, module in lora_targets.peft_modules(targets, model).items():
        for matrix in _MATRICES:
            keys[f"{target}.{matrix}.default.weight"] = f"{naming(module)}.{matrix}.weight"
        if has_dora:
            keys[f"{target}.{dora.MAGNITUDE}.default.weight"] = f"{naming(module)}.{dora.MAGNITUDE}"
    return keys
