"""What both entry points do around their loop: read the job, join the other ranks, and end as they do."""

import argparse
import contextlib
import json

import torch.distributed as dist
import transformers

from stagerun.loop.ending import Ending, Stopped
from stagerun.loop.infer import score
from stagerun.loop.train import train
from stagerun.loop.watchdog import Watchdog
from stagerun.pipeline.mesh import Mesh, World
from stagerun.preflight import check_job
from stagerun.signals import StopSignals
from stagerun.spec.job import Job, Kind
from stagerun.spec.load import load_job
from stagerun.store.lock import held

_LOOPS = {"train": train, "infer": score}


def run_worker(kind: Kind, arguments: argparse.Namespace, signals: StopSignals) -> None:
    transformers.logging.disable_progress_bar()
    world = World.join()
    ending = Ending(world)
    try:
        job = _read_job(kind, arguments)
        watchdog = Watchdog(world, ending, signals, job.time)
        check_job(job, kind, range(world.size, world.size + 1))
        with held(job.out, on_loss=ending.fail) if world.rank == 0 else contextlib.nullcontext():
            _LOOPS[kind](job, Mesh(world, job), watchdog)
        watchdog.retire()
        dist.destroy_process_group()
    except Stopped as stopped:
        ending.stop(str(stopped))
    except Exception as error:
        ending.fail(error)


def _read_job(kind: Kind, arguments: argparse.Namespace) -> Job:
    if arguments.resolved:
        return Job.model_validate(json.loads(arguments.resolved))
    return load_job(
        kind, arguments.overrides, arguments.config, arguments.model, arguments.data, arguments.out
    )
