"""AppDefs that start ranks, built on TorchX's `dist.torchrun`."""

import contextlib
import random
import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchx import specs
from torchx.components import dist
from torchx.components.structured_arg import StructuredJArgument

from stagerun.common.environment import NEEDS_GPU, NODE_RANKS
from stagerun.common.errors import NO_GPU_FOR_A_PROGRAM, JobError
from stagerun.launch.env_flags import check_mounts, read_pairs
from stagerun.spec.nodes import ranks_of_nodes

# For an image that may lack stagerun. Any other status, as when python3 lacks torch, proves nothing.
_NO_GPU_STATUS = 3
_FIND_GPU = (
    "import sys, torch; "
    f"sys.exit(0 if getattr(torch, 'accelerator', torch.cuda).is_available() else {_NO_GPU_STATUS})"
)
# What apps/torchrun.py does for one node. Before 2.1, torch's store takes no socket.
_OWNS_TORCHRUN = (
    "import importlib.metadata as m, shutil, sysconfig; "
    "assert shutil.which('torchrun') == sysconfig.get_path('scripts') + '/torchrun'; "
    "assert [int(n) for n in m.version('torch').split('.')[:2]] >= [2, 1]"
)
_TORCHRUN_ON_LOOPBACK = (
    "import os, socket, sys; sys.path[:] = filter(None, sys.path); "
    "from torch.distributed import TCPStore, run; "
    "[os.environ.setdefault(it + '_SOCKET_IFNAME', 'lo') for it in ('GLOO', 'NCCL')]; "
    "own = socket.create_server(('127.0.0.1', 0)); address = own.getsockname(); "
    "store = TCPStore(*address, is_master=True, multi_tenant=True, master_listen_fd=own.detach()); "
    "flags = run.parse_args(sys.argv[1:]); "
    "flags.rdzv_backend, flags.rdzv_endpoint = 'static', '%s:%d' % address; run.run(flags)"
).replace("'", '"')


def literal(text: str) -> str:
    """TorchX, and then torchrun, expand macros in what they pass on, and turn `$$` into `$`."""
    return text.replace("$", "$$")


def layout(j: str, h: str | None) -> tuple[int, int, int]:
    """The least and most nodes, and the processes on each, or on the largest."""
    if "," in j:
        sizes = ranks_of_nodes(j)
        return len(sizes), len(sizes), max(sizes)
    j = j.strip().lower()
    nodes, colon, most = j.partition(":")
    try:
        if h is not None and (most if colon else nodes).isdigit():
            j = f"{j}x{StructuredJArgument.parse_from(h, most if colon else nodes).nproc_per_node}"
        least_nodes, most_nodes, processes, _ = dist.parse_nnodes(j)
    except (ValueError, KeyError) as error:
        raise JobError(str(error.args[0])) from None
    if not (1 <= least_nodes <= most_nodes and processes >= 1):
        raise JobError(f"-j {j} asks for no ranks. Write NODESxPROCS, such as 1x2, or MIN:MAXxPROCS.")
    return least_nodes, most_nodes, processes


def rank_counts(j: str, h: str | None) -> range:
    """An elastic job may have any of these."""
    if "," in j:
        return range(total := sum(ranks_of_nodes(j)), total + 1)
    least, most, processes = layout(j, h)
    return range(least * processes, most * processes + 1, processes)


