"""Decides what trains, from the job's keys and any stored adapter."""

from collections.abc import Collection, Iterator
from typing import Any

from stagerun.common.errors import JobError
from stagerun.models import wrappers
from stagerun.models.adapters import targets as lora_targets
from stagerun.models.adapters.lora import Adapter
from stagerun.models.adapters.patterns import aliases, end_names, matching
from stagerun.models.adapters.peft_folder import ROWS_KEY, PeftFolder
from stagerun.models.adapters.tuning import TokenRows, Tuning
from stagerun.models.classifier import HEAD, wants_head
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.vision import parts as vision
from stagerun.models.weights.source import ModelSource
from stagerun.spec.job import Job
from stagerun.spec.key_rules import split_list
from stagerun.spec.keys.model import names_vision
from stagerun.tasks.registry import key_for


def tuning_for_inference(source: ModelSource, model: Any) -> Tuning:
    if not source.adapter:
        return Tuning(model)
    folder = PeftFolder(source, model)
    adapter = Adapter.stored(folder, model, source, None)
    rows = tuple(_token_rows(model, folder, [], set()))
    return Tuning(model, frozenset(), adapter, rows, _take_whole_tensors(folder, adapter, source, model))


def tuning_for_training(
    source: ModelSource, model: Any, job: Job, adapted: Collection[str] | None = None
) -> Tuning:
    """`adapted` holds the LoRA targets of a resumed run. They win over what the keys now choose."""
    keys, own = job.model, aliases(model)
    frozen = matching(model, "model.freeze", keys.freeze)
    in_full = _of_the_text_model(model, matching(model, "model.unfreeze", keys.unfreeze))
    # The tower and the projector train only where a pattern is meant for them, as `norms` is not.
    of_vision = {
        name for name in own if name.startswith(tuple(f"{it}." for it in vision.vision_modules(model)))
    }
    meant = ",".join(filter(names_vision, split_list(keys.unfreeze)))
    in_full |= of_vision & matching(model, "model.unfreeze", meant)
    if wants_head(model.config):
        in_full.add(HEAD)
    if not (keys.lora.rank or source.adapter):
        in_full |= own.keys() - frozen - (of_vision if keys.init == "pretrained" else set())
        rows = tuple(_token_rows(model, None, source.new_tokens, in_full))
        return _checked(Tuning(model, frozenset(in_full | {it.name for it in rows}), rows=rows))
    saved_modules = _whole_modules(model, in_full)
    named = lora_targets.chosen(model, split_list(keys.lora.targets))
    folder, replaced = PeftFolder(source, model) if source.adapter else None, frozenset[str]()
    if folder:
        adapter = Adapter.stored(folder, model, source, keys.lora.dropout)
        _require_same_form(adapter, named - _targets_in(named, frozen | in_full), named, in_full, job)
        replaced = _take_whole_tensors(folder, adapter, source, model)
        listed = {name for name in replaced if folder.trains(name)}
        in_full |= {first for first, names in own.items() if listed.intersection(names)} - frozen
    else:
        # None may be left if the model has changed. The resume check then refuses the job.
        kept = frozenset(adapted or ()) & {
            *lora_targets.linears(model),
            *lora_targets.vision_linears(model),
            *lora_targets.expert_stacks(model),
        }
        targets = kept or named - _targets_in(named, frozen | in_full)
        if not targets:
            given = " or ".join(f"model.{key}" for key in ("freeze", "unfreeze") if getattr(keys, key))
            raise JobError(f"LoRA has no layer to adapt: all its targets are in {given}. Name fewer there.")
        adapter = Adapter.new(keys.lora, targets, model, source, job.train.seed)
    rows = tuple(_token_rows(model, folder, source.new_tokens, in_full))
    resting = adapter.names_in(_targets_in(adapter.targets | set(adapter.ends), frozen))
    trained = in_full | (adapter.keys.keys() - resting) | {it.name for it in rows}
    return _checked(Tuning(model, frozenset(trained), adapter, rows, replaced, saved_modules))


def _checked(tuning: Tuning) -> Tuning:
    if not tuning.trained:
        raise JobError("model.freeze leaves nothing to train. Name what trains in model.unfreeze.")
    return tuning


