"""Which parameters the patterns of model.freeze and model.unfreeze name."""

import re
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from stagerun.common.errors import JobError, suggestion
from stagerun.models import wrappers
from stagerun.models.classifier import wants_head
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.vision import parts as vision
from stagerun.spec.key_rules import split_list


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """All names of each parameter, keyed by its first name. A tied parameter has several."""
    found: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        found.setdefault(parameter, []).append(name)
    return {names[0]: names for names in found.values()}


def end_names(model: Any) -> tuple[str | None, str | None]:
    """The names of the embedding and of the language model's head."""
    names = {module: name for name, module in model.named_modules()}
    return names.get(model.get_input_embeddings()), names.get(model.get_output_embeddings())


def matching(model: Any, key: str, patterns: str | None) -> set[str]:
    """The first names of the matching parameters. A pattern may match anywhere in a dotted name."""
    names, found = aliases(model), set()
    for pattern in split_list(patterns):
        modules = _modules_of_word(model, pattern)
        # Some models have another name for their list of layers.
        spelt = re.sub(r"^layers(?=\.|$)", find_layers(model)[0].rpartition(".")[2], pattern)
        _require_layers(model, key, pattern)
        own = {
            first
            for first, others in names.items()
            for name in others
            if (name.rpartition(".")[0] in modules if modules else _matches(name, spelt))
        }
        if not own:
            parts = dict.fromkeys(it for name in names for it in name.split(".") if not it.isdigit())
            hint = suggestion(pattern, [*parts, "embeddings", "head", "norms"])
            raise JobError(
                f"{key}: no parameter matches {pattern!r}.{hint} Their names are like "
                f"{list(names)[len(names) // 2]}. It also takes embeddings, head and norms."
            )
        found |= own
    return found


def _require_layers(model: Any, key: str, pattern: str) -> None:
    """Refuses a range meant for a deeper model, which could match every layer of this one."""
    count = len(find_layers(model)[1])
    found = re.search(r"(?:^|\.)layers\.(?:\d{1,9}-)?(\d{1,9})(?:\.|$)", pattern)
    if found and int(found[1]) >= count and not wrappers.TOWER.search(pattern):
        raise JobError(f"{key}: {pattern!r} reaches past the last layer. The model has layers 0-{count - 1}.")


def _modules_of_word(model: Any, word: str) -> set[str | None]:
    embedding, head = end_names(model)
    if word in vision.WORDS:
        return set(vision.modules_of(model, word))
    if word == "norms":
        return {name for name, module in model.named_modules() if "Norm" in type(module).__name__}
    if word == "head":
        return {"score" if wants_head(model.config) else head}
    return {embedding} if word == "embeddings" else set()


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.strip(".").split(".")
    starts = range(len(parts) - len(wanted) + 1)
    return any(all(map(_part_matches, parts[start:], wanted)) for start in starts)


def _part_matches(part: str, wanted: str) -> bool:
    if span := re.fullmatch(r"(\d{1,9})-(\d{1,9})", wanted):
        return part.isdigit() and int(span[1]) <= int(part) <= int(span[2])
    return fnmatchcase(part, wanted)
