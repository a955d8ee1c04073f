"""Whichever scheduler this host has."""

import logging
import shutil
from collections.abc import Mapping
from typing import Any

from torchx import specs
from torchx.runner import config

from stagerun.schedulers.base import BaseScheduler
from stagerun.schedulers.bsub import BsubScheduler
from stagerun.schedulers.local_durable import LocalDurableScheduler
from stagerun.schedulers.sbatch import SbatchScheduler


def chosen() -> str:
    return next(filter(shutil.which, ("bsub", "sbatch")), "local_durable")


def create_scheduler(session_name: str, **_: object) -> BaseScheduler:
    name = chosen()
    base: Any = {"bsub": BsubScheduler, "sbatch": SbatchScheduler}.get(name, LocalDurableScheduler)

    class AutoScheduler(base):
        def submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
            why = "has neither bsub nor sbatch" if name == "local_durable" else f"has {name}"
            logging.getLogger("stagerun").warning("This host %s, so the scheduler is %s.", why, name)
            options = dict(cfg)
            config.apply(name, options)
            if name == "local_durable":
                # As on a cluster, `torchx run` returns at once, unless it is given --log or --wait.
                options.setdefault("detach", True)
            return super().submit_dryrun(app, options)

    return AutoScheduler(session_name)
