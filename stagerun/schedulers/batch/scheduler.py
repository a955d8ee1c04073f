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
from typing import ClassVar, NamedTuple

import psutil
from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse
from torchx.specs import AppState
from torchx.util.types import none_throws

from stagerun.common.errors import JobError, warn
from stagerun.launch.job_paths import mount_of, within
from stagerun.launch.names import unique
from stagerun.schedulers.base import COMMON_OPTIONS, BaseScheduler, Progress, Request, description, outline
from stagerun.schedulers.batch.allocation import submission_environment
from stagerun.schedulers.batch.job import BatchJob
from stagerun.schedulers.files import POLL_SECONDS, log_lines, state_folder
from stagerun.schedulers.options import Options, holds
from stagerun.schedulers.submission import Submission
from stagerun.storage.places import local_path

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


class _Found(NamedTuple):
    job_id: str
    job: BatchJob
    element: int | None
    """Set if the id named one element of an array, as ID_N."""


class BatchScheduler(BaseScheduler):
    """`backend` is also the name of the command that submits."""

    supported = COMMON_OPTIONS | {"partition", "account", "qos", "constraint", "time", "nomem", "dependency"}
    supported |= {"output", "error", "job_dir", "mail_user", "mail_type", "signal", "requeue", "max_requeues"}

    functions: ClassVar[str]
    """Shell that sets $job_id and $element, and defines the functions that job.sh calls but lacks."""
    submitted: ClassVar[str]
    """A pattern that finds the job's `number`, and perhaps its `cluster`, in what the command prints."""
    variables: ClassVar[dict[str, str]] = {}
    """For the command that submits, unless the user has set them."""

    def __init__(self, session_name: str, **_: object) -> None:
        super().__init__(session_name)
        self._records = state_folder() / self.backend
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
        """Escapes `path`, because the scheduler reads an output file's name as a pattern."""

    def _cluster(self, options: Options) -> str:
        return ""

    def _request(self, submission: Submission) -> BatchRequest:
        options, role = submission.options, submission.uniform_role(self.backend)
        if role.mounts:
            warn(f"{self.backend} runs no container, so --mounts is ignored.")
        if options.time and submission.grace_seconds >= options.time:
            raise JobError(
                "With grace_seconds as long as the time limit, the job could do no work. Lower it."
            )
        for _, other in options.dependency:
            if not _ID.fullmatch(other):
                raise JobError(f"dependency names {other}, which is not the id of a {self.backend} job.")
        job_dir = os.path.abspath(os.path.expanduser(options.job_dir or self._records))
        job = BatchJob(
            name=submission.name,
            folder=Path(job_dir, unique(submission.name)),
            role=role.name,
            outline=outline(role),
            nodes=role.num_replicas,
            array=options.array,
            grace_seconds=submission.grace_seconds,
        )
        output, error = (file and os.path.expanduser(file) for file in (options.output, options.error))
        own_output = self._literal_path(str(job.folder / "scheduler.log"))
        outputs = [file for file in (output, error) if file]
        return BatchRequest(
            command=[self.backend, *self._arguments(submission, role, output or own_output, error)],
            script=self._script(submission, role, job),
            job=job,
            outputs=outputs,
            dependency=options.dependency,
            cluster=self._cluster(options),
            problems=list(self._problems(submission, outputs)),
        )

    def _problems(self, submission: Submission, outputs: list[str]) -> Iterator[str]:
        if not shutil.which(self.backend):
            yield _missing(self.backend)
        # With --image, the component took these for part of the image. A dependency may yet make them.
        for paths in [] if submission.options.dependency else submission.job_paths:
            for path in paths.missing_inputs():
                yield f"{path} does not exist, and this scheduler uses no image. Check the path."
        yield from _unshared(submission)
        for file in filter(os.path.isdir, outputs):
            yield f"{file} is a folder. Give output and error a file's name."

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
                # Without the folder, the scheduler would fail the job and give no reason.
                if folder and "%" not in folder:
                    os.makedirs(folder, exist_ok=True)
            job.create(request.script)
        except OSError as error:
            raise JobError(
                f"Cannot write the job's files: {error}. Check job_dir, output and error."
            ) from None
        # The path is passed in a variable, so that the scheduler cannot read a part of it as a directive.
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
        job.write(self._records / f"{job_id}.json")
        self._answers = {}
        return job_id

    def _check_dependencies(self, request: BatchRequest) -> None:
        """Slurm counts a dependency as met if it does not know the job, or has forgotten it."""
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
        job, elements = found.job, list(self._progress(found).values())
        is_array, url = bool(job.array) and found.element is None, job.folder.as_uri()
        return description(app_id, elements, {job.role: job.nodes}, is_array, job.outline, url)

    def _log_lines(self, app_id: str, role: str, node: int, follow: bool) -> Iterator[str]:
        job_id, job, element = none_throws(self._find(app_id))
        index = element if element is not None else int(role) if job.array else 0

        def may_grow() -> bool:
            return follow and not specs.is_terminal(self._progress(_Found(job_id, job, index))[index].state)

        return log_lines(job.log(index, node), may_grow, shared=True)

    def _cancel_existing(self, app_id: str) -> None:
        """Asks a running job to stop. The scheduler's own cancel would leave it only seconds to save."""
        job_id, job, element = found = none_throws(self._find(app_id))
        job.cancel(element)
        deadline = time.monotonic() + job.grace_seconds + _SECONDS_TO_WIND_UP
        killed: set[int] = set()
        self._answers = {}
        while True:
            live = {n: it for n, it in self._progress(found).items() if not specs.is_terminal(it.state)}
            late = time.monotonic() > deadline
            pending = [n for n, it in live.items() if it.state == AppState.PENDING and n not in killed]
            if to_kill := list(live) if late else pending:
                self._kill(job.cluster, split_id(job_id)[1], to_kill if job.array else None)
                killed.update(to_kill)
            if late or not live:
                return
            time.sleep(POLL_SECONDS)

    def _delete_existing(self, app_id: str) -> None:
        if not (found := self._find(app_id)) or found.element is not None:
            raise JobError(f"{app_id} is one element of an array. Delete the whole array.")
        self._cancel_existing(app_id)
        shutil.rmtree(found.job.folder, ignore_errors=True)
        (self._records / f"{app_id}.json").unlink()

    def _list(self, options: Options) -> list[ListAppResponse]:
        records = sorted(self._records.glob("*.json"), key=os.path.getmtime)
        return [
            ListAppResponse(record.stem, found.state, name=BatchJob.read(record).name)
            for record in records
            if (found := self._describe(record.stem))
        ]

    def _find(self, app_id: str) -> _Found | None:
        if not (parts := _ID.fullmatch(app_id)):
            return None
        job_id = app_id[: parts.end("number")]
        if not (record := self._records / f"{job_id}.json").exists():
            return None
        job, element = BatchJob.read(record), int(parts["element"]) if parts["element"] else None
        return _Found(job_id, job, element) if element is None or element < (job.array or 0) else None

    def _progress(self, found: _Found) -> dict[int, Progress]:
        job_id, job, element = found
        submitted = (self._records / f"{job_id}.json").stat().st_mtime
        queue, number = self._queue(job.cluster, since=submitted), split_id(job_id)[1]
        return {
            index: job.progress(index, queue if isinstance(queue, Progress) else queue.get((number, index)))
            for index in (range(job.array or 1) if element is None else [element])
        }

    def _queue(self, cluster: str | None, since: float) -> Queue | Progress:
        """If the controller does not answer, all jobs are UNKNOWN. A short outage must not end a wait."""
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


def call(command: Sequence[str], text: str = "", env: Mapping[str, str] | None = None) -> str:
    """Returns what the command printed."""
    if not shutil.which(command[0]):
        raise JobError(_missing(command[0]))
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise JobError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def mail_events(options: Options) -> list[str]:
    return list(options.mail_type) or (["end", "fail"] if options.mail_user else [])


def _missing(program: str) -> str:
    return f"There is no {program} on PATH. Use a login node, load the scheduler's module, or choose -s auto."


def _unshared(submission: Submission) -> Iterator[str]:
    """Only a folder in memory is surely private to this host. The workers check others when they start."""
    file_systems = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    for out in {os.path.realpath(paths.out) for paths in submission.job_paths if local_path(paths.out)}:
        if mount_of(out, file_systems) in ("tmpfs", "ramfs"):
            advice = "Put --out on a shared file system."
            yield f"{out} is in this host's memory, which the nodes do not share. {advice}"
        elif within(out, "/tmp") or within(out, "/var/tmp"):
            warn(f"nodes seldom share {out}. If these do not, put --out on a shared file system.")
