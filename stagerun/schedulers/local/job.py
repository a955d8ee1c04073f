"""The folder through which a `local_durable` job's supervisor and any other process talk."""

import contextlib
import fcntl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, Field

from stagerun.common.signals import LOCAL_JOB
from stagerun.schedulers.files import Record, state_folder

LIVE = ("PENDING", "RUNNING")


class Replica(BaseModel):
    role: str
    number: int
    command: list[str]
    env: dict[str, str]


class LaunchPlan(BaseModel):
    """It reaches the supervisor through a pipe, and is never stored."""

    app_id: str
    name: str
    cwd: str
    outline: dict[str, Any] = Field(default={}, exclude=True)
    elements: dict[str, list[Replica]]
    """By id: the job itself, or each element of an array."""
    at_once: int
    least_replicas: dict[str, int]
    max_retries: int
    signal: str
    grace_seconds: int
    dependency: list[tuple[str, str]]
    detach: bool


class Status(Record):
    name: str
    replicas: dict[str, int]
    state: str = "RUNNING"
    message: str = ""
    restarts: int = 0
    saved: bool = False
    """The job stopped with status 75."""
    outline: dict[str, Any] = Field(default={})
    array: int = 0
    """The number of elements. Each has a folder of its own, named ID_INDEX, which holds its state."""


def jobs_folder() -> Path:
    return state_folder() / "jobs"


@dataclass(frozen=True)
class LocalJob:
    folder: Path

    @classmethod
    def of(cls, app_id: str) -> "LocalJob":
        return cls(jobs_folder() / app_id)

    @property
    def is_element(self) -> bool:
        """Whether it is one element of an array, whose supervisor it shares."""
        return self.supervisor_log.is_symlink()

    @property
    def stop_request(self) -> Path:
        return self.folder / "stop"

    @property
    def kill_request(self) -> Path:
        return self.folder / "kill"

    @property
    def supervisor_log(self) -> Path:
        """The supervisor holds a lock on it for as long as it lives."""
        return self.folder / "supervisor.log"

    def log(self, role: str, number: int) -> Path:
        return self.folder / "logs" / role / f"{number}.log"

    def elements(self) -> list["LocalJob"]:
        count = self.read().array
        return [LocalJob(self.folder.with_name(f"{self.folder.name}_{n}")) for n in range(count)] or [self]

    def settled(self) -> Status:
        """Its status. If the supervisor has died, the job has failed, and its processes are killed."""
        supervised = self.supervised()
        status = self.read()
        if status.state in LIVE and not supervised:
            self.kill_processes()
            status.state, status.message = "FAILED", "Its supervisor was killed, or the machine restarted."
        return status

    def exists(self) -> bool:
        return (self.folder / "status.json").is_file()

    def read(self) -> Status:
        return Status.read(self.folder / "status.json")

    def write(self, status: Status) -> None:
        status.write(self.folder / "status.json")

    def supervised(self) -> bool:
        with self.supervisor_log.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def kill_processes(self) -> None:
        while marked := [process for process in psutil.process_iter() if self._owns(process)]:
            for process in marked:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)

    def _owns(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get(LOCAL_JOB) == self.folder.name
        except psutil.Error:
            return False
