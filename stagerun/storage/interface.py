"""What a run folder needs from its storage. Plain reading is not here: a bucket's paths read as pathlib's do.

Every change is fenced: in a job, it first confirms that the job still holds the folder's lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Generic, Protocol, TypeVar

from stagerun.common.errors import JobError
from stagerun.storage.transaction import Transaction

P = TypeVar("P")


class LogStat(Protocol):
    @property
    def st_size(self) -> int: ...

    @property
    def st_mtime(self) -> float: ...


class Log(ABC):
    """A file that grows. Only the lock's holder changes it, and its first change must be `truncate`."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """A log that does not exist reads as empty."""

    @abstractmethod
    def stat(self) -> LogStat | None: ...

    @abstractmethod
    def truncate(self, size: int) -> None: ...

    @abstractmethod
    def append(self, data: bytes) -> None:
        """A kill may lose the data until they are flushed."""

    @abstractmethod
    def flush(self, wait: bool = True) -> None:
        """Without `wait`, a slow storage may take up to 30 s more to store what was appended."""

    @abstractmethod
    def seal(self) -> None:
        """Makes the log a plain file, which any program can read."""


class WorkingCopy(Protocol):
    """A local folder for other people's code to change. On a disk it is the stored folder itself."""

    path: Path

    def push(self) -> None:
        """Stores what has changed in it."""


class Storage(ABC, Generic[P]):
    transaction: type[Transaction]
    """Call it with a folder, to write or replace all of that."""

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

    # Changes

    @abstractmethod
    def writing(self, path: P) -> AbstractContextManager[Path]:
        """A local path to write. When the block ends, that file becomes `path`, atomically."""

    def write(self, path: P, data: bytes) -> None:
        with self.writing(path) as draft:
            draft.write_bytes(data)

    @abstractmethod
    def log(self, path: P) -> Log: ...

    @abstractmethod
    def working_copy(self, folder: P, needs: Callable[[str], bool]) -> WorkingCopy:
        """It starts with at least the files whose relative names it `needs`."""

    @abstractmethod
    def remove(self, path: P) -> None:
        """A file or a folder, if it is there."""

    @abstractmethod
    def move(self, folder: P, target: P) -> None: ...

    def later(self, change: Callable[[], object], size: int = 0) -> None:
        """For a change that no step should wait for. They keep their order, and each holds `size` bytes."""
        change()

    def settle(self) -> None:
        """Waits for those changes, and until all that was appended to logs has left this process."""

    # Reading

    @abstractmethod
    def is_committed(self, folder: P) -> bool:
        """Whether a transaction with a manifest has finished writing this folder."""

    @abstractmethod
    def etags(self, folder: P) -> dict[str, str]:
        """For each file, a value that changes with its content, if the storage keeps one."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[tuple[P, int, int]]) -> Iterator[IO[bytes]]:
        """A stream for each (file, start, stop), valid until the next. Sorted ranges read fastest."""

    @abstractmethod
    def local_copy(self, path: P) -> Path:
        """Of a file or a folder, for a library that reads only local files."""
