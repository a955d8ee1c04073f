"""What both entry points do around their loop: read the job, join the other ranks, and end as they do."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import transformers

from stagerun.loop.ending import Ending, Stopped
from stagerun.loop.infer import infer
from stagerun.loop.setup import Setup
from stagerun.loop.subject import Code
from stagerun.loop.train import train
from stagerun.loop.watchdog import Watchdog
from stagerun.pipeline.mesh import Mesh, World
from stagerun.preflight import check_job
from stagerun.signals import StopSignals
from stagerun.spec.job import Job, Kind
from stagerun.store.lock import held, holder, require_shared

_LOOPS = {"train": train, "infer": infer}


def run_worker(kind: Kind, read_job: Callable[[], Job], signals: StopSignals, code: dict[str, Any]) -> None:
    transformers.logging.disable_progress_bar()
    world = World.join()
    ending = Ending(world)
    try:
        job = read_job()
        watchdog = Watchdog(world, ending, signals, job.time)
        check_job(job, kind, range(world.size, world.size + 1))
        with held(job.out, on_loss=ending.fail) if world.rank == 0 else contextlib.nullcontext():
            mesh = Mesh(world, job)
            require_shared(job.out, mesh.from_leader(lambda: holder(job.out)))
            setup = Setup(job, mesh, kind, Code(**code))
            ending.before_stop = functools.partial(setup.chronicle.end, "stopped")
            _LOOPS[kind](setup, watchdog)
        watchdog.retire()
        dist.destroy_process_group()
    except Stopped as stopped:
        ending.stop(str(stopped))
    except Exception as error:
        ending.fail(error)
