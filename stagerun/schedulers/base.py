"""What our schedulers do alike: read the options, hide secrets, and refuse in plain words."""

import abc
import contextlib
import copy
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar

from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream, filter_regex
from torchx.specs import AppState

from stagerun.common.errors import JobError, warn
from stagerun.common.masking import HIDDEN, masked
from stagerun.launch.command_line import command_line, in_torchx_run, refusing, split_cfg
from stagerun.launch.secrets import hidden
from stagerun.schedulers.ending import reword_last_line
from stagerun.schedulers.options import SYNONYMS, Options
from stagerun.schedulers.submission import Submission

COMMON_OPTIONS = {"job_name", "setup", "env", "secret_env", "command_prefix", "command_template"}
COMMON_OPTIONS |= {"grace_seconds", "array", "array_limit", "array_variable", "python_prefix", "log_workers"}
# An array has the first of these states that any of its elements has.
_STATE_ORDER = (AppState.RUNNING, AppState.PENDING, AppState.UNKNOWN, AppState.FAILED, AppState.CANCELLED)

Outline = dict[str, Any]
"""What `torchx describe` shows of a job's first role."""


@dataclass(kw_only=True)
class Request:
    """What a scheduler will submit. Its `str` is what a dry run shows."""

    problems: list[str] = field(default_factory=list)
    """Why a real submission is refused. A dry run only warns, so that it works anywhere."""

    def __post_init__(self) -> None:
        # Not a field, because `torchx run --dryrun --json` prints every field.
        self.secrets: dict[str, str] = {}


@dataclass(frozen=True)
class Progress:
    """The state of one job, or of one element of an array."""

    state: AppState
    message: str = ""
    restarts: int = 0


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    """Outside a component, the `torchx` command prints a traceback for every exception but SystemExit."""
    try:
        yield
    except JobError as error:
        if "torchx.cli.main" in sys.modules and threading.current_thread() is threading.main_thread():
            raise SystemExit(f"Error: {error}") from None
        raise


class _RunOptions(specs.runopts):
    @_without_traceback()
    def cfg_from_str(self, cfg_str: str | None) -> dict[str, Any]:
        return self.resolve(split_cfg(cfg_str or "", dict(self)))

    def resolve(self, cfg: Mapping[str, Any], *, ignore_unknown: bool = False) -> dict[str, Any]:
        """Checks nothing. `Options` does, and accepts more forms of a value than TorchX would."""
        return {self.canonical_key(key) or key: value for key, value in cfg.items() if value is not None}


