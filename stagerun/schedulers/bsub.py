"""IBM Spectrum LSF 10.1. Its arrays count from 1, and ours from 0."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from typing import ClassVar

from torchx import specs
from torchx.specs import AppState

from stagerun.common.errors import JobError, warn
from stagerun.common.signals import RUN_ME_AGAIN
from stagerun.launch.names import slug
from stagerun.schedulers.base import Progress
from stagerun.schedulers.batch.scheduler import BatchScheduler, Queue, call, mail_events
from stagerun.schedulers.options import Options
from stagerun.schedulers.submission import Submission

_STATES = {"DONE": AppState.SUCCEEDED, "EXIT": AppState.FAILED, "UNKWN": AppState.UNKNOWN}
_STATES |= dict.fromkeys(("PEND", "PSUSP", "WAIT", "PROV"), AppState.PENDING)
_CANCELS = ("TERM_OWNER", "TERM_ADMIN", "TERM_FORCE", "TERM_ORPHAN", "killed by owner", "killed by root")
_CONDITIONS = {"afterok": "done", "afterany": "ended", "afternotok": "exit"}
_ALIASES = {"-oo": "-o", "-eo": "-e", "-nnodes": "-n", "-rn": "-r"}

_FUNCTIONS = r"""
element=0 job_id=$LSB_JOBID
if "$is_array"; then element=$((LSB_JOBINDEX - 1)) job_id=${LSB_JOBID}_$((LSB_JOBINDEX - 1)); fi
hosts=($(printf '%s %s\n' $LSB_MCPU_HOSTS | awk '!seen[$1]++ {print $1}'))

