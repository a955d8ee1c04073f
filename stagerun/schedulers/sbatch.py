"""Slurm 22.05 and later."""

import contextlib
import math
import os
import re
from collections.abc import Sequence

from torchx import specs
from torchx.specs import AppState

from stagerun.common.errors import JobError
from stagerun.schedulers.base import Progress
from stagerun.schedulers.batch.scheduler import BatchScheduler, Queue, call, mail_events, split_id
from stagerun.schedulers.options import Options
from stagerun.schedulers.submission import Submission

_STATES = {"COMPLETED": AppState.SUCCEEDED, "CANCELLED": AppState.CANCELLED}
_STATES |= dict.fromkeys(
    ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE", "PREEMPTED"), AppState.FAILED
)
_STATES |= dict.fromkeys(
    ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
    AppState.PENDING,
)
# sbatch refuses our flag together with any of these, so ours is left out when the user gives one.
_REPLACED_BY = {"--mem": ("--mem-per-",), "--gres": ("--gpus", "-G"), "--cpus-per-task": ("--cpus-per-gpu",)}
_GPU_FLAG = re.compile(r"(^| )(-G ?|--gpus[\w-]*[= ]|--(gres|tres-per-task)[= ]\S*gpu)(?!\S*\b0( |$))")
# sbatch takes --cluster too, as an abbreviation.
_CLUSTERS_FLAG = re.compile(r"(?:^| )(?:-M ?|--clusters?[= ])(\S+)")

_FUNCTIONS = r"""
# The user's defaults would hide this job from the commands below, or send them to another cluster.
unset SLURM_CLUSTERS "${!SQUEUE_@}" "${!SCANCEL_@}"
element=0 job_id=$SLURM_JOB_ID
if "$is_array"; then element=$SLURM_ARRAY_TASK_ID job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

launch() {
    TORCHX_RANK0_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    STAGERUN_LAST_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n '$p')
    export TORCHX_RANK0_HOST STAGERUN_LAST_HOST
    # From 22.05 on, srun does not inherit this.
    [ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
    exec srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        --export=ALL --kill-on-bad-exit=0 --wait=0 --quiet bash "$folder/job.sh" task
}
task() { node "$SLURM_NODEID"; }

# Slurm would requeue even a cancelled job. One that it is ending for another reason shows that reason, has
# been requeued already, or ended at the moment of its preemption.
ask() { SLURM_TIME_FORMAT=%s squeue -h -t all -j "$job_id" -O "$1: " | tr -d ' '; }
is_requeued() { (($(ask RestartCnt) + 0 > ${SLURM_RESTART_COUNT:-0})); }
was_killed() {
    [[ $(ask State) =~ COMPLETING|CANCELLED && $(ask Reason) != TimeLimit ]] &&
        [[ $(ask PreemptTime) != "$(ask EndTime)" ]] && ! is_requeued
}
requeue() { is_requeued || scontrol requeue "$job_id" || is_requeued; }
cancel_self() { scancel "$job_id"; }
# Slurm itself requeues a job that has lost a node.
lost_host() { false; }
"""


