"""The process that runs one `local_durable` job: it starts the replicas, retries, and stops them gently."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stagerun.common.signals import LOCAL_JOB, RUN_ME_AGAIN, STOP_SIGNALS
from stagerun.schedulers.local.job import LIVE, LaunchPlan, LocalJob, Replica
from stagerun.schedulers.options import holds

_POLL_SECONDS = 0.1
# Once a peer has failed, the others can no longer save. They only need time to say what they saw.
_SECONDS_AFTER_FAILURE = 10


class Supervisor:
    def __init__(self, app_id: str, plan: LaunchPlan) -> None:
        self._job, self._whole = LocalJob.of(app_id), LocalJob.of(plan.app_id)
        self._plan = plan
        self._replicas = plan.elements[app_id]
        self._status = self._job.read()

    def run(self) -> None:
        if (refusal := self._wait_for_dependencies()) is not None:
            self._status.state, self._status.message = "CANCELLED", refusal
            return self._job.write(self._status)
        for attempt in range(self._plan.max_retries + 1):
            if attempt:
                self._note(f"{self._status.message} Restarting: retry {attempt} of {self._plan.max_retries}.")
            self._status.state, self._status.restarts = "RUNNING", attempt
            self._job.write(self._status)
            try:
                self._attempt()
            except OSError as error:
                self._status.state, self._status.message = "FAILED", f"Could not start the job: {error}."
            finally:
                self._job.kill_processes()
            if self._status.state != "FAILED" or self._stop_wanted():
                break
        self._job.write(self._status)

    def _wait_for_dependencies(self) -> str | None:
        """Returns why the job must not run, if so."""
        for condition, app_id in self._plan.dependency:
            other = LocalJob.of(app_id)
            while not self._stop_wanted() and (states := _states(other)) & set(LIVE):
                time.sleep(_POLL_SECONDS)
            if self._stop_wanted():
                break
            if not holds(condition, states == {"SUCCEEDED"}):
                return f"Its dependency {condition}:{app_id} can never hold."
        return "" if self._stop_wanted() else None

    def _attempt(self) -> None:
        processes = [self._start(replica) for replica in self._replicas]
        while None in (codes := [process.poll() for process in processes]):
            if self._stop_wanted():
                self._end(processes, self._plan.grace_seconds, signal.Signals[f"SIG{self._plan.signal}"])
            elif self._failure(codes):
                self._end(processes, _SECONDS_AFTER_FAILURE, signal.SIGTERM)
                break
            time.sleep(_POLL_SECONDS)
        status = self._status
        finished = Counter(it.role for it, code in zip(self._replicas, codes, strict=True) if code == 0)
        is_done = finished >= Counter(self._plan.least_replicas)
        status.saved = not is_done and RUN_ME_AGAIN in codes and 1 not in codes and not self._failure(codes)
        if is_done:
            status.state, status.message = "SUCCEEDED", ""
        elif status.saved:
            status.state, status.message = "CANCELLED", "Stopped cleanly. Run the same command to carry on."
        elif self._stop_wanted():
            status.state, status.message = "CANCELLED", ""
        else:
            status.state, status.message = "FAILED", self._failure(codes) or "Too few replicas finished."

    def _start(self, replica: Replica) -> subprocess.Popen[bytes]:
        environment = os.environ | replica.env | {LOCAL_JOB: self._job.folder.name}
        with self._job.log(replica.role, replica.number).open("ab") as log:
            return subprocess.Popen(
                replica.command,
                cwd=self._plan.cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _failure(self, codes: list[int | None]) -> str | None:
        """Why the job has failed, if it has. An elastic role may lose replicas down to its minimum."""
        left = Counter(replica.role for replica in self._replicas)
        for replica, code in zip(self._replicas, codes, strict=True):
            if code and code != RUN_ME_AGAIN:
                left[replica.role] -= 1
                if left[replica.role] < self._plan.least_replicas[replica.role]:
                    how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
                    return f"Replica {replica.number} of {replica.role} {how}."
        return None

    def _end(self, processes: list[subprocess.Popen[bytes]], grace: float, number: signal.Signals) -> None:
        deadline = time.monotonic() + grace
        _signal_groups(processes, number)
        while time.monotonic() < deadline and not self._whole.kill_request.exists():
            if all(process.poll() is not None for process in processes):
                return
            time.sleep(_POLL_SECONDS)
        _signal_groups(processes, signal.SIGKILL)
        for process in processes:
            process.wait()

    def _stop_wanted(self) -> bool:
        # Nothing follows the plan in the pipe, so it is readable only once the submitter has gone.
        orphaned = not self._plan.detach and select.select([sys.stdin], [], [], 0)[0]
        return bool(orphaned) or self._job.stop_request.exists() or self._whole.stop_request.exists()

    def _note(self, text: str) -> None:
        first = self._replicas[0]
        with self._job.log(first.role, first.number).open("a") as log:
            print(text, file=log)


def _states(job: LocalJob) -> set[str]:
    return {element.settled().state for element in job.elements()} if job.exists() else {"CANCELLED"}


def _signal_groups(processes: list[subprocess.Popen[bytes]], number: signal.Signals) -> None:
    for process in processes:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)


def main() -> None:
    job = LocalJob(Path(sys.argv[1]))
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: job.stop_request.touch())
    plan = LaunchPlan.model_validate(json.loads(sys.stdin.readline()))
    with ThreadPoolExecutor(plan.at_once) as pool:
        list(pool.map(lambda app_id: Supervisor(app_id, plan).run(), plan.elements))


if __name__ == "__main__":
    main()
