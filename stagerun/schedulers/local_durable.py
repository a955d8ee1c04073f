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
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse

from stagerun.common.errors import JobError
from stagerun.common.signals import RUN_ME_AGAIN, STOP_SIGNALS
from stagerun.launch.command_line import in_torchx_run
from stagerun.launch.names import unique
from stagerun.schedulers.base import COMMON_OPTIONS, BaseScheduler, Progress, Request, description, outline
from stagerun.schedulers.files import POLL_SECONDS, log_lines
from stagerun.schedulers.local.job import LIVE, LaunchPlan, LocalJob, Replica, Status, jobs_folder
from stagerun.schedulers.options import Options
from stagerun.schedulers.submission import Submission

_GRACE_SECONDS = 600


@dataclass(kw_only=True)
class LocalRequest(Request):
    plan: LaunchPlan

    def __str__(self) -> str:
        return json.dumps(self.plan.model_dump(), indent=2)


class LocalDurableScheduler(BaseScheduler):
    """Runs each replica as a process on this machine, in the current folder."""

    backend = "local_durable"
    supported = COMMON_OPTIONS | {"signal", "dependency", "detach"}

    def __init__(self, session_name: str, **_: object) -> None:
        super().__init__(session_name)
        self._attached: dict[LocalJob, subprocess.Popen[str]] = {}

    def _request(self, submission: Submission) -> LocalRequest:
        app_id, options, roles = unique(submission.name), submission.options, submission.app.roles
        if options.grace_seconds is None:
            options = options.model_copy(update={"grace_seconds": _GRACE_SECONDS})
            submission = replace(submission, options=options)
        elements = {
            f"{app_id}_{n}": _replicas(submission, f"{app_id}_{n}", [roles[n % len(roles)]], n)
            for n in range(options.array or 0)
        }
        plan = LaunchPlan(
            app_id=app_id,
            name=submission.name,
            cwd=os.getcwd(),
            outline=outline(roles[0]),
            elements=elements or {app_id: _replicas(submission, app_id, roles, 0)},
            at_once=options.array_limit or os.cpu_count() or 1,
            least_replicas={role.name: role.min_replicas or role.num_replicas for role in roles},
            max_retries=max(role.max_retries for role in roles),
            signal=options.signal,
            grace_seconds=submission.grace_seconds,
            dependency=options.dependency,
            detach=options.detach,
        )
        unknown = [job for _, job in options.dependency if not LocalJob.of(job).exists()]
        problems = [f"dependency names {job}, which is no local job." for job in unknown]
        return LocalRequest(plan=plan, problems=problems)

    def _submit(self, request: LocalRequest) -> str:
        plan, job = request.plan, LocalJob.of(request.plan.app_id)
        job.folder.mkdir(mode=0o700, parents=True)
        with job.supervisor_log.open("w") as log:
            # The supervisor inherits the lock, so there is no moment at which the job looks dead.
            fcntl.flock(log, fcntl.LOCK_EX)
            _make_folders(plan)
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "stagerun.schedulers.local.supervisor", job.folder],
                env=os.environ | request.secrets,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        print(json.dumps(plan.model_dump()), file=supervisor.stdin, flush=True)
        if not plan.detach:
            self._attached[job] = supervisor
        if _owns_process():
            _forward_signals(job, plan.detach)
        return plan.app_id

    def _describe(self, app_id: str) -> DescribeAppResponse | None:
        job = LocalJob.of(app_id)
        if not job.exists():
            return None
        statuses = [element.settled() for element in job.elements()]
        elements = [Progress(specs.AppState[each.state], each.message, each.restarts) for each in statuses]
        first, is_array = statuses[0], bool(job.read().array)
        return description(app_id, elements, first.replicas, is_array, first.outline, job.folder.as_uri())

    def _log_lines(self, app_id: str, role: str, node: int, follow: bool) -> Iterator[str]:
        job = LocalJob.of(app_id)
        if job.read().array:
            job = job.elements()[int(role)]
            [role] = job.read().replicas
        return log_lines(job.log(role, node), lambda: follow and job.settled().state in LIVE)

    def _cancel_existing(self, app_id: str) -> None:
        job = LocalJob.of(app_id)
        job.stop_request.touch()
        # One element of an array that has yet to start is not waited for. It sees the request when it does.
        awaited = ("RUNNING",) if job.is_element else LIVE
        while any(element.settled().state in awaited for element in job.elements()):
            time.sleep(POLL_SECONDS)

    def _delete_existing(self, app_id: str) -> None:
        job = LocalJob.of(app_id)
        if job.is_element:
            raise JobError(f"{app_id} is one element of an array. Delete the whole array.")
        self._cancel_existing(app_id)
        for each in {job, *job.elements()}:
            shutil.rmtree(each.folder)

    def close(self) -> None:
        attached, self._attached = self._attached, {}
        for supervisor in attached.values():
            supervisor.communicate()
        elements = [element for job in attached if job.exists() for element in job.elements()]
        # `torchx run` itself knows only 0 and 1.
        if _owns_process() and any(element.read().saved for element in elements):
            raise SystemExit(RUN_ME_AGAIN)

    def _list(self, options: Options) -> list[ListAppResponse]:
        files = sorted(jobs_folder().glob("*/status.json"), key=os.path.getmtime)
        jobs = [LocalJob(file.parent) for file in files]
        return [
            ListAppResponse(job.folder.name, found.state, name=job.read().name)
            for job in jobs
            if not job.is_element and (found := self._describe(job.folder.name))
        ]


def _replicas(submission: Submission, app_id: str, roles: list[specs.Role], element: int) -> list[Replica]:
    replicas, cwd = [], os.getcwd()
    for role in roles:
        for number in range(role.num_replicas):
            own = specs.macros.Values(cwd, app_id, str(number), "TORCHX_RANK0_HOST").apply(role)
            env = {"PET_LOG_DIR": str(LocalJob.of(app_id).folder / "torchrun"), **submission.environment(own)}
            env |= dict.fromkeys(submission.index_variables, str(element))
            path = os.pathsep.join(filter(None, [env.get("PATH"), os.environ.get("PATH"), cwd]))
            env |= {"PATH": path, "TORCHX_RANK0_HOST": "localhost"}
            command = submission.wrapped([own.entrypoint, *own.args])
            replicas.append(Replica(role=role.name, number=number, command=command, env=env))
    return replicas


def _make_folders(plan: LaunchPlan) -> None:
    whole = LocalJob.of(plan.app_id)
    for app_id, replicas in plan.elements.items():
        job = LocalJob.of(app_id)
        if job != whole:
            job.folder.mkdir(mode=0o700)
            job.supervisor_log.symlink_to(whole.supervisor_log)
        for replica in replicas:
            job.log(replica.role, replica.number).parent.mkdir(parents=True, exist_ok=True)
            job.log(replica.role, replica.number).touch()
        state = "PENDING" if plan.dependency or job != whole else "RUNNING"
        counts = {replica.role: replica.number + 1 for replica in replicas}
        job.write(Status(name=plan.name, replicas=counts, state=state, outline=plan.outline))
    if plan.app_id not in plan.elements:
        whole.write(Status(name=plan.name, replicas={}, array=len(plan.elements)))


def _owns_process() -> bool:
    """Whether we may set this process's signal handlers and exit status."""
    return in_torchx_run() and threading.current_thread() is threading.main_thread()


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
