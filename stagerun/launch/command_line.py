"""What `torchx run` was told. TorchX gives a component none of it, and some checks depend on it."""

import argparse
import os
import sys

from torchx.runner.config import get_config
from torchx.schedulers import get_default_scheduler_name
from torchx.util.types import to_dict


def in_torchx_run() -> bool:
    return os.environ.get("TORCHX_CONTEXT_NAME") == "cli_run" and "torchx.cli.cmd_run" in sys.modules


def command_line() -> argparse.Namespace | None:
    if not in_torchx_run() or "run" not in sys.argv or "--stdin" in sys.argv:
        return None
    parser = argparse.ArgumentParser(add_help=False)
    default = get_config("cli", "run", "scheduler") or get_default_scheduler_name()
    parser.add_argument("-s", "--scheduler", default=default)
    parser.add_argument("-cfg", "--scheduler_args", dest="cfg", type=to_dict, default={})
    parser.add_argument("--dryrun", action="store_true")
    parser.add_argument("--workspace")
    parser.add_argument("--parent_run_id")
    parser.add_argument("component", nargs=argparse.REMAINDER)
    return parser.parse_known_args(sys.argv[sys.argv.index("run") + 1 :])[0]
