"""What `torchx run`, or the Python API, was told. TorchX gives a component none of it, and checks need it."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Container, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torchx.runner.config import get_config
from torchx.schedulers import get_default_scheduler_name

from stagerun.common.errors import JobError

_told: ContextVar[argparse.Namespace | None] = ContextVar("told in Python", default=None)


@contextlib.contextmanager
def as_if_typed(scheduler: str, cfg: Mapping[str, Any]) -> Iterator[None]:
    token = _told.set(argparse.Namespace(scheduler=scheduler, cfg=cfg, dryrun=False))
    try:
        yield
    finally:
        _told.reset(token)


def in_torchx_run() -> bool:
    return os.environ.get("TORCHX_CONTEXT_NAME") == "cli_run" and "torchx.cli.cmd_run" in sys.modules


def split_cfg(text: str, options: Container[str] = ()) -> dict[str, str]:
    """As TorchX reads -cfg, except that a value may be empty, or hold an = without quotes."""
    starts = [
        found
        for found in re.finditer(r"""'[^']*'|"[^"]*"|(^|[,;])\s*(\w+)\s*=""", text)
        if found[2] and (found[1] != ";" or found[2] in options)
    ]
    if text.strip() and (not starts or starts[0].start()):
        raise JobError(f"-cfg {text} does not start with NAME=VALUE.")
    ends = [found.start() for found in starts[1:]] + [len(text)]
    values = {found[2]: text[found.end() : end].strip() for found, end in zip(starts, ends, strict=False)}
    return {name: re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", value) for name, value in values.items()}


def command_line() -> argparse.Namespace | None:
    if not in_torchx_run() or "run" not in sys.argv or "--stdin" in sys.argv:
        return _told.get()
    parser = argparse.ArgumentParser(add_help=False)
    default = get_config("cli", "run", "scheduler") or get_default_scheduler_name()
    parser.add_argument("-s", "--scheduler", default=default)
    parser.add_argument("-cfg", "--scheduler_args", dest="cfg", type=split_cfg, default={})
    parser.add_argument("--dryrun", action="store_true")
    parser.add_argument("--workspace")
    parser.add_argument("--parent_run_id")
    parser.add_argument("component", nargs=argparse.REMAINDER)
    return parser.parse_known_args(sys.argv[sys.argv.index("run") + 1 :])[0]
