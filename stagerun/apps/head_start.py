"""Starts the workers before torchrun does, so that their imports overlap the launcher's and the rendezvous.

Such a worker imports, and then waits on a pipe for what torchrun would have started it with. Forking the
workers from one import would not be safe, since an import may start CUDA.
"""

import argparse
import contextlib
import json
import os
import string
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from stagerun.apps.host import host_share
from stagerun.common.cgroups import usable_cores
from stagerun.common.environment import PYTHON_PREFIX

_PIPE = "STAGERUN_HEAD_START"
_WORKERS = ("stagerun.apps.train", "stagerun.apps.infer")
_READ_ON_IMPORT = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


class HeadStart:
    def __init__(self, words: Sequence[str]) -> None:
        """`words` are torchrun's arguments. Only those that a component writes get a head start."""
        self._waiting: dict[int, tuple[subprocess.Popen[bytes], int]] = {}
        self.released: set[int] = set()
        """The process ids of those that have become ranks."""
        flags, program = list(words), []
        if "--" in words:
            flags, program = flags[: flags.index("--")], flags[flags.index("--") + 1 :]
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--nnodes", default="1")
        parser.add_argument("--nproc_per_node", "--nproc-per-node", default="")
        given, _ = parser.parse_known_args(flags)
        nodes, ranks = given.nnodes.rpartition(":")[2], given.nproc_per_node
        is_worker = program and program[0] in _WORKERS and not os.environ.get(PYTHON_PREFIX)
        if is_worker and nodes.isdigit() and ranks.isdigit():
            self._environment = os.environ | host_share(os.environ, int(nodes), int(ranks), usable_cores(), 0)
            self._waiting = {rank: self._start(rank, program) for rank in range(int(ranks))}

    def hand_to_torchrun(self) -> None:
        from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

        usual = SubprocessHandler._popen

        def popen(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
            return self._release(handler, args, env) or usual(handler, args, env)

        SubprocessHandler._popen = popen  # type: ignore[assignment]

    def close(self) -> None:
        for rank in list(self._waiting):
            self._discard(rank)

    def _start(self, rank: int, program: list[str]) -> tuple[subprocess.Popen[bytes], int]:
        reading, writing = os.pipe()
        # torchrun expands its macro in this way, which also turns $$ into $.
        words = [string.Template(word).safe_substitute(local_rank=rank) for word in program]
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *words],
            env=self._environment | {"LOCAL_RANK": str(rank), _PIPE: str(reading)},
            pass_fds=[reading],
            start_new_session=True,
        )
        os.close(reading)
        return process, writing

    def _release(self, handler: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
        """None if torchrun must start this worker itself, as after a restart."""
        if (rank := handler.local_rank_id) not in self._waiting:
            return None
        process, pipe = self._waiting[rank]
        if process.args != list(args) or any(
            env.get(it) != self._environment.get(it) for it in _READ_ON_IMPORT
        ):
            return self._discard(rank)
        del self._waiting[rank]
        self.released.add(process.pid)
        added = dict(env.items() - self._environment.items())
        logs = [file and file.name for file in (handler._stdout, handler._stderr)]
        # If its imports have failed, torchrun reports its exit status.
        with contextlib.suppress(BrokenPipeError), open(pipe, "w") as file:
            json.dump([added, logs], file)
        return process

    def _discard(self, rank: int) -> None:
        process, pipe = self._waiting.pop(rank)
        os.close(pipe)
        process.kill()
        process.wait()


def wait_for_torchrun() -> None:
    """A worker calls it after its imports. It returns at once if the worker had no head start."""
    if _PIPE not in os.environ:
        return
    with open(int(os.environ.pop(_PIPE))) as pipe:
        if not (message := pipe.read()):
            # The launcher has gone.
            os._exit(1)
    added, logs = json.loads(message)
    os.environ.update(added)
    for descriptor, log in enumerate(logs, 1):
        if log:
            with open(log, "a") as file:
                os.dup2(file.fileno(), descriptor)