def torchrun_app(
    args: Sequence[str],
    *,
    j: str,
    h: str | None,
    script: str | None = None,
    m: str | None = None,
    rdzv_port: int = 0,
    needs_stagerun: bool = False,
    **options: Any,
) -> specs.AppDef:
    least, most, processes = layout(j, h)
    for name in ("env", "metadata"):
        options[name] = read_pairs(f"--{name}", options.get(name))
    check_mounts(options.get("mounts"))
    if (conf := options.get("rdzv_conf")) and not all("=" in setting for setting in conf.split(",")):
        raise JobError(f"--rdzv_conf is {conf}. Write NAME=VALUE pairs, as in join_timeout=600,timeout=600.")
    if options.get("tee", 0) not in range(4):
        raise JobError(f"--tee is {options['tee']}. Use 0, 1, 2 or 3.")
    try:
        app = dist.torchrun(
            script=script,
            m=m,
            h=h,
            j=f"{most}x{processes}" if least == most else f"{least}:{most}x{processes}",
            rdzv_port=rdzv_port or (_free_port() if most > 1 else 29500),
            **options,
        )
    except (ValueError, KeyError) as error:
        raise JobError(str(error.args[0])) from None
    role = app.roles[0]
    program = str(script or m)
    # Without the `--`, torchrun takes an argument such as `--r` for an abbreviation of one of its own.
    words = shlex.join(["--", *map(literal, [program, *args])])
    command = role.args[1].removesuffix(shlex.quote(program)) + literal(words)
    # The id holds the job's name, which must not become part of the shell's text.
    command = command.replace(shlex.quote(specs.macros.app_id), literal('"$STAGERUN_APP_ID"'), 1)
    if conf:
        # The variable holds a scheduler's time-outs. torchrun would let the flag replace them all.
        both = f'${{PET_RDZV_CONF:+--rdzv_conf "$PET_RDZV_CONF",{shlex.quote(conf)}}}'
        command = command.replace(" --rdzv_endpoint ", f" {literal(both)} --rdzv_endpoint ", 1)
    if "," in j:
        role.env[NODE_RANKS] = ",".join(map(str, ranks_of_nodes(j)))
        # All of a role's nodes get one command, so each picks its own count.
        own = literal('--nproc_per_node "${node_ranks[$STAGERUN_NODE]}"')
        command = command.replace(f"--nproc_per_node {processes}", own, 1)
        command = f"node_ranks=({role.env[NODE_RANKS].replace(',', ' ')}); {command}"
    role.args[1] = _use_launcher(needs_stagerun, most) + command
    role.env = {key: literal(value) for key, value in role.env.items()}
    role.env |= {"STAGERUN_NODE": specs.macros.replica_id, "STAGERUN_APP_ID": specs.macros.app_id}
    if role.resource.gpu > 0:
        role.env.setdefault(NEEDS_GPU, "1")
    return app


def _use_launcher(needs_stagerun: bool, nodes: int) -> str:
    """Shell that points `torchrun` at our launcher, in this very installation if the node sees it."""
    python, package = shlex.quote(sys.executable), shlex.quote(str(Path(__file__).resolve().parent))
    launcher = f"-m stagerun.apps.{'launcher' if needs_stagerun else 'torchrun'}"
    if needs_stagerun:
        elsewhere = f'else torchrun() {{ exec python3 {launcher} "$@"; }}; '
    else:
        no_gpu = f"{{ python3 -c {shlex.quote(_FIND_GPU)} 2>/dev/null; [ $? = {_NO_GPU_STATUS} ]; }}"
        error = shlex.quote(f"Error: {NO_GPU_FOR_A_PROGRAM}")
        elsewhere = f'elif [ "${NEEDS_GPU}" = 1 ] && {no_gpu}; then echo {error} >&2; exit 1; '
        if nodes == 1:
            confined = f'torchrun() {{ exec python3 -c {shlex.quote(_TORCHRUN_ON_LOOPBACK)} "$@"; }}'
            elsewhere += f"elif python3 -c {shlex.quote(_OWNS_TORCHRUN)} 2>/dev/null; then {confined}; "
    here = f'torchrun() {{ exec {python} {launcher} "$@"; }}; '
    return literal(f"if [ -x {python} ] && [ -d {package} ]; then {here}{elsewhere}fi; ")


def _free_port() -> int:
    """Random, so that two jobs on one host differ, and below the range that the kernel hands out."""
    for port in random.SystemRandom().sample(range(20000, 32768), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise JobError("Found no free port for the rendezvous. Name one with --rdzv_port.")
