"""What Slurm and LSF have in common: a job script on a shared file system, and a queue to ask about it."""

import abc
import os
import re
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import ClassVar

import psutil
from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse
from torchx.specs import AppState

from stagerun.common.errors import JobError
from stagerun.launch.job_paths import within
from stagerun.launch.names import unique
from stagerun.schedulers.base import EVERYWHERE, BaseScheduler, Progress, Request, description, log, outline
from stagerun.schedulers.batch.allocation import submission_environment
from stagerun.schedulers.batch.job import BatchJob
from stagerun.schedulers.files import POLL_SECONDS, log_lines, state_folder
from stagerun.schedulers.options import Options, holds
from stagerun.schedulers.submission import Submission
from stagerun.storage import atomic
from stagerun.storage.places import in_bucket

BATCH_OPTIONS = EVERYWHERE | {"partition", "account", "qos", "constraint", "time", "nomem", "output", "error"}
BATCH_OPTIONS |= {"job_dir", "mail_user", "mail_type", "signal", "requeue", "max_requeues", "dependency"}
# TorchX asks for the status every second, from several threads, and a site's controller serves everyone.
_QUEUE_SECONDS = 2
_SECONDS_TO_WIND_UP = 15

Queue = dict[tuple[str, int], Progress]
"""By the job's number and the element's index."""
# Each Slurm cluster counts its jobs by itself, so the id of a job that went to another has that one's name.
_ID = re.compile(r"(?:(?P<cluster>[\w.-]+)\.)?(?P<number>\d+)(?:_(?P<element>\d+))?")


@dataclass(kw_only=True)
class BatchRequest(Request):
    command: list[str]
    script: str
    job: BatchJob
    outputs: list[str]
    dependency: list[tuple[str, str]]
    cluster: str
    """The cluster, or list of clusters, that the options name."""

    def __str__(self) -> str:
        return f"{shlex.join(self.command)}\n\n# It runs {self.job.script}:\n{self.script}"


