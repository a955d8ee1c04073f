"""One rank's failure brings down the others. Only the first says why."""

import contextlib
import datetime
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from stagerun.errors import JobError
from stagerun.pipeline.mesh import World


@contextlib.contextmanager
def reported_once(world: World) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fail(world, _describe(error, world.rank))


def fail(world: World, message: str) -> NoReturn:
    # The store lives in the first node's launcher. If that is gone, the cause is in that node's log.
    with contextlib.suppress(RuntimeError):
        if world.store.add("failed", 1) == 1:
            sys.stdout.flush()
            print(message, file=sys.stderr, flush=True)
            world.store.set("reported", "")
        # If this rank left first, torchrun would end the one that is still speaking.
        world.store.wait(["reported"], datetime.timedelta(seconds=5))
    # A normal exit would wait for peers that will never answer.
    os._exit(1)


def _describe(error: BaseException, rank: int) -> str:
    # torch's schedules wrap whatever a stage raises.
    while not isinstance(error, JobError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, JobError):
        return f"Error: {error}"
    if isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in ("closed by peer", "reset by peer")
    ):
        return f"Error: rank {rank} lost its connection to another rank, which was killed or lost its node."
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
