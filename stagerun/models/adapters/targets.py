"""What LoRA can adapt in a model, and what peft calls each of those."""

from collections.abc import Collection, Iterable
from typing import Any

from stagerun.common.errors import JobError, suggestion
from stagerun.models import wrappers
from stagerun.models.classifier import wants_head
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.experts import stacked
from stagerun.models.quantization.holding import is_linear
from stagerun.models.vision import parts as vision
from stagerun.spec.keys.model import names_vision

OF_EXPERTS = ".adapters."
"""Separates the module from the weight's name, in a target that is a stack of experts."""

# peft refuses an adapter that targets out_proj in these models.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# What other tools call the parts of an expert.
_IN_EXPERTS = ("gate_proj", "up_proj", "w1", "w2", "w3")
# In training Gemma 3n reads this layer's weight, and would pass over an adapter.
_NEVER_CALLED = ".altup.correction_coefs"


def linears(model: Any) -> list[str]:
    name, layers = find_layers(model)
    return [name for name, module in layers.named_modules(prefix=name) if is_linear(module)]


def vision_linears(model: Any, words: Collection[str] = vision.WORDS) -> list[str]:
    names = sorted(name for word in words for name in vision.modules_of(model, word))
    return [name for name in names if is_linear(model.get_submodule(name))]


def expert_stacks(model: Any) -> list[str]:
    name, layers = find_layers(model)
    modules = layers.named_modules(prefix=name)
    return [name + OF_EXPERTS + leaf for name, module in modules for leaf in stacked.weights_of(module)]


def parameter_name(stack: str) -> str:
    return stack.replace(OF_EXPERTS, ".")


def refused_by_peft(model: Any, targets: Collection[str]) -> list[str]:
    is_mamba = model.config.model_type in _MAMBA_TYPES
    return [name for name in targets if is_mamba and name.endswith(".out_proj")]


def adapted_in(tensors: Iterable[str]) -> list[str]:
    """The targets that have an adapter's matrices among these names."""
    return sorted({name.rpartition(".lora_")[0] for name in tensors} - {""})


def chosen(model: Any, words: list[str]) -> frozenset[str]:
    """The targets that the words of model.lora.targets name."""
    all_linears, stacks = linears(model), expert_stacks(model)
    usual = {name for name in all_linears if not name.endswith(_NEVER_CALLED)}
    usual -= set(refused_by_peft(model, usual))
    targets = set() if words else usual
    for word in words:
        found = [name for name in all_linears if name.endswith(f".{word}")]
        if names_vision(word):
            found = vision_linears(model, [word]) or [
                it for it in vision_linears(model) if it.endswith(f".{word}")
            ]
        found = found or [name for name in stacks if parameter_name(name).endswith(f".{word}")]
        found = found or {"all": [*usual, *stacks], "all-linear": list(usual), "experts": stacks}.get(
            word, []
        )
        if not found:
            raise JobError(f"model.lora.targets: {_why_unknown(word, all_linears, stacks)}")
        targets.update(found)
    return frozenset(targets)


def _why_unknown(word: str, linears: list[str], stacks: list[str]) -> str:
    if word.startswith("experts") and not stacks:
        return f"this model has no stacked experts that can be adapted. Remove {word}."
    if word in vision.WORDS:
        return f"no linear layer is in this model's {word}. model.unfreeze={word} trains it in full."
    known = sorted({name.rpartition(".")[2] for name in linears})
    hint = suggestion(word, [*known, "experts"] if stacks else known)
    if stacks and word in _IN_EXPERTS:
        hint = " The experts' weights are stacked: name experts in its place."
    others = "experts, and all for both" if stacks else "all"
    return f"no linear layer is named {word!r}.{hint} They are {', '.join(known)}. It also takes {others}."


def source_class_model(config: Any, running: Any) -> Any:
    """The model that peft would put an adapter on. It is on the meta device."""
    return running if wants_head(config) else wrappers.model_around(config) or running


def peft_modules(targets: Collection[str], model: Any) -> dict[str, str]:
    """For each target, the module that has its matrices in peft's file, in the running model's names.

    peft wraps a module of experts once for each adapted weight, with the first weight innermost.
    """
    names = {name: name for name in targets if OF_EXPERTS not in name}
    for module in {name.partition(OF_EXPERTS)[0] for name in targets if OF_EXPERTS in name}:
        own = model.get_submodule(module).named_parameters(recurse=False)
        adapted = [name for leaf, _ in own if (name := module + OF_EXPERTS + leaf) in targets]
        names |= {name: module + ".base_layer" * depth for depth, name in enumerate(reversed(adapted))}
    return names


def described(model: Any, targets: Collection[str]) -> str:
    stacks = set(expert_stacks(model))
    text = f"{len(set(targets) - stacks)} linear layers"
    if adapted := stacks & set(targets):
        return f"{text} and {len(adapted)} stacks of experts"
    return f"{text}, and on no stacked expert. model.lora.targets=all adds those" if stacks else text


def shortest(names: Collection[str], among: Collection[str], parts: int) -> list[str]:
    """The names' last parts, which peft matches by suffix, or the full names if those are ambiguous."""
    endings = {".".join(name.split(".")[-parts:]) for name in names}
    matched = {name for name in among if name.endswith(tuple(f".{ending}" for ending in endings))}
    return sorted(endings if matched == set(names) else names)
