"""What the user sees. Only the leading rank prints."""

import shutil
import sys
import time
from datetime import timedelta

from stagerun.common.masking import masked

_SECONDS_BETWEEN_LOG_LINES = 5


def printable(text: str) -> str:
    """Escapes control characters, so that a row's text cannot send commands to the terminal."""
    return "".join(it if it.isprintable() or it in "\n\t" else ascii(it)[1:-1] for it in text)


class Console:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._rewrites = sys.stdout.isatty()
        self._last_progress = -float("inf")

    def say(self, text: str) -> None:
        self._print(masked(text), "\n")

    def progress(self, text: str, seconds_left: float | None, keep: bool = False) -> None:
        """A terminal gets one line that is rewritten. A log gets whole lines, a few seconds apart."""
        line = text if seconds_left is None else f"{text}  {timedelta(seconds=round(seconds_left))} left"
        is_due = time.monotonic() - self._last_progress >= _SECONDS_BETWEEN_LOG_LINES
        if keep or (is_due and not self._rewrites):
            self._last_progress = time.monotonic()
            self._print(line, "\n")
        elif self._rewrites:
            # A line that wraps could not be rewritten.
            self._print(line[: shutil.get_terminal_size().columns - 1], "\r")

    def _print(self, text: str, end: str) -> None:
        if self._speaks:
            print(("\x1b[K" if self._rewrites else "") + text, end=end, flush=True)
