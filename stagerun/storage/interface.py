"""What a run folder asks of its storage. Reading needs none of this: a bucket's paths read as pathlib's do.

In a job, every change first confirms that the job still holds the folder's lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Generic, Protocol, TypeVar

from stagerun.common.errors import JobError

P = TypeVar("P")


class LogStat(Protocol):
    @property
    def st_size(self) -> int: ...

    @property
    def st_mtime(self) -> float: ...


class Storage(ABC, Generic[P]):
    shares_drafts: bool
    """Whether each rank sees what the others write into `draft_of` a folder."""

    @abstractmethod
    def check(self, folder: P) -> list[str]:
        """Refuses a folder that cannot be a run's. Returns the names in it."""

    # The lock

    @abstractmethod
    def held(self, folder: P, on_loss: Callable[[JobError], None]) -> AbstractContextManager[bytes]:
        """For the leading rank. It gives the lock's marker, with which all ranks then call `join`."""

    @abstractmethod
    def join(self, folder: P, marker: bytes) -> AbstractContextManager[None]:
        """Makes this process a rank of the job that holds the lock."""

    @abstractmethod
    def is_held(self, folder: P) -> bool:
        """Whether some job has renewed the lock lately."""

    # Files, which appear whole or not at all

    @abstractmethod
    def write(self, path: P, data: bytes) -> None: ...

    @abstractmethod
    def put(self, path: P, data: bytes) -> None:
        """For what can be made again. Several processes may write it at once."""

    @abstractmethod
    def writing(self, path: P) -> AbstractContextManager[Path]:
        """A local path to write, which then becomes `path`."""

    @abstractmethod
    def local_copy(self, path: P) -> Path:
        """For a library that reads only local files."""

    @abstractmethod
    def remove(self, path: P) -> None:
        """A file or a folder, if it is there."""

    @abstractmethod
    def move(self, folder: P, target: P) -> None: ...

    # Folders that several ranks write

    @abstractmethod
    def begin(self, folder: P) -> None:
        """For the leading rank, before any rank writes."""

    @abstractmethod
    def draft_of(self, folder: P) -> Path:
        """The local folder in which this rank writes its files."""

    @abstractmethod
    def hand_in(self, folder: P) -> None:
        """For each rank, once it has written them."""

    @abstractmethod
    def publish(self, folder: P) -> None:
        """For the leading rank, once all have handed in. The folder then has those files and no others."""

    # Logs: files that grow. Only the lock's holder changes one, and it begins with `truncate`

    @abstractmethod
    def open_log(self, path: P) -> IO[bytes]:
        """One that is not there reads as empty."""

    @abstractmethod
    def stat_log(self, path: P) -> LogStat | None: ...

    @abstractmethod
    def truncate(self, path: P, size: int) -> None: ...

    @abstractmethod
    def append(self, path: P, data: bytes) -> None:
        """A kill may lose it until it is flushed."""

    @abstractmethod
    def flush(self, path: P) -> None: ...

    @abstractmethod
    def flush_soon(self, path: P) -> None:
        """At once on a disk. A bucket gets a segment every so often anyway."""

    @abstractmethod
    def seal(self, path: P) -> None:
        """Makes the log a plain file, which any program reads."""

    # Changes that no step should wait for

    @abstractmethod
    def later(self, change: Callable[[], object], size: int = 0) -> None:
        """They keep their order. `size` is the memory that one holds meanwhile."""

    @abstractmethod
    def settle(self) -> None:
        """Returns once all those are made, and all that was appended has left this process."""