class SbatchScheduler(BatchScheduler):
    backend = "sbatch"
    supported = BatchScheduler.supported | {"sbatch_options"}
    functions = _FUNCTIONS
    submitted = r"^(?P<number>\d+)(?:;(?P<cluster>[\w.-]*))?\s*$"

    def _asks_for_gpus(self, options: Options) -> bool:
        defaults = [
            f"--{name.removeprefix('SBATCH_').lower().replace('_', '-')}={value}"
            for name, value in os.environ.items()
            if name.startswith("SBATCH_") and value
        ]
        return bool(_GPU_FLAG.search(" ".join([*defaults, *options.sbatch_options])))

    def _cluster(self, options: Options) -> str:
        if named := _CLUSTERS_FLAG.findall(" ".join(options.sbatch_options)):
            return named[-1]
        return os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS", "")

    def _arguments(
        self, submission: Submission, role: specs.Role, output: str, error: str | None
    ) -> list[str]:
        options, resource = submission.options, role.resource
        least = role.min_replicas or role.num_replicas
        limit = f"%{options.array_limit}" if options.array_limit else ""
        values = {
            # Slurm's own listings would show a line break as two jobs.
            "--job-name": " ".join(submission.name.splitlines()),
            "--nodes": least if least == role.num_replicas else f"{least}-{role.num_replicas}",
            "--ntasks-per-node": 1,
            "--cpus-per-task": max(resource.cpu, 0),
            "--gres": resource.gpu > 0 and f"gpu:{resource.gpu}",
            "--mem": resource.memMB > 0 and not options.nomem and f"{resource.memMB}M",
            "--partition": ",".join(options.partition),
            "--account": options.account,
            "--qos": options.qos,
            "--constraint": options.constraint,
            "--time": options.time and math.ceil(options.time / 60),
            "--signal": f"B:{options.signal}@{submission.grace_seconds}",
            "--output": _pattern(output, options.array),
            "--error": error and _pattern(error, options.array),
            "--open-mode": "append",
            "--export": "ALL",
            "--mail-user": options.mail_user,
            "--mail-type": ",".join(mail_events(options)).upper(),
            "--dependency": ",".join(f"{how}:{split_id(job)[1]}" for how, job in options.dependency),
            "--kill-on-invalid-dep": options.dependency and "yes",
            "--array": options.array and f"0-{options.array - 1}{limit}",
        }
        raw = options.sbatch_options
        ours = [
            f"{flag}={value}"
            for flag, value in values.items()
            if value and not any(word.startswith((f"{flag}=", *_REPLACED_BY.get(flag, ()))) for word in raw)
        ]
        return ["--parsable", "--requeue" if options.requeue else "--no-requeue", *ours, *raw]

    def _literal_path(self, path: str) -> str:
        # A backslash turns the patterns off, and is dropped unless it is doubled.
        return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")

    def _read_queue(self, cluster: str | None) -> Queue:
        # Not --json, which 22.05 lacks or gets wrong.
        command = ["squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%r"]
        queue = {}
        for line in _call_on(cluster, *command).splitlines():
            if line.count("|") >= 2:
                name, state, reason = line.split("|", 2)
                job_id, _, element = name.partition("_")
                message = f"Slurm says {state}" + (f" ({reason})." if reason != "None" else ".")
                if not element or element.isdigit():
                    queue[job_id, int(element or 0)] = Progress(_STATES.get(state, AppState.RUNNING), message)
        return queue

    def _on_cluster(self, job_id: str, cluster: str) -> str:
        """Refuses a job of another cluster. Slurm would wait for the job of that number on its own."""
        theirs, _ = split_id(job_id)
        if theirs == cluster:
            return job_id
        if not theirs:
            found = self._find(job_id)
            # As for Slurm, a bare number is a job of that cluster, unless we know that it went elsewhere.
            if not found and "," not in cluster:
                return f"{cluster}.{job_id}"
            if found and found.job.cluster is None:
                return job_id
        settings = _call_on("", "scontrol", "show", "config")
        own = re.findall(r"^ClusterName\s*= (\S+)", settings, re.MULTILINE)[0]
        if (theirs or own) != (cluster or own):
            raise JobError(
                f"dependency names {job_id}, a job of the cluster {theirs or own}, and this one goes to "
                f"{cluster or own}. Give both the same --clusters, and name the job by its handle."
            )
        return job_id

    def _require_known(self, job_id: str) -> None:
        cluster, number = split_id(job_id)
        command = ["squeue", "--noheader", "--states=all", "--format=%i|", f"--jobs={number}"]
        with contextlib.suppress(JobError):
            if "|" in _call_on(cluster, *command):
                return
        raise JobError(
            f"dependency names {job_id}, a job that Slurm does not know. Check the id, or remove it."
        )

    def _kill(self, cluster: str | None, number: str, elements: Sequence[int] | None) -> None:
        _call_on(cluster, "scancel", *([f"{number}_{n}" for n in elements] if elements else [number]))


def _call_on(cluster: str | None, *command: str) -> str:
    """Leaves out the user's defaults, such as SQUEUE_PARTITION, which would hide jobs."""
    environment = {k: it for k, it in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    if cluster:
        environment["SLURM_CLUSTERS"] = cluster
    elif cluster is not None:
        environment.pop("SLURM_CLUSTERS", None)
    return call(command, env=environment)


def _pattern(file: str, array: int | None) -> str:
    return "%%".join(part.replace("%j", "%A") for part in file.split("%%")) if array else file
