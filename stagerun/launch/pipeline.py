"""Validates a pipeline job and seals it into an AppDef."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import torchx
from torchx import specs
from torchx.specs.builders import component_args_from_str

from stagerun.launch.torchrun import layout, torchrun_app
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
    least, most, processes = layout(options["j"], options["h"])
    ranks = range(least * processes, most * processes + 1, processes)
    check_job(job, kind, ranks, sees=lambda path: _same_for_workers(path, app.roles[0]))
    return app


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
    """A path inside a mount, or one that may be part of the user's image, can only be checked there."""
    if any(PurePath(path).is_relative_to(mount.dst_path) for mount in role.mounts):
        return False
    return role.image == torchx.IMAGE or os.path.exists(path)
