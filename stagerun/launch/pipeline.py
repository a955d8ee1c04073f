"""Validates a pipeline job and seals it into an AppDef."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import torchx
from torchx import specs
from torchx.specs.builders import component_args_from_str

from stagerun.data.read.files import is_hub_name
from stagerun.environment import NO_MALLOC_CACHE, TUNABLES
from stagerun.launch.builtin_schedulers import fitted
from stagerun.launch.command_line import command_line
from stagerun.launch.job_paths import JobPaths, within
from stagerun.launch.resources import Demand
from stagerun.launch.torchrun import layout, rank_counts, torchrun_app
from stagerun.preflight import check_job
from stagerun.spec.job import Kind
from stagerun.spec.load import load_job


def pipeline_app(
    kind: Kind, component: Callable[..., specs.AppDef], arguments: dict[str, Any]
) -> specs.AppDef:
    """`arguments` are those that `component` was called with."""
    options = dict(arguments)
    overrides, late_flags = _separate(options.pop("overrides"))
    if late_flags:
        options = component_args_from_str(component, late_flags, config=options).kwargs
    job = load_job(
        kind, overrides, **{flag: options.pop(flag) for flag in ("config", "model", "data", "out")}
    )
    resolved = json.dumps(job.model_dump())
    app = torchrun_app(["--resolved", resolved], m=f"stagerun.apps.{kind}", needs_stagerun=True, **options)
    role = app.roles[0]
    on_gpus = job.device == "cuda" or (job.device == "auto" and role.resource.gpu > 0)
    if (job.parallel.shard or job.parallel.recompute or job.parallel.memory_gb) and not on_gpus:
        role.env.setdefault(TUNABLES, NO_MALLOC_CACHE)
    least, most, processes = layout(options["j"], options["h"])
    ranks = rank_counts(options["j"], options["h"])
    check_job(job, kind, ranks, sees=lambda path: _same_for_workers(path, role))
    data = [job.data.path, job.data.eval_path if kind == "train" else None]
    paths = [path for path in dict.fromkeys(data) if path and not is_hub_name(path)]
    paths += [job.model.name] if os.path.isabs(job.model.name) else []
    JobPaths(job.out, paths, str(job.data.cache_folder())).note_in(role)
    return fitted(app, Demand(job, kind, least, most, processes, options["h"], ranks))


def _separate(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """TorchX stops parsing flags at the first key=value, and hands the rest over as typed."""
    overrides, flags = [], []
    remaining = iter(word for word in words if word != "--")
    for word in remaining:
        if not word.startswith("-"):
            overrides.append(word)
        elif "=" in word or (value := next(remaining, None)) is None:
            flags.append(word)
        else:
            flags += [word, value]
    return overrides, flags


def _same_for_workers(path: str, role: specs.Role) -> bool:
    """A path that a mount, a volume, an image or an earlier job may bring can only be checked there."""
    if any(within(path, mount.dst_path) for mount in role.mounts):
        return False
    command = command_line()
    elsewhere = (
        command and ("dependency" in command.cfg or command.scheduler == "k8s") and not is_hub_name(path)
    )
    return (role.image == torchx.IMAGE and not elsewhere) or os.path.exists(path)