launch() {
    local number pid pids=() status=0
    trap : TERM INT USR1 USR2
    export TORCHX_RANK0_HOST=${hosts[0]} STAGERUN_LAST_HOST=${hosts[${#hosts[@]} - 1]}
    bash "$folder/job.sh" node 0 &
    pids+=($!)
    for ((number = 1; number < ${#hosts[@]}; number++)); do
        blaunch -n -z "${hosts[number]}" -no-shell bash "$folder/job.sh" node "$number" ||
            { order "failed Node $number could not start, or was lost."; false; } &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do
        while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
        ((code == 0)) || status=1
    done
    return "$status"
}

# bkill begins with SIGINT. Otherwise it is the exit status, through -Q, that requeues.
was_killed() { "$interrupted"; }
requeue() { :; }
cancel_self() { :; }

# A retry would get the same hosts, so only a requeue can replace one.
lost_host() {
    local host
    for host in "${hosts[@]:1}"; do
        blaunch -n -z "$host" -no-shell true >/dev/null 2>&1 || { echo "$host"; return 0; }
    done
    false
}
"""


class BsubScheduler(BatchScheduler):
    backend = "bsub"
    supported = BatchScheduler.supported | {"bsub_options"}
    functions = _FUNCTIONS
    submitted = r"Job <(?P<number>\d+)> is submitted"
    # By default LSF ends a job that loses any host but its first, and does not rerun it.
    variables: ClassVar[dict[str, str]] = {"LSB_DJOB_COMMFAIL_ACTION": "KILL_TASKS"}

    def _asks_for_gpus(self, options: Options) -> bool:
        return any(word == "-gpu" or "ngpus_" in word for word in options.bsub_options)

    def _arguments(
        self, submission: Submission, role: specs.Role, output: str, error: str | None
    ) -> list[str]:
        options, resource = submission.options, role.resource
        cores, events = max(resource.cpu, 1), set(mail_events(options))
        if "requeue" in events:
            warn("bsub sends no e-mail on a requeue.")
        least = role.min_replicas or role.num_replicas
        limit = f"%{options.array_limit}" if options.array_limit else ""
        lead = max(1, math.ceil(submission.grace_seconds / 60))
        # Rounded up to minutes, the warning could come at the start. Then we rely on the limit's own SIGUSR2.
        warns = not options.time or lead < math.ceil(options.time / 60)
        flags: list[tuple[str, object]] = [
            # LSF reads brackets, wild cards and more in a name. `torchx list` shows it as it was given.
            ("-J", slug(submission.name) + (f"[1-{options.array}]{limit}" if options.array else "")),
            ("-n", ",".join(str(nodes * cores) for nodes in sorted({least, role.num_replicas}))),
            ("-R", f"span[ptile={cores}]"),
            ("-R", resource.memMB > 0 and not options.nomem and f"rusage[mem={resource.memMB}MB/host]"),
            ("-R", options.constraint and f"select[{options.constraint}]"),
            # By default LSF gives the same GPUs to other jobs too.
            ("-gpu", resource.gpu > 0 and f"num={resource.gpu}/host:j_exclusive=yes"),
            ("-q", " ".join(options.partition)),
            ("-P", options.account),
            ("-sla", options.qos),
            ("-W", options.time and math.ceil(options.time / 60)),
            # Every process of the job gets the warning, and blaunch ignores this one.
            ("-wa", warns and "URG"),
            ("-wt", warns and lead),
            ("-Q", options.requeue and RUN_ME_AGAIN),
            ("-r" if options.requeue else "-rn", True),
            ("-o", _pattern(output)),
            ("-e", error and _pattern(error)),
            ("-u", options.mail_user),
            ("-B", bool(events & {"begin", "all"})),
            ("-N", bool(events & {"end", "all"})),
            ("-Ne", "fail" in events and not events & {"end", "all"}),
            ("-w", " && ".join(f"{_CONDITIONS[how]}({_lsf_id(job)})" for how, job in options.dependency)),
            ("-ti", bool(options.dependency)),
        ]
        words = []
        for flag, value in flags:
            if value and not _overridden(flag, str(value), options.bsub_options):
                words += [flag] if value is True else [flag, str(value)]
        return [*words, *options.bsub_options]

    def _literal_path(self, path: str) -> str:
        if re.search(r"%[JjIa]|[\s'\"`$\\]", path):
            raise JobError(f"LSF cannot write to {shlex.quote(path)}. Set job_dir to a plainer path.")
        return path

    def _read_queue(self, cluster: str | None) -> Queue:
        try:
            text = call(["bjobs", "-a", "-json", "-o", "jobid jobindex stat exit_reason pend_reason"])
        except JobError as error:
            if "No job found" in str(error):
                return {}
            raise
        try:
            records = json.loads(text[text.find("{") :] or "{}").get("RECORDS", [])
        except ValueError:
            raise JobError(f"bjobs gave no JSON, but: {text.strip()[:200]}") from None
        queue = {}
        for record in records:
            if "STAT" in record:
                reason = record.get("EXIT_REASON") or record.get("PEND_REASON")
                state = _STATES.get(record["STAT"], AppState.RUNNING)
                if state == AppState.FAILED and any(sign in (reason or "") for sign in _CANCELS):
                    state = AppState.CANCELLED
                message = f"LSF says {record['STAT']}" + (f" ({reason})." if reason else ".")
                queue[record["JOBID"], max(0, int(record["JOBINDEX"] or 0) - 1)] = Progress(state, message)
        return queue

    def _kill(self, cluster: str | None, number: str, elements: Sequence[int] | None) -> None:
        try:
            call(["bkill", *([_lsf_id(f"{number}_{n}") for n in elements] if elements else [number])])
        except JobError as error:
            if "already finished" not in str(error):
                raise


def _overridden(flag: str, value: str, raw: Sequence[str]) -> bool:
    """-R may be repeated, and only a second span or memory request would clash."""
    if flag == "-R":
        part = "span[" if value.startswith("span") else "mem=" if value.startswith("rusage") else None
        return part is not None and any(part in word for word in raw)
    return _ALIASES.get(flag, flag) in {_ALIASES.get(word, word) for word in raw}


def _lsf_id(app_id: str) -> str:
    job_id, _, element = app_id.partition("_")
    return f"{job_id}[{int(element) + 1}]" if element else job_id


def _pattern(file: str) -> str:
    return file.replace("%j", "%J").replace("%a", "%I")
