"""Finds out why a job failed: from the exception that its function raised, or from its logs."""

import contextlib
import pickle
from collections.abc import Iterator

from stagerun.schedulers.ending import cause_in, tail
from stagerun.user_code.payload import Payload

_LINES_SHOWN = 20


class JobFailed(Exception):
    """A job ended without succeeding. The message is the worker's own."""


def raised_in(payload: Payload, element: int | None, who: str) -> JobFailed | None:
    if not (names := [file.name for file in payload.folder.glob(f"error-{element}-*.pickle")]):
        return None
    # The other ranks' errors follow from the first.
    _, rank, text, pickled = min(payload.get(name.removesuffix(".pickle")) for name in names)
    failure = JobFailed(f"{who} failed on rank {rank}:\n{text.rstrip()}")
    with contextlib.suppress(Exception):
        failure.__cause__ = pickle.loads(pickled)
    return failure


def logged_in(logs: list[Iterator[str]], who: str, status: str) -> JobFailed:
    tails = list(map(tail, logs))
    last_lines = [line for lines in tails[:1] for line in lines[-_LINES_SHOWN:]] + [status]
    return JobFailed(f"{who} failed:\n" + (cause_in(tails) or "\n".join(last_lines)))
