"""The options of all our schedulers. Each scheduler takes every one, and warns of those that it lacks."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from stagerun.common.errors import JobError, suggestion
from stagerun.spec.paths import refuse_url

SYNONYMS = {
    "name": "job_name",
    "queue": "partition",
    "project": "account",
    "walltime": "time",
    "email": "mail_user",
    "email_on": "mail_type",
    "signal_lead": "grace_seconds",
}
CONDITIONS = ("afterok", "afterany", "afternotok")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _items(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in re.split(r"[,;\n]", value) if item.strip()]


def _lower_items(value: Any) -> Any:
    return [str(item).lower() for item in _items(value)]


def _pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # With a pair on each line, values may hold commas.
    items = value.strip().splitlines() if "\n" in value else _items(value)
    pairs = [re.split(r"[:=]", item, maxsplit=1) for item in items if item.strip()]
    if any(len(pair) < 2 for pair in pairs):
        raise ValueError("Write NAME:VALUE pairs, with commas between them or one on each line")
    return {name.strip(): text.strip() for name, text in pairs}


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _lines(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list) else value


def _seconds(value: Any) -> int:
    text = str(value).lower().replace(" ", "")
    if text.isdigit():
        return 60 * int(text)
    if re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text):
        return round(sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(\w)", text)))
    if re.fullmatch(r"\d+-\d+(:\d+){0,2}|\d+:\d+:\d+", text):
        parts = re.split("[-:]", text if "-" in text else f"0-{text}")
        return sum(int(part) * unit for part, unit in zip(parts, _UNIT_SECONDS.values(), strict=False))
    differs = "Slurm reads that as minutes, and LSF as hours. " if re.fullmatch(r"\d+:\d+", text) else ""
    raise ValueError(f"{differs}Write minutes, or a time such as 4h, 1d12h, 4:00:00 or 1-12:00:00")


def _dependencies(value: Any) -> list[tuple[str, str]]:
    found = []
    for item in _items(value if isinstance(value, list) else str(value)):
        condition, _, jobs = str(item).partition(":")
        if condition.lower() not in CONDITIONS:
            condition, jobs = "afterok", str(item)
        ids = [jobs.rpartition("/")[2]] if "://" in jobs else jobs.split(":")
        found += [(condition.lower(), job) for job in ids]
    if not all(re.fullmatch(r"[\w.:-]+", job) for _, job in found):
        conditions = ", ".join(CONDITIONS)
        raise ValueError(f"Write a job's id or handle, perhaps after one of {conditions} and a colon")
    return found


def holds(condition: str, succeeded: bool) -> bool:
    """Whether a dependency is met by a job that has ended."""
    return condition == "afterany" or succeeded == (condition == "afterok")


def _short_time(value: Any) -> int:
    """Here a bare number is seconds, and not minutes."""
    return int(value) if str(value).strip().isdigit() else _seconds(value)


def _count(value: Any) -> Any:
    if re.search(r"\d[-,%]", str(value)):
        raise ValueError("Give the number of elements, as array=4 for 0-3, and any limit as array_limit")
    return value


def _has_command(template: str) -> str:
    if "{command}" not in template:
        raise ValueError("It must hold {command}")
    return template


def _signal_name(value: Any) -> str:
    return str(value).upper().removeprefix("SIG")


Items = Annotated[list[str], BeforeValidator(_items)]
Pairs = Annotated[dict[str, str], BeforeValidator(_pairs)]
Words = Annotated[list[str], BeforeValidator(_words)]
MailEvent = Literal["begin", "end", "fail", "requeue", "all"]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True)

    job_name: str | None = None
    """The name in the queue. Default: the component's --name."""
    partition: Items = []
    """The partition or queue, or several."""
    account: str | None = None
    """The account or project to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """What a node must offer, in the scheduler's own syntax."""
    time: Annotated[PositiveInt, BeforeValidator(_seconds)] | None = None
    """The time limit: minutes, 4h, 1d12h, 4:00:00 or 1-12:00:00."""
    nomem: bool = False
    """Ask for no memory, on a cluster that takes no such request."""
    output: str | None = None
    """A file that also gets the job's output. %j is the job's id, and %a its index in an array."""
    error: str | None = None
    """The same for its standard error. Default: it goes to output."""
    job_dir: str | None = None
    """Where job scripts and logs go. Every node must be able to write there."""
    mail_user: str | None = None
    """The address for e-mail."""
    mail_type: Annotated[list[MailEvent], BeforeValidator(_lower_items)] = []
    """When to send it: begin, end, fail, requeue or all. Default: end and fail."""
    setup: Annotated[str, BeforeValidator(_lines)] | None = None
    """Shell commands that run first on each node. If one fails, so does the job."""
    env: Pairs = {}
    """Environment variables, as A:1,B:2. The component's --env wins."""
    secret_env: Items = []
    """Names of variables to take from your environment, and to keep out of scripts and dry runs."""
    command_prefix: str | None = None
    """Shell words that go before each node's command."""
    command_template: Annotated[str, AfterValidator(_has_command)] | None = None
    """Shell in which {command}, without quotes, stands for each node's command."""
    python_prefix: Words = []
    """Words that go before each rank's Python command, such as a profiler's."""
    log_workers: bool = False
    """Log each rank's host, versions and device."""
    signal: Annotated[Literal["TERM", "USR1", "USR2"], BeforeValidator(_signal_name)] = "TERM"
    """The signal that asks the job to save and stop: TERM, USR1 or USR2."""
    grace_seconds: Annotated[int, Field(ge=0, lt=2**16), BeforeValidator(_short_time)] | None = None
    """How long before the time limit, or a kill, that signal comes. Default: 300, or locally 600."""
    requeue: bool = True
    """Run again after a preemption, the time limit, or exit status 75."""
    max_requeues: NonNegativeInt = 100
    """How often that may happen."""
    dependency: Annotated[list[tuple[str, str]], BeforeValidator(_dependencies)] = []
    """Ids or handles of jobs that must succeed first. afterany: or afternotok: may come before each."""
    array: Annotated[int, Field(gt=0, le=100_000), BeforeValidator(_count)] | None = None
    """Run this many copies, with STAGERUN_ARRAY_INDEX counting from 0."""
    array_limit: PositiveInt | None = None
    """How many of them may run at once."""
    array_variable: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    """Another variable that gets the index."""
    detach: bool = False
    """Keep a local job running when the submitting process ends."""
    namespace: str | None = None
    """Default: that of the kubeconfig's context, or inside a pod that of its service account."""
    service_account: str | None = None
    """The pods' service account."""
    run_as_user: PositiveInt | None = None
    """Make pods that the restricted Pod Security level admits, with this user and group id."""
    volumes: Items = []
    """CLAIM:/path or /host/path:/path, with :ro after one that is read-only."""
    secrets: Items = []
    """Secrets in the namespace, whose keys become environment variables."""
    pull_secrets: Items = []
    """Secrets for pulling the image."""
    gpu_resource: str = "nvidia.com/gpu"
    """The resource that --gpu counts."""
    tolerations: Items = []
    """Taints to tolerate, as KEY, KEY=VALUE or either with :EFFECT."""
    node_selector: Pairs = {}
    """Labels that a node must have, as KEY:VALUE."""
    priority_class: str | None = None
    """The pods' priority class."""
    sbatch_options: Words = []
    """More arguments for sbatch. They win."""
    bsub_options: Words = []
    """More arguments for bsub. They win."""
    k8s_options: str | dict[str, Any] | None = None
    """YAML, or a file of it, to merge into the Job. It wins."""

    @classmethod
    def read(cls, cfg: Mapping[str, Any]) -> "Options":
        values: dict[str, Any] = {}
        spellings: dict[str, tuple[str, Any]] = {}
        for spelling, value in cfg.items():
            if value is None or value == "":
                continue
            name = SYNONYMS.get(spelling, spelling)
            parsed = getattr(_validated(name, spelling, value), name)
            if values.setdefault(name, parsed) != parsed:
                other, other_value = spellings[name]
                raise JobError(
                    f"{other}={other_value} and {spelling}={value} are one option with two values. "
                    "Remove one, from -cfg or .torchxconfig."
                )
            spellings[name] = (spelling, value)
        return cls.model_construct(**values)


def _validated(name: str, spelling: str, value: Any) -> Options:
    if name not in Options.model_fields:
        hint = suggestion(name, [*Options.model_fields, *SYNONYMS])
        raise JobError(
            f"Unknown option {name!r}.{hint or ' Within one value, separate items with ;'} `torchx runopts` "
            "lists the options."
        )
    if name in ("output", "error", "job_dir"):
        refuse_url(f"The option {name}", str(value))
    try:
        return Options.model_validate({name: value})
    except ValidationError as error:
        # A variable's value may be a secret.
        shown = "that" if name == "env" else repr(value)
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise JobError(f"The option {spelling} cannot be {shown}. {reason}.") from None
