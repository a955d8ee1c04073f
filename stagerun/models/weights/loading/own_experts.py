"""Makes a checkpoint look as if it had only this rank's experts, so that no other is read."""

import functools
from dataclasses import replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.models.quantization.formats import Unscaled
from stagerun.models.quantization.packed import PackedWeight
from stagerun.models.quantization.stored import StoredWeight, Tensors
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.names import Origin


def narrow(name: str, origin: Origin, tensors: Tensors, own: slice, count: int) -> None:
    """`origin` is that of the stack with this name, which has `count` experts."""
    for pattern, keys in origin.keys.items():
        if origin.is_stack and len(keys) == count:
            origin.keys[pattern] = keys[own]
        elif len(keys) == 1 and (narrowed := _narrowed(tensors[keys[0]], own, count)):
            tensors[keys[0]] = narrowed
        else:
            raise JobError(
                f"{name} is stored in a form that cannot be read a few experts at a time. Set parallel.ep=1."
            )


def _narrowed(stored: Any, own: slice, count: int) -> StoredTensor | StoredWeight | Unscaled | None:
    if isinstance(stored, Unscaled):
        inner = _narrowed(stored.stored, own, count)
        return inner and replace(stored, stored=inner)
    if isinstance(stored, StoredTensor):
        return replace(stored, rows=range(count)[own]) if stored.shape[:1] == (count,) else None
    if not isinstance(stored, StoredWeight):
        return None
    read = stored.read
    parts = [it for it in getattr(read, "args", ()) if isinstance(it, StoredTensor)]
    if isinstance(read, functools.partial) and parts and len(parts[0].shape) > 2:
        # Its values and scales are stacks too.
        return replace(
            stored, read=functools.partial(read.func, *(_narrowed(it, own, count) or it for it in read.args))
        )

    def from_whole() -> PackedWeight:
        weight = read().matrices(own)
        return replace(weight, parts={name: part.clone() for name, part in weight.parts.items()})

    return replace(stored, read=from_whole)
