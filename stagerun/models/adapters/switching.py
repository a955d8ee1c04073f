"""Switches off, in a built model, its adapter or its dropout."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from stagerun.models.experts.adapter import ExpertsAdapter

_NOISE = re.compile(r"dropout|pdrop|drop_path|jitter")


@contextlib.contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """peft's `disable_adapter` would also change which parameters train."""
    from peft.tuners.lora import LoraLayer

    layers: list[Any] = [it for it in model.modules() if isinstance(it, LoraLayer | ExpertsAdapter)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def remove_dropout(model: nn.Module) -> None:
    """Evaluation mode would do more: in it, some models take paths that have no backward pass."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", None)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and _NOISE.search(name):
                    setattr(holder, name, 0.0)
