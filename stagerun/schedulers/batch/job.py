"""The record of a Slurm or LSF job, and the folder in which it keeps its script, logs and journal.

They outlast the scheduler's own memory of the job, so `status` and `log` need no accounting.
"""

from pathlib import Path

from torchx.specs import AppState

from stagerun.schedulers.base import Outline, Progress
from stagerun.schedulers.files import Record, open_shared

_ENDINGS = ("SUCCEEDED", "FAILED", "CANCELLED")


class BatchJob(Record):
    name: str
    folder: Path
    role: str
    outline: Outline
    nodes: int
    array: int | None
    grace_seconds: int
    cluster: str | None = None
    """The Slurm cluster that sbatch named, or "" for the host's own. Older records do not say."""

    @property
    def script(self) -> Path:
        return self.folder / "job.sh"

    def log(self, element: int, node: int) -> Path:
        return self.folder / f"{element}.{node}.log"

    def create(self, script: str) -> None:
        self.folder.mkdir(mode=0o700, parents=True)
        self.script.write_text(script, encoding="utf-8", errors="surrogateescape")
        # NFS may go on reporting a file as missing for a minute after it has been made.
        (self.folder / "cancelled").touch()

    def cancel(self, element: int | None) -> None:
        with (self.folder / "cancelled").open("a") as file:
            print("all" if element is None else element, file=file)

    def progress(self, element: int, queued: Progress | None) -> Progress:
        """`queued` is what the scheduler says, if it still knows the job."""
        journal = f"{element}.journal"
        # Reading the journal creates it. A large array's pending elements should not each get a file.
        if queued and queued.state == AppState.PENDING and not (self.folder / journal).exists():
            return queued
        lines = self._lines(journal)
        restarts = max(0, sum(line in ("started", "retried") for line in lines) - 1)
        word, _, message = (lines[-1] if lines else "").partition(" ")
        if queued and queued.state in (AppState.PENDING, AppState.RUNNING):
            return Progress(queued.state, queued.message, restarts)
        if word in _ENDINGS:
            return Progress(AppState[word], message, restarts)
        if {"all", str(element)} & set(self._lines("cancelled")):
            return Progress(AppState.CANCELLED, "Cancelled.", restarts)
        if queued and (lines or queued.state != AppState.FAILED):
            return Progress(queued.state, queued.message, restarts)
        if lines:
            return Progress(AppState.FAILED, "It left the queue before it had finished.", restarts)
        advice = "If nobody cancelled it, the nodes cannot write to its output, error or job_dir."
        said = f" {queued.message}" if queued else ""
        return Progress(AppState.FAILED, f"It left the queue without starting.{said} {advice}")

    def _lines(self, name: str) -> list[str]:
        with open_shared(self.folder / name) as file:
            return file.read().decode(errors="replace").splitlines()
