"""Where schedulers keep what they know of a job, and reading a log that is still growing."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

POLL_SECONDS = 0.1


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "stagerun"


def log_lines(path: Path, may_grow: Callable[[], bool]) -> Iterator[str]:
    """Opens the file anew each time, since only then must NFS show what another host wrote."""
    offset, growing = 0, True
    while growing:
        growing = may_grow()
        if path.exists():
            with path.open("rb") as log:
                log.seek(offset)
                for line in log:
                    if growing and not line.endswith(b"\n"):
                        break
                    offset += len(line)
                    yield line.decode(errors="replace").removesuffix("\n") + "\n"
        if growing:
            time.sleep(POLL_SECONDS)
