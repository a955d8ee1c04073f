"""Registers stagerun's schedulers with TorchX, and keeps its default what it would be without them.

TorchX's default is the first plugin that it finds. It reads this namespace's modules, then its folders that
have no __init__.py, as this one, and then the entry points. Within a module, it takes the names in order.
"""

import logging
import os
import pkgutil
import sys
from importlib.metadata import entry_points
from typing import Any

from torchx.plugins import register
from torchx.schedulers import DEFAULT_SCHEDULER_MODULES

_OURS = {
    "auto": "stagerun.schedulers.auto:create_scheduler",
    "bsub": "stagerun.schedulers.bsub:BsubScheduler",
    "k8s": "stagerun.schedulers.k8s.scheduler:K8sScheduler",
    "local_durable": "stagerun.schedulers.local_durable:LocalDurableScheduler",
    "sbatch": "stagerun.schedulers.sbatch:SbatchScheduler",
}


def _registered(name: str) -> Any:
    # Every `torchx` command imports this module, so a scheduler's module is imported only when it is used.
    def create_scheduler(*args: Any, **kwargs: Any) -> Any:
        factory = _OURS.get(name) or f"{DEFAULT_SCHEDULER_MODULES[name]}:create_scheduler"
        return pkgutil.resolve_name(factory)(*args, **kwargs)

    return register.scheduler(name=name)(create_scheduler)


def _displaced_default() -> str | None:
    """The scheduler that would be the default without us. None if a plugin before ours already is."""
    for name, module in list(sys.modules.items()):
        is_neighbour = name.startswith("torchx_plugins.schedulers.") and name != __name__
        if is_neighbour and any(hasattr(it, "_plugin_name") for it in vars(module).values()):
            return None
    points = list(entry_points(group="torchx.schedulers"))
    if not points or os.environ.get("TORCHX_PLUGINS_SOURCE") == "1":
        return next(iter(DEFAULT_SCHEDULER_MODULES))
    # The other package's entry point replaces our factory, and takes its place in the order.
    return points[0].name


_default = _displaced_default()
# TorchX warns when an entry point replaces a factory of ours, which is just what we want of it.
logging.getLogger("torchx.plugins._registry").addFilter(
    lambda record: not (__name__ in str(record.args) and "the entry point wins" in record.getMessage())
)
a_default = _registered(_default) if _default and _default not in _OURS else None
auto, bsub, k8s, local_durable, sbatch = map(_registered, _OURS)
