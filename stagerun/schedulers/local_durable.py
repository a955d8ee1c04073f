"""A local TorchX scheduler that keeps its state on disk, retries, and lets a stopped job save."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream, filter_regex
from torchx.schedulers.ids import make_unique

from stagerun.schedulers.local_job import LocalJob, Replica, Request, Status, jobs_folder
from stagerun.signals import RUN_ME_AGAIN, STOP_SIGNALS

_POLL_SECONDS = 0.1


class LocalDurableScheduler(Scheduler):
    """Runs each replica as a process on this machine, in the current folder."""

    def __init__(self, session_name: str) -> None:
        super().__init__("local_durable", session_name)
        self._attached: dict[LocalJob, subprocess.Popen[str]] = {}

    def _run_opts(self) -> specs.runopts:
        options = specs.runopts()
        options.add("grace_seconds", type_=int, default=600, help="how long a stopped job may take to save")
        options.add("detach", type_=bool, default=False, help="keep running when the submitting process ends")
        return options

    def _validate(self, app: specs.AppDef, scheduler: str, cfg: Mapping[str, Any]) -> None:
        """Resources mean nothing here, so a role may lack them."""

    def _submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
        app_id, cwd = make_unique(app.name), os.getcwd()
        replicas = []
        for role in app.roles:
            for number in range(role.num_replicas):
                own = specs.macros.Values(cwd, app_id, str(number), "TORCHX_RANK0_HOST").apply(role)
                path = os.pathsep.join(filter(None, [own.env.get("PATH"), os.environ.get("PATH"), cwd]))
                env = {"PET_LOG_DIR": str(_job(app_id).folder / "torchrun"), **own.env}
                env |= {"PATH": path, "TORCHX_RANK0_HOST": "localhost"}
                replicas.append(
                    Replica(role=role.name, number=number, command=[own.entrypoint, *own.args], env=env)
                )
        request = Request(
            app_id=app_id,
            name=app.name,
            cwd=cwd,
            replicas=replicas,
            least_replicas={role.name: role.min_replicas or role.num_replicas for role in app.roles},
            max_retries=max(role.max_retries for role in app.roles),
            grace_seconds=cfg["grace_seconds"],
            detach=cfg["detach"],
        )
        return specs.AppDryRunInfo(request, lambda request: json.dumps(request.model_dump(), indent=2))

    def schedule(self, dryrun_info: specs.AppDryRunInfo) -> str:
        request: Request = dryrun_info.request
        job = _job(request.app_id)
        job.folder.mkdir(mode=0o700, parents=True)
        for replica in request.replicas:
            job.log(replica.role, replica.number).parent.mkdir(parents=True, exist_ok=True)
            job.log(replica.role, replica.number).touch()
        with job.supervisor_log.open("w") as log:
            # The supervisor inherits the lock, so there is no moment at which the job looks dead.
            fcntl.flock(log, fcntl.LOCK_EX)
            job.write(Status(name=request.name, replicas={r.role: r.number + 1 for r in request.replicas}))
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "stagerun.schedulers.supervisor", job.folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        print(json.dumps(request.model_dump()), file=supervisor.stdin, flush=True)
        if not request.detach:
            self._attached[job] = supervisor
        if _in_torchx_run():
            _forward_signals(job, request.detach)
        return request.app_id

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        job = _job(app_id)
        if not job.exists():
            return None
        status = _status(job)
        state = specs.AppState[status.state]
        return DescribeAppResponse(
            app_id=app_id,
            state=state,
            num_restarts=status.restarts,
            msg=status.message,
            ui_url=job.folder.as_uri(),
            roles=[specs.Role(name, image="", num_replicas=count) for name, count in status.replicas.items()],
        )

    def log_iter(
        self,
        app_id: str,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: Stream | None = None,
    ) -> Iterable[str]:
        if streams not in (None, Stream.COMBINED) or since or until:
            raise ValueError(
                "local_durable keeps one log for each replica, without times or separate streams."
            )
        lines = _lines(_job(app_id), role_name, k, should_tail)
        return filter_regex(regex, lines) if regex else lines

    def _cancel_existing(self, app_id: str) -> None:
        job = _job(app_id)
        job.stop_request.touch()
        while _status(job).state == "RUNNING":
            time.sleep(_POLL_SECONDS)

    def _delete_existing(self, app_id: str) -> None:
        self._cancel_existing(app_id)
        shutil.rmtree(_job(app_id).folder)

    def close(self) -> None:
        attached, self._attached = self._attached, {}
        for supervisor in attached.values():
            supervisor.communicate()
        # `torchx run` itself knows only 0 and 1.
        if _in_torchx_run() and any(job.exists() and job.read().saved for job in attached):
            raise SystemExit(RUN_ME_AGAIN)

    def list(self, cfg: Mapping[str, Any] | None = None) -> Any:
        jobs = [
            LocalJob(file.parent)
            for file in sorted(jobs_folder().glob("*/status.json"), key=os.path.getmtime)
        ]
        statuses = {job.folder.name: _status(job) for job in jobs}
        return [ListAppResponse(name, specs.AppState[s.state], name=s.name) for name, s in statuses.items()]


def create_scheduler(session_name: str, **_: object) -> LocalDurableScheduler:
    return LocalDurableScheduler(session_name)


def _job(app_id: str) -> LocalJob:
    return LocalJob(jobs_folder() / app_id)


def _status(job: LocalJob) -> Status:
    supervised = job.supervised()
    status = job.read()
    if status.state == "RUNNING" and not supervised:
        job.kill_processes()
        status.state, status.message = "FAILED", "Its supervisor was killed, or the machine restarted."
    return status


def _lines(job: LocalJob, role: str, number: int, follow: bool) -> Iterator[str]:
    with job.log(role, number).open("rb") as log:
        line, running = b"", follow
        while (more := log.readline()) or running:
            line += more
            if line.endswith(b"\n"):
                yield line.decode(errors="replace")
                line = b""
            elif running := running and job.supervised():
                time.sleep(_POLL_SECONDS)
        if line:
            yield line.decode(errors="replace") + "\n"


def _in_torchx_run() -> bool:
    """Only there are the process's signals and exit status ours to use."""
    is_cli = os.environ.get("TORCHX_CONTEXT_NAME") == "cli_run" and "torchx.cli.cmd_run" in sys.modules
    return is_cli and threading.current_thread() is threading.main_thread()


def _forward_signals(job: LocalJob, detach: bool) -> None:
    def stop(number: int, _: object) -> None:
        if detach:
            os.write(2, b"The job goes on. `torchx cancel` stops it.\n")
            raise SystemExit(128 + number)
        if number == signal.SIGINT and job.stop_request.exists():
            job.kill_request.touch()
            return
        job.stop_request.touch()
        with contextlib.suppress(OSError):
            os.write(2, b"Stopping the job. Ctrl-C again ends it at once, without saving.\n")

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
