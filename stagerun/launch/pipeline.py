"""Checks a pipeline job before the queue, and puts it, resolved, into an AppDef."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torchx
from torchx import specs
from torchx.specs.builders import component_args_from_str

from stagerun.common.environment import NO_MALLOC_CACHE, TUNABLES
from stagerun.common.masking import mask_logs
from stagerun.data.read.files import is_hub_name
from stagerun.launch.buckets import Reach
from stagerun.launch.builtin_schedulers import fitted
from stagerun.launch.code_names import check_code
from stagerun.launch.command_line import command_line, in_torchx_run
from stagerun.launch.job_paths import JobPaths, within
from stagerun.launch.names import slug
from stagerun.launch.names_in_model import check_names
from stagerun.launch.resources import Demand
from stagerun.launch.torchrun import Nodes, torchrun_app
from stagerun.preflight.checks import check_job
from stagerun.preflight.stored_keys import as_resumed_on_disk, as_run
from stagerun.spec.job import INPUT_KEYS, Job, Kind, inputs_in
from stagerun.spec.load import load_command
from stagerun.spec.origin import (
    is_checkpoint,
    local_adapter_config,
    with_keys_of_local_adapter,
    with_model_behind_checkpoint,
)
from stagerun.storage.places import local_path, place
from stagerun.tasks.registry import tasks_with_key

# With any of these options, the workers may be able to import other modules than this process can.
_CHANGE_MODULES = ("setup", "env", "command_prefix", "command_template", "python_prefix", "dependency")


def pipeline_app(
    kind: Kind, component: Callable[..., specs.AppDef], arguments: dict[str, Any]
) -> specs.AppDef:
    """`arguments` are those that `component` was called with."""
    options = dict(arguments)
    if in_torchx_run():
        mask_logs()
    overrides, late_flags = _separate(options.pop("overrides"))
    if late_flags:
        options = component_args_from_str(component, late_flags, config=options).kwargs
    flags = {flag: options.pop(flag) for flag in ("config", "model", "data", "out")}
    job, given = command = load_command(
        kind, overrides, as_resumed=functools.partial(as_resumed_on_disk, kind), **flags
    )
    words = ["--given", ",".join(sorted(given)), "--resolved", json.dumps(job.model_dump())]
    if options["name"].endswith("/") or not options["name"]:
        options["name"] += slug(os.path.basename(job.out))
    app = torchrun_app(words, m=f"stagerun.apps.{kind}", needs_stagerun=True, **options)
    role = app.roles[0]
    on_gpus = job.device == "cuda" or (job.device == "auto" and role.resource.gpu > 0)
    if (job.parallel.shard or job.parallel.recompute or job.parallel.memory_gb) and not on_gpus:
        role.env.setdefault(TUNABLES, NO_MALLOC_CACHE)
    nodes = Nodes.parse(options["j"], options["h"])
    sees = functools.partial(_same_for_workers, role=role, buckets=Reach(role))
    job = as_run(command, kind, sees)
    check_job(job, kind, nodes.rank_counts, sees)
    check_code(job, kind, sees, _has_our_modules(role))
    is_out_of_reach = not (local_path(job.model.name) or sees(job.model.name))
    behind = job if is_out_of_reach else with_model_behind_checkpoint(job)
    name = behind.model.name
    if kind == "train" and job.model.name and sees(name) and not is_checkpoint(name):
        check_names(behind)
    JobPaths(job.out, _input_paths(job, kind), str(job.data.cache_folder())).note_in(role)
    sized = with_keys_of_local_adapter(behind) if kind == "train" else behind
    demand = Demand(sized, kind, nodes.least, nodes.most, nodes.processes, options["h"], nodes.rank_counts)
    return fitted(app, demand)


def _input_paths(job: Job, kind: Kind) -> list[str]:
    """The files and folders that the nodes must be able to read."""
    sources = dict.fromkeys(path for _, path, _ in job.data.sources(kind == "train"))
    paths = [path for path in sources if local_path(path) and not is_hub_name(path)]
    paths += _model_folders(job)
    for name in (it for key in INPUT_KEYS if _is_for(key, job, kind) for it in inputs_in(job, key)):
        paths += _model_folders(job.with_keys({"model.name": name}))
    return paths


def _is_for(key: str, job: Job, kind: Kind) -> bool:
    return job.task_name(kind) in tasks_with_key(kind, key)


def _model_folders(job: Job) -> list[str]:
    """With the model that an adapter or a checkpoint needs."""
    name = job.model.name
    if not os.path.isabs(name) or (is_checkpoint(name) and not os.path.exists(name)):
        return []
    if is_checkpoint(name):
        return [name, *_model_folders(with_model_behind_checkpoint(job))]
    base = local_adapter_config(Path(name)).get("base_model_name_or_path") or ""
    return [name, base] if os.path.isabs(base) and os.path.exists(base) else [name]


def _has_our_modules(role: specs.Role) -> bool:
    """Whether the workers can import exactly what this process can."""
    command = command_line()
    is_local = command.scheduler in ("local_durable", "local_cwd")
    if not is_local or role.image != torchx.IMAGE or "PYTHONPATH" in role.env:
        return False
    return not any(map(command.options().get, _CHANGE_MODULES))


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


def _same_for_workers(path: str, role: specs.Role, buckets: Reach) -> bool:
    """Whether `path` can be checked here. Not if a mount, an image or an earlier job may yet provide it."""
    command = command_line()
    waits = "dependency" in command.cfg
    if not local_path(path):
        url = place(path)
        return buckets.sees(url) and (not waits or url.exists())
    if any(within(path, mount.dst_path) for mount in role.mounts):
        return False
    elsewhere = (waits or command.scheduler == "k8s") and not is_hub_name(path)
    return (role.image == torchx.IMAGE and not elsewhere) or os.path.exists(path)
