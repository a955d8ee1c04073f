"""Gives a stage its weights, reading no tensor that another stage needs instead."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from stagerun.errors import JobError
from stagerun.models.skeleton import initialize
from stagerun.models.stage import Stage

# CPU kernels round differently on memory that is not aligned as torch's own, and a resume must be exact.
_ALIGNMENT = 64

Restore = Callable[[dict[str, Tensor]], None]
"""Fills tensors from a checkpoint, by name."""


def load_weights(
    stage: Stage, random_seed: int | None, trainable: bool, restore: Restore | None = None
) -> dict[str, Tensor]:
    """Returns what the optimizer updates: each parameter itself if it is fp32, or else its fp32 master."""
    model = stage.model
    aliases = _aliases(model)
    keep_fp32 = model._get_dtype_plan(stage.skeleton.dtype)
    dtypes = {
        name: torch.float32 if any(part in name for part in keep_fp32) else parameter.dtype
        for name, parameter in model.named_parameters()
    }
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(
            torch.float32 if trainable or random_seed is not None else dtypes[name]
        )
    if restore:
        _allocate(model, aliases)
        restore(dict(model.named_parameters()) | stage.stored_buffers())
    elif random_seed is not None:
        _allocate(model, aliases)
        initialize(model, random_seed)
    else:
        _read(stage, aliases)
    model.to(stage.device).requires_grad_(trainable)
    masters: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        full = parameter.data
        if full.data_ptr() % _ALIGNMENT:
            full = full.clone()
        parameter.data = full.to(dtypes[name])
        if trainable:
            parameter.grad_dtype = torch.float32
            masters[name] = parameter if parameter.dtype == torch.float32 else full
    return masters


def _aliases(model: nn.Module) -> list[list[str]]:
    """The names of each stored tensor. A tied one has several."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _assign(model: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor)


def _read(stage: Stage, aliases: list[list[str]]) -> None:
    model, source = stage.model, stage.skeleton.source
    settings = LoadStateDictConfig(
        dtype=stage.skeleton.dtype, weight_mapping=get_model_conversion_mapping(model)
    )
    report, _ = convert_and_load_state_dict_in_model(model, source.tensors, settings)
    for name, stored, expected in sorted(report.mismatched_keys):
        raise JobError(
            f"{source.name} does not match its config.json: {name} has the shape {list(stored)}, "
            f"not {list(expected)}."
        )
    tensors = model.state_dict(keep_vars=True)
    for names in aliases:
        found = [tensors[name] for name in names if not tensors[name].is_meta]
        if not found:
            cause = report.conversion_errors.get(names[0], "").strip().partition("\n")[0]
            raise JobError(
                f"The weights of {source.name} lack {names[0]}. Is it a whole language model? {cause}"
            )
        if not all(torch.equal(found[0], other) for other in found[1:]):
            raise JobError(
                f"{source.name} ties {' and '.join(names)}, but stores different values for them. "
                "Set tie_word_embeddings to false in its config.json."
            )
        _assign(model, names, found[0])


def _allocate(model: nn.Module, aliases: list[list[str]]) -> None:
    tensors = model.state_dict(keep_vars=True)
    for names in aliases:
        empty = torch.zeros_like(tensors[names[0]], device="cpu")
        _assign(model, names, nn.Parameter(empty) if isinstance(tensors[names[0]], nn.Parameter) else empty)
