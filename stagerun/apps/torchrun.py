"""Runs torchrun with this host's cores and GPUs divided among the ranks, and reports a failure in a line."""

import argparse
import contextlib
import importlib.metadata
import logging
import os
import platform
import shlex
import shutil
import sys
import uuid
from collections.abc import Callable

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from stagerun.apps.elastic import NodeLeft, use_elastic_agent
from stagerun.apps.host import host_share
from stagerun.apps.network import gloo_interface
from stagerun.common.cgroups import usable_cores
from stagerun.common.environment import LOG_WORKERS, NEEDS_GPU, PYTHON_PREFIX
from stagerun.common.errors import NO_GPU_FOR_A_PROGRAM, OUT_OF_MEMORY_ADVICE
from stagerun.common.masking import masked
from stagerun.common.signals import RUN_ME_AGAIN
from stagerun.parallel import loopback

_DEFAULT_PORT = 29400
_stores: list[torch.distributed.TCPStore] = []
"""Kept for as long as this process runs."""


def _explain(error: ChildFailedError, our_workers: bool) -> None:
    # torchrun itself ends the survivors with SIGTERM, so they are never the cause.
    rank, failure = min(
        error.failures.items(),
        key=lambda item: (item[1].exitcode in (-15, 1, RUN_ME_AGAIN), -item[1].exitcode),
    )
    if failure.exitcode < 0:
        hint = ""
        if failure.signal_name() == "SIGKILL":
            hint = " If nobody killed it, it ran out of memory."
            if our_workers:
                hint += f" {OUT_OF_MEMORY_ADVICE}"
        print(f"Error: rank {rank} was killed by {failure.signal_name()}.{hint}", file=sys.stderr)
    elif not our_workers:
        recorded = failure.message["extraInfo"]["py_callstack"] if isinstance(failure.message, dict) else ""
        print(f"{masked(recorded)}Error: rank {rank} exited with status {failure.exitcode}.", file=sys.stderr)


def _log_workers(processes: int) -> None:
    versions = [f"{it} {importlib.metadata.version(it)}" for it in ("stagerun", "torch", "transformers")]
    host = ", ".join([platform.node(), f"Python {platform.python_version()}", *versions])
    node, gpus = os.environ.get("STAGERUN_NODE", 0), torch.cuda.device_count()
    for rank in range(processes):
        if gpus:
            name = torch.cuda.get_device_name(rank % gpus)
            device = f"cuda:{rank % gpus} ({name}, CUDA {torch.version.cuda})"
        else:
            device = f"cpu ({platform.machine()}, {os.environ['OMP_NUM_THREADS']} threads)"
        print(f"Worker {rank} of node {node}: {host}, {device}", flush=True)


def _put_before_python(prefix: list[str], arguments: argparse.Namespace) -> None:
    python = [sys.executable, "-u", *(["-m"] if arguments.module else []), arguments.training_script]
    words = [word.replace("$", "$$") for word in prefix[1:]]
    arguments.training_script, arguments.training_script_args[:0] = prefix[0], [*words, *python]
    arguments.no_python, arguments.module = True, False


def _keep_on_loopback(arguments: argparse.Namespace, nodes: int, port: int) -> None:
    """For one node, or for several that share this machine."""
    loopback.confine_collectives()
    arguments.local_addr = loopback.ADDRESS
    if nodes == 1:
        # One node needs no rendezvous. The static back end opens only one store, and unpickles nothing.
        arguments.standalone, arguments.rdzv_backend, arguments.node_rank, port = False, "static", 0, 0
        if arguments.rdzv_id == "none":
            arguments.rdzv_id = str(uuid.uuid4())
    if arguments.rdzv_backend == "c10d":
        settings = dict(it.strip().partition("=")[::2] for it in arguments.rdzv_conf.split(","))
        if settings.get("is_host", "1").lower() in ("1", "true", "t", "yes", "y"):
            # The first node to take the port hosts the rendezvous.
            with contextlib.suppress(OSError):
                _stores.append(loopback.serve_store(port))
        arguments.rdzv_conf = f"{arguments.rdzv_conf},is_host={len(_stores)}".lstrip(",")
        # The workers get a second store.
        DynamicRendezvousHandler._create_tcp_store_server = lambda *_: loopback.serve_store()  # type: ignore[method-assign]
    elif arguments.rdzv_backend == "static" and arguments.node_rank == 0:
        _stores.append(loopback.serve_store(port))
        port = _stores[0].port
    arguments.rdzv_endpoint = f"{loopback.ADDRESS}:{port}"


def launch(our_workers: bool, is_signalled: Callable[[], bool] = lambda: False) -> int:
    arguments = torchrun.parse_args(sys.argv[1:])
    least, most = torchrun.parse_min_max_nnodes(arguments.nnodes)
    processes = torchrun.determine_local_world_size(arguments.nproc_per_node)
    os.environ |= host_share(os.environ, most, processes, usable_cores(), torch.cuda.device_count())
    # Our own workers check this themselves, since they know whether device=cpu is set.
    if not our_workers and os.environ.get(NEEDS_GPU) == "1" and not torch.accelerator.is_available():
        sys.exit(f"Error: {NO_GPU_FOR_A_PROGRAM}")
    host, port = parse_rendezvous_endpoint(arguments.rdzv_endpoint, default_port=_DEFAULT_PORT)
    if most == 1 or (arguments.rdzv_endpoint and host in loopback.NAMES):
        _keep_on_loopback(arguments, most, port)
    elif interface := gloo_interface(os.environ, host):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    if os.environ.get(LOG_WORKERS):
        _log_workers(processes)
    if prefix := shlex.split(os.environ.get(PYTHON_PREFIX, "")):
        if not shutil.which(prefix[0]):
            sys.exit(f"Error: python_prefix starts with {prefix[0]}, which this node lacks.")
        _put_before_python(prefix, arguments)
    if not our_workers:
        # Passed on to the program. torchrun itself would die of them.
        arguments.signals_to_handle += ",SIGUSR1,SIGUSR2"
    if our_workers and least < most:
        if arguments.rdzv_backend == "static":
            sys.exit("Error: a range of nodes needs --rdzv-backend c10d, and --rdzv-endpoint.")
        use_elastic_agent(is_signalled)
    if os.environ.get("LOGLEVEL", "WARNING") == "WARNING":
        for name, logger in logging.root.manager.loggerDict.items():
            if name.startswith("torch.distributed.elastic") and isinstance(logger, logging.Logger):
                logger.setLevel(logging.CRITICAL)
    try:
        torchrun.run(arguments)
    except NodeLeft:
        return RUN_ME_AGAIN
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        if our_workers and all(failure.exitcode == RUN_ME_AGAIN for failure in error.failures.values()):
            return RUN_ME_AGAIN
        _explain(error, our_workers)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(launch(our_workers=False))
