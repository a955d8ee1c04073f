"""The last line of `torchx run`. TorchX would print its whole status as an error, even after a clean stop."""

import contextlib
import logging
import re
from collections import deque
from collections.abc import Callable, Iterable

from torchx.specs import AppState, AppStatus

_CAUSE = re.compile(r"^(?:\[\w+\]:)?(Error: |Rank \d+ failed:)", re.MULTILINE)
_LINES_SEARCHED = 200

Logs = Callable[[], Iterable[Iterable[str]]]
"""Gives each node's lines."""


def tail(log: Iterable[str]) -> list[str]:
    return [line.rstrip("\n") for line in deque(log, _LINES_SEARCHED)]


def cause_in(tails: Iterable[list[str]]) -> str | None:
    """The workers' error message, from the last lines of each node's log."""
    texts = map("\n".join, tails)
    causes = [text[found[-1].start(1) :] for text in texts if (found := list(_CAUSE.finditer(text)))]
    # A node that only lost its peers does not know the cause.
    causes.sort(key=lambda cause: "lost its connection" in cause or "another rank failed" in cause)
    return causes[0] if causes else None


def reword_last_line(logs: Logs) -> None:
    def reword(record: logging.LogRecord) -> bool:
        if isinstance(status := record.msg, AppStatus) and record.levelno == logging.ERROR:
            if status.state == AppState.CANCELLED:
                record.levelno, record.levelname = logging.INFO, "INFO"
                record.msg = status.msg or "The job was cancelled."
            else:
                record.msg = _failure(status, logs)
        return True

    logging.getLogger("torchx.cli.cmd_run").addFilter(reword)


def _failure(status: AppStatus, logs: Logs) -> str:
    cause = None
    # The logs may be gone, or out of reach. The status is still shown.
    with contextlib.suppress(Exception):
        cause = cause_in(map(tail, logs()))
    if not cause:
        return f"The job ended as {status.state.name}. {status.msg}".rstrip()
    first, *rest = cause.splitlines()
    if first.startswith("Rank "):
        # Of a traceback, only the exception.
        cause = " ".join([first, *[line for line in rest if re.match(r"[\w.]+(: |$)", line)][-1:]])
    return f"The job failed. {cause.removeprefix('Error: ')}"