class BaseScheduler(Scheduler):
    """A subclass is its own factory for TorchX. It also has `_cancel_existing` and `_delete_existing`."""

    backend: str
    supported: ClassVar[set[str]]
    """The options that it has."""

    def __init__(self, session_name: str, **_: object) -> None:
        super().__init__(self.backend, session_name)

    cancel = _without_traceback()(Scheduler.cancel)
    delete = _without_traceback()(Scheduler.delete)

    @abc.abstractmethod
    def _request(self, submission: Submission) -> Request: ...

    @abc.abstractmethod
    def _submit(self, request: Any) -> str: ...

    @abc.abstractmethod
    def _describe(self, app_id: str) -> DescribeAppResponse | None: ...

    @abc.abstractmethod
    def _log_lines(self, app_id: str, role: str, node: int, follow: bool) -> Iterator[str]: ...

    @abc.abstractmethod
    def _list(self, options: Options) -> list[ListAppResponse]: ...

    def _asks_for_gpus(self, options: Options) -> bool:
        """Whether the scheduler's raw options, such as sbatch_options, ask for GPUs."""
        return False

    def _run_opts(self) -> specs.runopts:
        options = _RunOptions()
        for spelling in [*Options.model_fields, *SYNONYMS]:
            name = SYNONYMS.get(spelling, spelling)
            text = Options.model_fields[name].description if name == spelling else f"The same as {name}."
            options.add(spelling, str, text if name in self.supported else f"(Not on {self.backend}.)")
        return options

    def _validate(self, app: specs.AppDef, scheduler: str, cfg: Mapping[str, Any]) -> None:
        """A role may lack resources, and then asks for none."""

    @refusing()
    def _submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
        options = Options.read(_without_overruled(cfg))
        for name in sorted(options.model_fields_set - self.supported):
            warn(f"{self.backend} has no option {name}, so it is ignored.")
        for other in re.findall(r"(\w+)://", str(cfg.get("dependency"))):
            if other not in (self.backend, "auto"):
                raise JobError(f"dependency names a job of {other}, and this one goes to {self.backend}.")
        submission = Submission(app, options, self._asks_for_gpus(options))
        request = self._request(submission)
        request.secrets = submission.secrets()
        return specs.AppDryRunInfo(request, _shown)

    def submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
        """Hides the secrets in the app and the options, which a dry run prints beside the request."""
        # With --json, it also prints each field of the request, so that must be made from masked options.
        info = super().submit_dryrun(app, _masked_options(cfg) if command_line().dryrun else cfg)
        info.app = copy.copy(app)
        info.app.roles = [copy.copy(role) for role in app.roles]
        for role in info.app.roles:
            role.env, role.args = hidden(role.env), list(map(masked, role.args))
        info.cfg = _masked_options(info.cfg)
        if "env" in info.cfg:
            info.cfg = dict(info.cfg, env=hidden(Options.read({"env": info.cfg["env"]}).env))
        return info

    @refusing()
    def schedule(self, dryrun_info: specs.AppDryRunInfo) -> str:
        if problems := dryrun_info.request.problems:
            raise JobError("\n ".join(problems))
        app_id = self._submit(dryrun_info.request)
        if in_torchx_run():
            reword_last_line(lambda: self._all_logs(app_id))
        return app_id

    def _all_logs(self, app_id: str) -> Iterator[Iterator[str]]:
        found = self._describe(app_id)
        for role in found.roles if found else ():
            yield from (self._log_lines(app_id, role.name, node, False) for node in range(role.num_replicas))

    @_without_traceback()
    def describe(self, app_id: str) -> DescribeAppResponse | None:
        found = self._describe(app_id)
        # For an unknown job, TorchX would end these commands silently, as if they had worked.
        if not found and "torchx.cli.main" in sys.modules and {"cancel", "delete"} & set(sys.argv[1:4]):
            raise JobError(f"{self.backend} knows no job {app_id}. `torchx list` shows its jobs.")
        return found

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
            warn(f"{self.backend} keeps one log for each node, without times or streams.")
        found = self._describe(app_id)
        elements = [each.role for each in found.roles_statuses] if found else []
        if not elements or role_name in elements:
            lines = self._log_lines(app_id, role_name, k, should_tail)
        else:
            # `torchx run` asks for an array by its role's name, and gets the elements one after another.
            lines = (f"[{n}] {line}" for n in elements for line in self._log_lines(app_id, n, k, should_tail))
        return filter_regex(regex, lines) if regex else lines

    @_without_traceback()
    def list(self, cfg: Mapping[str, Any] | None = None) -> Any:
        return self._list(Options.read(cfg or {}))


def description(
    app_id: str,
    elements: Sequence[Progress],
    roles: Mapping[str, int],
    is_array: bool,
    known: Outline,
    url: str | None = None,
) -> DescribeAppResponse:
    """An array shows each element as a role, named by its index."""
    states = [element.state for element in elements]
    state = next((state for state in _STATE_ORDER if state in states), AppState.SUCCEEDED)
    message, statuses = elements[0].message, []
    if is_array:
        message = ", ".join(f"{states.count(each)} {each}" for each in sorted(set(states)))
        roles = {str(index): max(roles.values()) for index in range(len(elements))}
        statuses = [
            specs.RoleStatus(role, [specs.ReplicaStatus(0, each, role, hostname="")])
            for role, each in zip(roles, states, strict=True)
        ]
    return DescribeAppResponse(
        app_id=app_id,
        state=state,
        num_restarts=sum(element.restarts for element in elements),
        msg=message,
        ui_url=url,
        roles=[_role(name, count, known) for name, count in roles.items()],
        roles_statuses=statuses,
    )


def outline(role: specs.Role) -> Outline:
    fields = {"image": role.image, "entrypoint": role.entrypoint, "args": list(map(masked, role.args))}
    amounts = {name: getattr(role.resource, name) for name in ("cpu", "gpu", "memMB")}
    return fields | {"max_retries": role.max_retries, "resource": amounts}


def _role(name: str, count: int, known: Outline) -> specs.Role:
    resource = {"resource": specs.Resource(**known["resource"])} if known else {"image": ""}
    return specs.Role(name, num_replicas=count, **known | resource)


def _without_overruled(cfg: Mapping[str, Any]) -> Mapping[str, Any]:
    """TorchX lets -cfg beat .torchxconfig, but does not know our synonyms."""
    typed = command_line().cfg
    meant = {SYNONYMS.get(name, name) for name in typed}
    return {name: it for name, it in cfg.items() if name in typed or SYNONYMS.get(name, name) not in meant}


def _masked_options(cfg: Mapping[str, Any]) -> dict[str, Any]:
    return {name: masked(value) if isinstance(value, str) else value for name, value in cfg.items()}


def _shown(request: Request) -> str:
    lines = [str(request)]
    lines += [f"{name}={HIDDEN} is passed on apart from this." for name in request.secrets]
    lines += [f"Warning: a real submission would be refused. {problem}" for problem in request.problems]
    return masked("\n".join(lines))
