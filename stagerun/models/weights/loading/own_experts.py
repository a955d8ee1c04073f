"""Makes a checkpoint look as if it had only this rank's experts, so that no other is read."""

import functools
from dataclasses import replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.models.quantization.formats import Unscaled
from stagerun.models.quantization.stored import StoredWeight, Tensors
from stagerun.models.weights.files import StoredTensor
from stagerun.models.weights.names import Origin


def is_divisible(origin: Origin, count: int) -> bool:
    """Whether a stack of so many experts is stored expert by expert, or as one tensor."""
    return all(len(keys) == (count if origin.is_stack else 1) for keys in origin.keys.values())


class OwnExperts:
    """It changes the origins and the tensors in place."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._whole_keys: dict[str, dict[str | None, list[str]]] = {}
        self._whole_tensors: Tensors = {}

    def narrow(self, name: str, origin: Origin, own: slice, count: int) -> None:
        """`origin` is that of the stack with this name. A later call may choose other experts."""
        for pattern, keys in self._whole_keys.setdefault(name, dict(origin.keys)).items():
            whole = self._whole_tensors.setdefault(keys[0], self._tensors[keys[0]])
            if origin.is_stack and len(keys) == count:
                origin.keys[pattern] = keys[own]
            elif len(keys) == 1 and (narrowed := _narrowed(whole, own, count)):
                self._tensors[keys[0]] = narrowed
            else:
                raise JobError(
                    f"{name} is not stored as {count} experts that can be read a few at a time. "
                    "Check that config.json is its own. If it is, set parallel.ep=1."
                )


def _narrowed(stored: Any, own: slice, count: int) -> StoredTensor | StoredWeight | Unscaled | None:
    if isinstance(stored, Unscaled):
        inner = _narrowed(stored.stored, own, count)
        return inner and replace(stored, stored=inner)
    if isinstance(stored, StoredTensor):
        return replace(stored, rows=range(count)[own]) if stored.shape[:1] == (count,) else None
    if not isinstance(stored, StoredWeight):
        return None
    if stored.read_some:
        return replace(stored, read=functools.partial(stored.read_some, own, count))
    read = stored.read
    parts = [it for it in getattr(read, "args", ()) if isinstance(it, StoredTensor)]
    if isinstance(read, functools.partial) and parts and len(shape := parts[0].shape) > 2:
        # Its values and scales are stacks too.
        if shape[0] != count:
            return None
        return replace(
            stored, read=functools.partial(read.func, *(_narrowed(it, own, count) or it for it in read.args))
        )
    return None
