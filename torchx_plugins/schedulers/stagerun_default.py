"""Keeps TorchX's default scheduler what it would be without stagerun.

TorchX's default is the first plugin that it finds, and it looks in this namespace before it looks at entry
points, where stagerun's schedulers are. So this module registers the former default, under its own name.
"""

import importlib
import pkgutil
import sys
from importlib.metadata import entry_points
from typing import Any

from torchx.plugins import register
from torchx.schedulers import DEFAULT_SCHEDULER_MODULES


def _displaced_default() -> str | None:
    neighbours = [module.name for module in pkgutil.iter_modules(sys.modules[__package__].__path__)]
    points = list(entry_points(group="torchx.schedulers"))
    others = [point for point in points if not point.value.startswith("stagerun.")]
    if len(neighbours) > 1 or points[:1] == others[:1]:
        return None
    # Another package's entry point replaces our factory, and takes its place in the order.
    return others[0].name if others else next(iter(DEFAULT_SCHEDULER_MODULES))


if _name := _displaced_default():

    @register.scheduler(name=_name)
    def create_scheduler(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module(DEFAULT_SCHEDULER_MODULES[_name]).create_scheduler(*args, **kwargs)