def _targets_in(targets: frozenset[str], weights: set[str]) -> frozenset[str]:
    return frozenset(it for it in targets if {f"{it}.weight", lora_targets.parameter_name(it)} & weights)


def _of_the_text_model(model: Any, names: set[str]) -> set[str]:
    """Leaves out vision and audio towers."""
    if not wrappers.is_wrapper(model.config):
        return names
    backbone = find_layers(model)[0].rpartition(".")[0]
    inside = tuple(f"{name}." for name in (backbone, *end_names(model), "score"))
    return {name for name in names if name.startswith(inside) and not wrappers.TOWER.search(name)}


def _whole_modules(model: Any, in_full: set[str]) -> tuple[str, ...]:
    """The outermost modules that hold these parameters, for peft's `modules_to_save`."""
    own = aliases(model)
    names = {name for first in in_full for name in own[first]}
    modules = {name.rpartition(".")[0] for name in names}
    for module in sorted(modules):
        for name, _ in model.get_submodule(module).named_parameters(module):
            if name not in names:
                raise JobError(
                    f"model.unfreeze names part of {module}, and not {name}. "
                    "A peft adapter holds only whole modules, so name all of it."
                )
    return tuple(sorted(it for it in modules if not it.startswith(tuple(f"{outer}." for outer in modules))))


def _require_same_form(
    adapter: Adapter, least: frozenset[str], most: frozenset[str], in_full: set[str], job: Job
) -> None:
    advice = "Remove that key, or merge the adapter first, with `stagerun export --merge`."
    if job.model.lora.targets and not least <= adapter.targets <= most:
        raise JobError(f"{job.model.name} is an adapter of other layers than model.lora.targets. {advice}")
    for target in sorted(_targets_in(adapter.targets | set(adapter.ends), in_full)):
        raise JobError(f"model.unfreeze names {target}, which {job.model.name} adapts. {advice}")


def _take_whole_tensors(
    folder: PeftFolder, adapter: Adapter, source: ModelSource, model: Any
) -> frozenset[str]:
    """Makes the source use the adapter's whole tensors, and refuses any that the model lacks."""
    held = model.state_dict()
    for name, (_, stored) in folder.whole.items():
        # `given` already has a table that this job has grown further, and a new classifier's head.
        if source.given.setdefault(name, stored) is stored and stored.shape != held[name].shape:
            raise folder.refusal(f"its {name} has the shape {list(stored.shape)}")
    known = {*adapter.keys.values(), *(key for key, _ in folder.whole.values())}
    known |= {folder.naming(name) + ROWS_KEY for name in end_names(model) if name}
    for key in sorted(folder.tensors.keys() - known):
        if key == HEAD:
            key = key_for("train", "classifier")
            raise JobError(f"{source.adapter} is a classifier's adapter. Set {key}.")
        # A classifier does not use the language model's head.
        if not (wants_head(model.config) and "lm_head." in key):
            raise folder.refusal(f"the model has no place for its {key}")
    return frozenset(folder.whole)


def _token_rows(
    model: Any, folder: PeftFolder | None, new: list[int], in_full: set[str]
) -> Iterator[TokenRows]:
    """The trainable rows of each frozen table. A table that trains in full needs none."""
    ends = [name for name in end_names(model) if name]
    if new and len(ends) < 2 and not wants_head(model.config):
        raise JobError("This model's head is no module of its own, so new tokens cannot train in it.")
    for first, names in aliases(model).items():
        modules = tuple(
            name.removesuffix(".weight") for name in names if name.removesuffix(".weight") in ends
        )
        tokens: tuple[int, ...] = ()
        stored = None
        if folder and (holder := next((name for name in modules if name in folder.rows), None)):
            tokens, stored = folder.rows[holder], folder.tensors.get(folder.naming(holder) + ROWS_KEY)
            if stored is None:
                raise folder.refusal(f"it lacks the rows of {holder} that it says it trains")
            if first in in_full:
                raise JobError(
                    f"The adapter trains single rows of {holder}, so that cannot also train in full. Take it "
                    "out of model.unfreeze, or start from what `stagerun export --merge` gives."
                )
        tokens = tuple(dict.fromkeys([*tokens, *new]))
        if modules and tokens and first not in in_full:
            yield TokenRows(modules, tokens, stored)
