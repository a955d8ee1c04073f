"""Finds and turns off all that makes a model's training pass random."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

# GPT-2's config also has a rate for a summary head, which no model of ours has.
_NOISE = re.compile(r"^(?!summary_).*(dropout|pdrop|drop_path|jitter)")


def is_on(model: nn.Module) -> bool:
    return any(getattr(holder, name) for holder, name in _rates(model))


def turn_off(model: nn.Module) -> None:
    """`model.eval()` would do too much: some models then take paths that have no backward pass."""
    for holder, name in list(_rates(model)):
        setattr(holder, name, 0.0)


def _rates(model: nn.Module) -> Iterator[tuple[Any, str]]:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            yield module, "p"
        for holder in (module, getattr(module, "config", None)):
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, float) and _NOISE.search(name):
                    yield holder, name
