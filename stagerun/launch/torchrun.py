"""AppDefs that start ranks, built on TorchX's `dist.torchrun`."""

import contextlib
import random
import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchx import specs
from torchx.components import dist
from torchx.components.structured_arg import StructuredJArgument

from stagerun.common.environment import NEEDS_GPU, NODE_RANKS
from stagerun.common.errors import NO_GPU_FOR_A_PROGRAM, JobError
from stagerun.launch.env_flags import check_mounts, read_pairs, torchx_checks
from stagerun.spec.nodes import ranks_of_nodes

# These one-line programs run in an image that may lack stagerun, in place of apps/torchrun.py.
# Only this exit status means "no GPU". Any other may just mean that python3 lacks torch.
_NO_GPU_STATUS = 3
_FIND_GPU = (
    "import sys, torch; "
    f"sys.exit(0 if getattr(torch, 'accelerator', torch.cuda).is_available() else {_NO_GPU_STATUS})"
)
# Succeeds if torchrun belongs to python3, and torch is 2.1 or later, whose store accepts an open socket.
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


class Nodes(NamedTuple):
    """What -j asks for."""

    least: int
    most: int
    processes: int
    """On each node, or on the largest."""
    sizes: list[int]
    """Each node's processes, if -j is a list such as 1x4,1x2. Otherwise it is empty."""

    @classmethod
    def parse(cls, j: str, h: str | None) -> "Nodes":
        if "," in j:
            sizes = ranks_of_nodes(j)
            return cls(len(sizes), len(sizes), max(sizes), sizes)
        j = j.strip().lower()
        with torchx_checks():
            if h is not None and (count := j.split(":", 1)[-1]).isdigit():
                j = f"{j}x{StructuredJArgument.parse_from(h, count).nproc_per_node}"
            least, most, processes, _ = dist.parse_nnodes(j)
        if not (1 <= least <= most and processes >= 1):
            raise JobError(f"-j {j} asks for no ranks. Write NODESxPROCS, such as 1x2, or MIN:MAXxPROCS.")
        return cls(least, most, processes, [])

    @property
    def rank_counts(self) -> range:
        """The numbers of ranks that the job may have. Only an elastic job has several."""
        if self.sizes:
            return range(sum(self.sizes), sum(self.sizes) + 1)
        return range(self.least * self.processes, self.most * self.processes + 1, self.processes)


def torchrun_app(args: Sequence[str], *, needs_stagerun: bool = False, **options: Any) -> specs.AppDef:
    """`options` are a component's flags, with `script` or `m`."""
    least, most, processes, sizes = Nodes.parse(options["j"], options["h"])
    options["j"] = f"{most}x{processes}" if least == most else f"{least}:{most}x{processes}"
    for name in ("env", "metadata"):
        options[name] = read_pairs(f"--{name}", options[name])
    check_mounts(options["mounts"])
    if (conf := options["rdzv_conf"]) and not all("=" in setting for setting in conf.split(",")):
        raise JobError(f"--rdzv_conf is {conf}. Write NAME=VALUE pairs, as in join_timeout=600,timeout=600.")
    if options["tee"] not in range(4):
        raise JobError(f"--tee is {options['tee']}. Use 0, 1, 2 or 3.")
    options["rdzv_port"] = options["rdzv_port"] or (_free_port() if most > 1 else 29500)
    with torchx_checks():
        app = dist.torchrun(**options)
    role = app.roles[0]
    program = str(options.get("script") or options["m"])
    # Without the `--`, torchrun takes an argument such as `--r` for an abbreviation of one of its own.
    words = shlex.join(["--", *map(literal, [program, *args])])
    command = role.args[1].removesuffix(shlex.quote(program)) + literal(words)
    # The id holds the job's name, which must not become part of the shell's text.
    command = command.replace(shlex.quote(specs.macros.app_id), literal('"$STAGERUN_APP_ID"'), 1)
    if conf:
        # The variable holds a scheduler's time-outs. torchrun would let the flag replace them all.
        both = f'${{PET_RDZV_CONF:+--rdzv_conf "$PET_RDZV_CONF",{shlex.quote(conf)}}}'
        command = command.replace(" --rdzv_endpoint ", f" {literal(both)} --rdzv_endpoint ", 1)
    if sizes:
        role.env[NODE_RANKS] = ",".join(map(str, sizes))
        # All of a role's nodes get one command, so each picks its own count.
        own = literal('--nproc_per_node "${node_ranks[$STAGERUN_NODE]}"')
        command = command.replace(f"--nproc_per_node {processes}", own, 1)
        command = f"node_ranks=({' '.join(map(str, sizes))}); {command}"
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
