"""A worker's entry point. It sets up signals and the environment before the imports that take seconds."""

import argparse
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagerun.apps.head_start import wait_for_torchrun
from stagerun.common.cgroups import usable_cores
from stagerun.common.imports import without_collection
from stagerun.common.masking import mask_logs
from stagerun.common.signals import StopSignals, die_with_launcher
from stagerun.protocols import DataProvider, ModelProvider, Task
from stagerun.spec.job import KEYS, Job, Kind
from stagerun.spec.key_docs import key_help
from stagerun.spec.load import Command, load_command
from stagerun.spec.resuming import GIVEN_IN_PYTHON


def enter(
    kind: Kind,
    argv: Sequence[str] | None = None,
    *,
    model: ModelProvider | None = None,
    data: DataProvider | None = None,
    task: Task | None = None,
    packing: Mapping[str, Callable[..., Any]] | None = None,
) -> None:
    """`argv` is the command line. The keywords take the place of the keys code.* and packing.*."""
    signals = StopSignals()
    signals.allow_process_pools()
    mask_logs()
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        # torch then aligns large tensors to pages, which fragments the heap less. It reads this only once.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Tensors' sizes vary from pack to pack, which would fragment a GPU's memory.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if (cores := usable_cores()) < (os.cpu_count() or 1):
        # With no launcher to set it, torch would take a thread for each core of the host.
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    parser = argparse.ArgumentParser(prog=f"python -m stagerun.apps.{kind}")
    add_job_arguments(parser, kind)
    parser.add_argument("--given", default=",".join(KEYS), help=argparse.SUPPRESS)
    parser.add_argument("--resolved", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args(argv)
    code = {"model": model, "data": data, "task": task}
    # So that the job is checked, and recorded, as one that has this code.
    arguments.overrides += [f"code.{name}={GIVEN_IN_PYTHON}" for name in code if code[name]]
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        print("Importing torch and transformers.", flush=True)

    with without_collection():
        from stagerun.apps.worker import run_worker
        from stagerun.preflight.stored_keys import as_resumed_on_disk
    wait_for_torchrun()
    die_with_launcher()

    def read_command() -> Command:
        if not arguments.resolved:
            return command_from(arguments, kind, as_resumed=functools.partial(as_resumed_on_disk, kind))
        job = Job.model_validate(json.loads(arguments.resolved))
        return Command(job, frozenset(arguments.given.split(",")))

    run_worker(kind, read_command, signals, code | {"packing": packing or {}})


def command_from(arguments: argparse.Namespace, kind: Kind, **options: Any) -> Command:
    """For the arguments that `add_job_arguments` declares. `options` are those of `load_command`."""
    flags = {flag: getattr(arguments, flag) for flag in ("config", "model", "data", "out")}
    return load_command(kind, arguments.overrides, **flags, **options)


def add_job_arguments(parser: argparse.ArgumentParser, kind: Kind) -> None:
    parser.epilog = f"keys:\n{key_help(kind)}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", help="a YAML job file")
    parser.add_argument("--model", help="hub name or folder of the model")
    parser.add_argument("--data", help="the data")
    parser.add_argument("--out", help="the run folder")
