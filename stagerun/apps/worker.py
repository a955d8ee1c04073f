"""What both entry points do around their loop: read the job, join the other ranks, and end as they do."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import transformers

from stagerun.common.errors import JobError
from stagerun.common.signals import StopSignals
from stagerun.infer.loop import infer
from stagerun.parallel.mesh import Mesh, World
from stagerun.preflight.checks import check_job
from stagerun.preflight.stored_keys import as_run
from stagerun.runtime.backends.base import UserCode
from stagerun.runtime.setup import Setup
from stagerun.runtime.shutdown import Shutdown, Stopped
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.job import Kind
from stagerun.spec.load import Command
from stagerun.storage import downloads, lock, retries
from stagerun.store.folder import RunFolder
from stagerun.train.loop import train

_LOOPS = {"train": train, "infer": infer}


def run_worker(
    kind: Kind, read_command: Callable[[], Command], signals: StopSignals, code: dict[str, Any]
) -> None:
    transformers.logging.disable_progress_bar()
    world = World.join()
    shutdown = Shutdown(world)
    try:
        job, given = command = read_command()
        watchdog = Watchdog(world, shutdown, signals, job.time)
        downloads.keep_in(job.data.cache_folder())
        retries.keep_trying_for(retries.STARTUP_SECONDS)
        check_job(as_run(command, kind), kind, range(world.size, world.size + 1))
        retries.keep_trying_for(retries.JOB_SECONDS)
        folder = RunFolder(job.out)
        holding = (
            folder.storage.held(folder.path, shutdown.fail)
            if world.rank == 0
            else contextlib.nullcontext(b"")
        )
        with holding as marker:
            mesh = Mesh(world, job)
            with folder.storage.join(folder.path, mesh.from_leader(lambda: marker)):
                _run_loop(Setup(job, mesh, kind, UserCode(**code), given), watchdog, shutdown)
        watchdog.retire()
        dist.destroy_process_group()
    except Stopped as stopped:
        shutdown.stop(str(stopped))
    except Exception as error:
        shutdown.fail(error)


def _run_loop(setup: Setup, watchdog: Watchdog, shutdown: Shutdown) -> None:
    shutdown.before_stop = functools.partial(setup.attempt_log.end, "stopped")
    shutdown.before_failure = setup.attempt_log.note_failure
    try:
        _LOOPS[setup.kind](setup, watchdog)
    except Stopped:
        # The report must be written while the lock is still held.
        shutdown.before_stop()
        raise
    except Exception as error:
        shutdown.wait_if_leaving()
        if not isinstance(error, JobError):
            # A job that takes the folder over removes this one's drafts, which makes any write to them fail.
            lock.confirm()
        if setup.mesh.leads:
            shutdown.note_failure(error)
        raise
