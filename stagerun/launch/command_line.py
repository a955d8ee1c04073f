"""The scheduler and options that a job is submitted with, and refusing a job without a traceback.

TorchX tells a component nothing about the submission, but the checks before the queue depend on it.
"""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Container, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torchx.runner import config
from torchx.schedulers import get_default_scheduler_name
from torchx.specs.finder import ComponentValidationException

from stagerun.common.errors import JobError
from stagerun.launch.env_flags import unquoted


class CommandLine(NamedTuple):
    scheduler: str = ""
    """Empty when a program calls a component directly."""
    cfg: Mapping[str, Any] = {}
    dryrun: bool = False

    def options(self) -> dict[str, Any]:
        """`cfg`, completed from .torchxconfig."""
        options = dict(self.cfg)
        if self.scheduler:
            config.apply(self.scheduler, options)
        return options


_from_python: ContextVar[CommandLine] = ContextVar("the Python API's submission")


@contextlib.contextmanager
def as_if_typed(scheduler: str, cfg: Mapping[str, Any]) -> Iterator[None]:
    """For the Python API, which has no command line."""
    token = _from_python.set(CommandLine(scheduler, cfg))
    try:
        yield
    finally:
        _from_python.reset(token)


def in_torchx_run() -> bool:
    return os.environ.get("TORCHX_CONTEXT_NAME") == "cli_run" and "torchx.cli.cmd_run" in sys.modules


def command_line() -> CommandLine:
    if not in_torchx_run() or "run" not in sys.argv or "--stdin" in sys.argv:
        return _from_python.get(CommandLine())
    parser = argparse.ArgumentParser(add_help=False)
    default = config.get_config("cli", "run", "scheduler") or get_default_scheduler_name()
    parser.add_argument("-s", "--scheduler", default=default)
    parser.add_argument("-cfg", "--scheduler_args", type=split_cfg, default={})
    parser.add_argument("--dryrun", action="store_true")
    parser.add_argument("--workspace")
    parser.add_argument("--parent_run_id")
    parser.add_argument("component", nargs=argparse.REMAINDER)
    flags, _ = parser.parse_known_args(sys.argv[sys.argv.index("run") + 1 :])
    return CommandLine(flags.scheduler, flags.scheduler_args, flags.dryrun)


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
    return {found[2]: unquoted(text[found.end() : end]) for found, end in zip(starts, ends, strict=False)}


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turns a JobError into the one exception that `torchx run` prints without a traceback."""
    try:
        yield
    except JobError as error:
        raise ComponentValidationException(str(error)) from None