class BatchScheduler(BaseScheduler):
    """`backend` is also the name of the command that submits."""

    functions: ClassVar[str]
    """Shell that sets $job_id and $element, and defines the functions that job.sh calls but lacks."""
    submitted: ClassVar[str]
    """A pattern that finds the job's `number`, and perhaps its `cluster`, in what the command prints."""
    variables: ClassVar[dict[str, str]] = {}
    """For the command that submits, unless the user has set them."""

    def __init__(self, backend: str, session_name: str) -> None:
        super().__init__(backend, session_name)
        self._records = state_folder() / backend
        self._asking = threading.Lock()
        self._answers: dict[str | None, tuple[float, Queue | Progress]] = {}

    @abc.abstractmethod
    def _arguments(
        self, submission: Submission, role: specs.Role, output: str, error: str | None
    ) -> list[str]: ...

    @abc.abstractmethod
    def _read_queue(self, cluster: str | None) -> Queue: ...

    @abc.abstractmethod
    def _kill(self, cluster: str | None, number: str, elements: Sequence[int] | None) -> None:
        """`elements` is None for a job that is no array."""

    @abc.abstractmethod
    def _literal_path(self, path: str) -> str:
        """As an output file's name, which the scheduler takes for a pattern."""

    def _cluster(self, options: Options) -> str:
        return ""

    def _request(self, submission: Submission) -> BatchRequest:
        options, role = submission.options, submission.uniform_role(self.backend)
        if role.mounts:
            log.warning("Warning: %s runs no container, so --mounts is ignored.", self.backend)
        if options.time and submission.grace_seconds >= options.time:
            raise JobError(
                "With grace_seconds as long as the time limit, the job could do no work. Lower it."
            )
        for _, other in options.dependency:
            if not _ID.fullmatch(other):
                raise JobError(f"dependency names {other}, which is not the id of a {self.backend} job.")
        job = BatchJob(
            name=submission.name,
            folder=Path(_absolute(options.job_dir or str(self._records))) / unique(submission.name),
            role=role.name,
            outline=outline(role),
            nodes=role.num_replicas,
            array=options.array,
            grace_seconds=submission.grace_seconds,
        )
        output, error = (file and os.path.expanduser(file) for file in (options.output, options.error))
        own_output = self._literal_path(str(job.folder / "scheduler.log"))
        request = BatchRequest(
            command=[self.backend, *self._arguments(submission, role, output or own_output, error)],
            script=self._script(submission, role, job),
            job=job,
            outputs=[file for file in (output, error) if file],
            dependency=options.dependency,
            cluster=self._cluster(options),
            problems=submission.missing_paths() + _unshared(submission),
        )
        request.problems += [
            f"{file} is a folder. Give output and error a file's name."
            for file in request.outputs
            if os.path.isdir(file)
        ]
        if not shutil.which(self.backend):
            request.problems.insert(0, _missing(self.backend))
        request.secrets = submission.secrets()
        return request

    def _script(self, submission: Submission, role: specs.Role, job: BatchJob) -> str:
        options = submission.options
        settings = {
            "folder": job.folder,
            "workdir": os.getcwd(),
            "is_array": str(bool(options.array)).lower(),
            "forwards": str(bool(options.output or options.error)).lower(),
            "signal": options.signal,
            "grace": submission.grace_seconds,
            "max_retries": role.max_retries,
            "max_requeues": options.max_requeues if options.requeue else 0,
        }
        parts = [
            "#!/bin/bash",
            *(f"{name}={shlex.quote(str(value))}" for name, value in settings.items()),
            f"\nrun_node() {{\n{submission.node_script(os.getcwd())}\n}}",
            self.functions,
            resources.files(__package__).joinpath("job.sh").read_text(),
        ]
        return "\n".join(parts)

    def _submit(self, request: BatchRequest) -> str:
        job = request.job
        self._check_dependencies(request)
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            for folder in (os.path.dirname(file) for file in request.outputs):
                # The scheduler would fail the job without a word.
                if folder and "%" not in folder:
                    os.makedirs(folder, exist_ok=True)
            job.create(request.script)
        except OSError as error:
            raise JobError(
                f"Cannot write the job's files: {error}. Check job_dir, output and error."
            ) from None
        # The path goes by the environment, where no scheduler can take a part of it for a directive.
        variables = self.variables | submission_environment() | request.secrets
        variables["STAGERUN_SCRIPT"] = str(job.script)
        try:
            answer = call(request.command, '#!/bin/bash\nexec bash "$STAGERUN_SCRIPT" lead\n', variables)
            if not (found := re.search(self.submitted, answer, re.MULTILINE)):
                raise JobError(f"{self.backend} named no job. Check {self.backend}_options. {answer}".strip())
        except JobError:
            shutil.rmtree(job.folder)
            raise
        job.cluster = found.groupdict().get("cluster") or ""
        job_id = f"{job.cluster}.{found['number']}" if job.cluster else found["number"]
        atomic.write_text(self._records / f"{job_id}.json", job.model_dump_json())
        self._answers = {}
        return job_id

    def _check_dependencies(self, request: BatchRequest) -> None:
        """Slurm takes a job that it does not know, or has forgotten, for one that ended as was wished."""
        for condition, app_id in request.dependency:
            app_id = self._on_cluster(app_id, request.cluster)
            if not (found := self._describe(app_id)):
                self._require_known(app_id)
            elif specs.is_terminal(found.state) and not holds(condition, found.state == AppState.SUCCEEDED):
                raise JobError(
                    f"Job {app_id} has ended as {found.state}, so {condition}:{app_id} can never hold."
                )

    def _on_cluster(self, job_id: str, cluster: str) -> str:
        """The full id of a dependency of a job that goes to `cluster`."""
        if split_id(job_id)[0]:
            raise JobError(f"dependency names {job_id}, which is not the id of a {self.backend} job.")
        return job_id

    def _require_known(self, job_id: str) -> None:
        """For a scheduler that would not refuse a dependency on an unknown job itself."""

    def _describe(self, app_id: str) -> DescribeAppResponse | None:
        if not (found := self._find(app_id)):
            return None
        job_id, job, element = found
        elements = list(self._progress(job_id, job, element).values())
        is_array = bool(job.array) and element is None
        return description(
            app_id, elements, {job.role: job.nodes}, is_array, job.outline, job.folder.as_uri()
        )

    def _log_lines(self, app_id: str, role: str, node: int, follow: bool) -> Iterator[str]:
        found = self._find(app_id)
        assert found
        job_id, job, element = found
        index = element if element is not None else int(role) if job.array else 0

        def may_grow() -> bool:
            return follow and not specs.is_terminal(self._progress(job_id, job, index)[index].state)

        return log_lines(job.log(index, node), may_grow, shared=True)

    def _cancel(self, app_id: str) -> None:
        """The scheduler's own cancel would leave a running job only seconds to save in."""
        found = self._find(app_id)
        assert found
        job_id, job, element = found
        job.cancel(element)
        deadline = time.monotonic() + job.grace_seconds + _SECONDS_TO_WIND_UP
        killed: set[int] = set()
        self._answers = {}
        while True:
            live = {
                n: p
                for n, p in self._progress(job_id, job, element).items()
                if not specs.is_terminal(p.state)
            }
            late = time.monotonic() > deadline
            doomed = [n for n, p in live.items() if late or (p.state == AppState.PENDING and n not in killed)]
            if doomed:
                self._kill(job.cluster, split_id(job_id)[1], doomed if job.array else None)
                killed.update(doomed)
            if late or not live:
                return
            time.sleep(POLL_SECONDS)

    def _delete(self, app_id: str) -> None:
        if not (found := self._find(app_id)) or found[2] is not None:
            raise JobError(f"{app_id} is one element of an array. Delete the whole array.")
        self._cancel(app_id)
        shutil.rmtree(found[1].folder, ignore_errors=True)
        (self._records / f"{app_id}.json").unlink()

    def _list(self, options: Options) -> list[ListAppResponse]:
        records = sorted(self._records.glob("*.json"), key=os.path.getmtime)
        return [
            ListAppResponse(record.stem, found.state, name=BatchJob.read(record).name)
            for record in records
            if (found := self._describe(record.stem))
        ]

    def _find(self, app_id: str) -> tuple[str, BatchJob, int | None] | None:
        """ID_N is one element of an array."""
        if not (parts := _ID.fullmatch(app_id)):
            return None
        job_id = app_id[: parts.end("number")]
        if not (record := self._records / f"{job_id}.json").exists():
            return None
        job, element = BatchJob.read(record), int(parts["element"]) if parts["element"] else None
        return (job_id, job, element) if element is None or element < (job.array or 0) else None

    def _progress(self, job_id: str, job: BatchJob, element: int | None) -> dict[int, Progress]:
        submitted = (self._records / f"{job_id}.json").stat().st_mtime
        queue, number = self._queue(job.cluster, since=submitted), split_id(job_id)[1]
        return {
            index: job.progress(index, queue if isinstance(queue, Progress) else queue.get((number, index)))
            for index in (range(job.array or 1) if element is None else [element])
        }

    def _queue(self, cluster: str | None, since: float) -> Queue | Progress:
        """A controller that is briefly away must not end a wait, so that gives one UNKNOWN for all jobs."""
        with self._asking:
            now, answer = time.time(), self._answers.get(cluster)
            if not answer or answer[0] < max(since, now - _QUEUE_SECONDS):
                try:
                    answer = (now, self._read_queue(cluster))
                except JobError as error:
                    answer = (now, Progress(AppState.UNKNOWN, str(error)))
                self._answers[cluster] = answer
            return answer[1]


