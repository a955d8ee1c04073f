"""torchrun, with this host's cores and GPUs shared out, and a failure told in one line."""

import logging
import os
import sys
from collections.abc import Mapping

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

_OUR_WORKERS = ("stagerun.apps.train", "stagerun.apps.infer")


def host_share(
    environment: Mapping[str, str], nodes: int, processes: int, cores: int, gpus: int
) -> dict[str, str]:
    """The variables that confine one node's ranks. On a local scheduler, all nodes share one host."""
    neighbours = nodes if environment.get("TORCHX_JOB_ID", "").startswith("local") else 1
    share = {
        "OMP_NUM_THREADS": environment.get("OMP_NUM_THREADS", str(max(1, cores // (neighbours * processes))))
    }
    if neighbours > 1 and gpus >= neighbours * processes:
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        start = int(environment["STAGERUN_NODE"]) * (gpus // neighbours)
        share["CUDA_VISIBLE_DEVICES"] = ",".join(visible[start : start + gpus // neighbours])
    return share


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _explain(error: ChildFailedError, workers_explain: bool) -> None:
    # torchrun itself ends the survivors with SIGTERM, so they are never the cause.
    rank, failure = min(
        error.failures.items(), key=lambda item: (item[1].exitcode in (-15, 1), -item[1].exitcode)
    )
    if failure.exitcode < 0:
        hint = " The usual cause is too little memory." if failure.signal_name() == "SIGKILL" else ""
        print(f"Error: rank {rank} was killed by {failure.signal_name()}.{hint}", file=sys.stderr)
    elif not workers_explain:
        recorded = failure.message["extraInfo"]["py_callstack"] if isinstance(failure.message, dict) else ""
        print(f"{recorded}Error: rank {rank} exited with status {failure.exitcode}.", file=sys.stderr)


def main() -> int:
    arguments = torchrun.parse_args(sys.argv[1:])
    nodes = torchrun.parse_min_max_nnodes(arguments.nnodes)[1]
    os.environ |= host_share(
        os.environ, nodes, int(arguments.nproc_per_node), _core_count(), torch.cuda.device_count()
    )
    if os.environ.get("LOGLEVEL", "WARNING") == "WARNING":
        for name, logger in logging.root.manager.loggerDict.items():
            if name.startswith("torch.distributed.elastic") and isinstance(logger, logging.Logger):
                logger.setLevel(logging.CRITICAL)
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:
        _explain(error, workers_explain=arguments.training_script in _OUR_WORKERS)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
