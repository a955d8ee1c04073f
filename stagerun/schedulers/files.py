"""Where schedulers keep what they know of a job, and reading a log that is still growing."""

import contextlib
import io
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import BaseModel

from stagerun.common.errors import require_version
from stagerun.storage import atomic

POLL_SECONDS = 0.1


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "stagerun"


class Record(BaseModel):
    """A JSON file in the state folder. To change its format, a subclass gives `version` a new default."""

    version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_bytes())
        require_version(fields["version"], cls.model_fields["version"].default, path)
        return cls.model_validate(fields)

    def write(self, path: Path) -> None:
        atomic.write_text(path, self.model_dump_json())


def open_shared(path: Path) -> BinaryIO:
    """For reading a file that another host appends to, and may not have made yet.

    NFS remembers for up to a minute that a name was missing. An open that may create the file always asks
    the server.
    """
    with contextlib.suppress(OSError):
        return open(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), "rb")
    # The folder is read-only, or gone.
    return _open_if_there(path)


def refresh(folder: Path) -> None:
    """Opening a folder makes NFS check it with the server, and forget which names in it were missing."""
    for each in (folder.parent, folder):
        with contextlib.suppress(OSError):
            os.scandir(each).close()


def _open_if_there(path: Path) -> BinaryIO:
    return path.open("rb") if path.exists() else io.BytesIO()


def log_lines(path: Path, may_grow: Callable[[], bool], shared: bool = False) -> Iterator[str]:
    """Reopens the file for each read, because NFS need only show another host's writes to a new open."""
    offset, growing = 0, True
    while growing:
        growing = may_grow()
        with open_shared(path) if shared else _open_if_there(path) as log:
            log.seek(offset)
            for line in log:
                if growing and not line.endswith(b"\n"):
                    break
                offset += len(line)
                yield line.decode(errors="replace").removesuffix("\n") + "\n"
        if growing:
            time.sleep(POLL_SECONDS)