def split_id(app_id: str) -> tuple[str, str]:
    """The cluster's name, which may be empty, and the id by which that cluster knows the job."""
    cluster, _, own = app_id.rpartition(".")
    return cluster, own


def call(command: Sequence[str], text: str = "", environment: Mapping[str, str] | None = None) -> str:
    """Returns what the command printed."""
    if not shutil.which(command[0]):
        raise JobError(_missing(command[0]))
    done = subprocess.run(
        command,
        input=text,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise JobError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def mail_events(options: Options) -> list[str]:
    return list(options.mail_type) or (["end", "fail"] if options.mail_user else [])


def _missing(program: str) -> str:
    return f"There is no {program} on PATH. Use a login node, load the scheduler's module, or choose -s auto."


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _unshared(submission: Submission) -> list[str]:
    """Only memory is surely private to this host. The workers check the rest when they start."""
    problems = []
    mounts = sorted(psutil.disk_partitions(all=True), key=lambda mount: len(mount.mountpoint))
    for out in {
        os.path.realpath(job_paths.out) for job_paths in submission.job_paths if not in_bucket(job_paths.out)
    }:
        kind = [mount.fstype for mount in mounts if within(out, mount.mountpoint)][-1:]
        if kind in (["tmpfs"], ["ramfs"]):
            problems.append(
                f"{out} is in this host's memory, which the nodes do not share. "
                "Put --out on a shared file system."
            )
        elif within(out, "/tmp") or within(out, "/var/tmp"):
            log.warning(
                "Warning: nodes seldom share %s. If these do not, put --out on a shared file system.", out
            )
    return problems
