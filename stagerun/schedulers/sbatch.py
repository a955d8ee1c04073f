"""Slurm 22.05 and later."""

import contextlib
import math
from collections.abc import Sequence

from torchx import specs
from torchx.specs import AppState

from stagerun.errors import JobError
from stagerun.schedulers.base import Progress
from stagerun.schedulers.batch import BATCH_OPTIONS, BatchScheduler, Queue, call, mail_events
from stagerun.schedulers.submission import Submission

_STATES = {"COMPLETED": AppState.SUCCEEDED, "CANCELLED": AppState.CANCELLED}
_STATES |= dict.fromkeys(
    ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE", "PREEMPTED"), AppState.FAILED
)
_STATES |= dict.fromkeys(
    ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
    AppState.PENDING,
)
# A later flag beats an earlier one of its name. These pairs are refused together instead.
_REPLACED_BY = {"--mem": ("--mem-per-",), "--gres": ("--gpus", "-G"), "--cpus-per-task": ("--cpus-per-gpu",)}

_FUNCTIONS = r"""
element=0 job_id=$SLURM_JOB_ID
if "$is_array"; then element=$SLURM_ARRAY_TASK_ID job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

launch() {
    TORCHX_RANK0_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    export TORCHX_RANK0_HOST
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
"""


class SbatchScheduler(BatchScheduler):
    supported = BATCH_OPTIONS | {"sbatch_options"}
    functions = _FUNCTIONS
    submitted = r"^(\d+)(?:;.*)?$"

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
            "--dependency": ",".join(map(":".join, options.dependency)),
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

    def _read_queue(self) -> Queue:
        # Not --json, which 22.05 lacks or gets wrong. A user's SQUEUE_PARTITION would hide jobs.
        unset = ["env", *(f"-uSQUEUE_{name}" for name in ("PARTITION", "ACCOUNT", "NAMES", "QOS"))]
        command = ["squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%r"]
        queue = {}
        for line in call([*unset, *command]).splitlines():
            if line.count("|") >= 2:
                name, state, reason = line.split("|", 2)
                job_id, _, element = name.partition("_")
                message = f"Slurm says {state}" + (f" ({reason})." if reason != "None" else ".")
                if not element or element.isdigit():
                    queue[job_id, int(element or 0)] = Progress(_STATES.get(state, AppState.RUNNING), message)
        return queue

    def _require_known(self, job_id: str) -> None:
        with contextlib.suppress(JobError):
            if call(["squeue", "--noheader", "--states=all", f"--jobs={job_id}"]):
                return
        raise JobError(
            f"dependency names {job_id}, a job that Slurm does not know. Check the id, or remove it."
        )

    def _kill(self, job_id: str, elements: Sequence[int] | None) -> None:
        call(["scancel", *([f"{job_id}_{element}" for element in elements] if elements else [job_id])])


def _pattern(file: str, array: int | None) -> str:
    return "%%".join(part.replace("%j", "%A") for part in file.split("%%")) if array else file


def create_scheduler(session_name: str, **_: object) -> SbatchScheduler:
    return SbatchScheduler("sbatch", session_name)
