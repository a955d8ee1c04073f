"""Records each start of a run in attempts.json, and writes the report when the run ends or stops."""

import contextlib
import datetime
import os
import socket
import time
from collections.abc import Sequence
from typing import Literal

from stagerun.parallel.mesh import Mesh
from stagerun.spec.job import Job
from stagerun.store.attempts import Attempt, Rank, read_attempts, write_attempts
from stagerun.store.folder import RunFolder
from stagerun.store.results.lines import Summary
from stagerun.telemetry.console import Console

_SECONDS_BETWEEN_WRITES = 30
_MOST_ERROR_CHARACTERS = 2000


class AttemptLog:
    def __init__(self, job: Job, mesh: Mesh, console: Console) -> None:
        self.job, self._mesh, self._console = job, mesh, console
        self._folder = RunFolder(job.out)
        self._attempts: list[Attempt] = []
        self._written = -float("inf")
        self.results: Summary | None = None

    def begin(
        self,
        holding: tuple[str, int],
        after: int,
        total: int,
        schedule: str | None = None,
        trainable: int | None = None,
    ) -> None:
        """A collective. Only training has a schedule, and parameters that train."""
        job, (holds, parameters) = self.job, holding
        ranks = self._mesh.gather(Rank(host=socket.gethostname(), holds=holds, parameters=parameters))
        if self._mesh.leads:
            size = job.data.micro_rows if job.code.model else job.data.micro_tokens
            room = size * job.train.microbatches if schedule and not job.task("train").on_policy else None
            schedule = schedule if self._mesh.pipeline_size > 1 else None
            attempt = Attempt(
                after=after, total=total, schedule=schedule, room=room, ranks=ranks, trainable=trainable
            )
            self._add(attempt)

    def begin_with_all_done(self, total: int) -> None:
        """For a start that only has to finish what a stopped one left. It loads no model."""
        if self._mesh.leads:
            earlier = read_attempts(self._folder.attempts)
            ranks = earlier[-1].ranks if earlier else []
            self._add(Attempt(after=total, total=total, schedule=None, room=None, ranks=ranks))

    def note_memory(self, peaks: Sequence[float]) -> None:
        if self._attempts:
            for rank, peak in zip(self._attempts[-1].ranks, peaks, strict=True):
                rank.peak_mb = round(peak, 1)
            if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
                self._written = time.monotonic()
                self._write_later(self._attempts)

    def note_failure(self, message: str) -> None:
        attempts, self._attempts = self._attempts, []
        if attempts:
            attempts[-1].ending, attempts[-1].error = "failed", message[-_MOST_ERROR_CHARACTERS:]
            # The failure may be that the folder cannot be written.
            with contextlib.suppress(Exception):
                self._write(attempts)

    def end(self, ending: Literal["finished", "stopped"]) -> None:
        """The run's work is safe by now, so a fault here must not change its exit status."""
        attempts, self._attempts = self._attempts, []
        if not attempts:
            return
        try:
            attempts[-1].ending = ending
            self._write(attempts)
            if ending == "stopped":
                # So a copy of a stopped run's folder has its metrics, wherever it resumes.
                self._folder.storage.log(self._folder.metrics).seal()
            if self.job.report.html:
                # Importing matplotlib takes time and memory, which only one rank need spend.
                from stagerun.report.page import write_report

                write_report([self._folder.path], self._folder.report, self.results)
                self._console.say(f"The report is {self._folder.report}")
        except Exception as error:
            self._console.say(f"Warning: the report could not be written: {error!r}")

    def _add(self, attempt: Attempt) -> None:
        attempt.job = os.environ.get("TORCHX_JOB_ID")
        attempts = [*read_attempts(self._folder.attempts), attempt]
        self._write(attempts)
        self._attempts = attempts

    def _write(self, attempts: list[Attempt]) -> None:
        self._write_later(attempts)
        self._folder.storage.settle()

    def _write_later(self, attempts: list[Attempt]) -> None:
        attempts[-1].last_seen = datetime.datetime.now(datetime.UTC)
        self._folder.storage.later(lambda: write_attempts(self._folder.attempts, attempts))
