"""What our schedulers do alike: read the options, hide secrets, and refuse in plain words."""

import abc
import contextlib
import copy
import logging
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

from stagerun.common.errors import JobError
from stagerun.common.masking import HIDDEN, masked
from stagerun.launch.command_line import command_line, in_torchx_run, split_cfg
from stagerun.launch.refusal import refusing
from stagerun.launch.secrets import hidden
from stagerun.schedulers.ending import reword_last_line
from stagerun.schedulers.options import SYNONYMS, Options
from stagerun.schedulers.submission import Submission

log = logging.getLogger("stagerun")
EVERYWHERE = {"job_name", "setup", "env", "secret_env", "command_prefix", "command_template"}
EVERYWHERE |= {"grace_seconds", "array", "array_limit", "array_variable", "python_prefix", "log_workers"}
_TELLING_FIRST = (AppState.RUNNING, AppState.PENDING, AppState.UNKNOWN, AppState.FAILED, AppState.CANCELLED)

Outline = dict[str, Any]
"""What `torchx describe` shows of a job's first role."""


@dataclass(kw_only=True)
class Request:
    """`secrets` is no field, since `torchx run --dryrun --json` prints every field."""

    problems: list[str] = field(default_factory=list)
    """Why a real submission is refused. A dry run only warns, so that it works anywhere."""

    def __post_init__(self) -> None:
        self.secrets: dict[str, str] = {}


@dataclass(frozen=True)
class Progress:
    """Of one job, or one element of an array."""

    state: AppState
    message: str = ""
    restarts: int = 0


class _RunOptions(specs.runopts):
    def cfg_from_str(self, cfg_str: str | None) -> dict[str, Any]:
        with _plainly():
            return self.resolve(split_cfg(cfg_str or "", dict(self)))

    def resolve(self, cfg: Mapping[str, Any], *, ignore_unknown: bool = False) -> dict[str, Any]:
        """`Options` checks them, and takes more forms than TorchX would."""
        return {self.canonical_key(key) or key: value for key, value in cfg.items() if value is not None}


class BaseScheduler(Scheduler):
    supported: ClassVar[set[str]]

    @abc.abstractmethod
    def _request(self, submission: Submission) -> Request:
        """Its `str` is what a dry run shows."""

    @abc.abstractmethod
    def _submit(self, request: Any) -> str: ...

    @abc.abstractmethod
    def _describe(self, app_id: str) -> DescribeAppResponse | None: ...

    @abc.abstractmethod
    def _log_lines(self, app_id: str, role: str, node: int, follow: bool) -> Iterator[str]: ...

    @abc.abstractmethod
    def _cancel(self, app_id: str) -> None: ...

    @abc.abstractmethod
    def _delete(self, app_id: str) -> None: ...

    @abc.abstractmethod
    def _list(self, options: Options) -> list[ListAppResponse]: ...

    def _asks_for_gpus(self, options: Options) -> bool:
        """In the scheduler's raw options."""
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

    def _submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
        with refusing():
            options = Options.read(_without_overruled(cfg))
            for name in options.lacking(self.supported):
                log.warning("Warning: %s has no option %s, so it is ignored.", self.backend, name)
            for other in re.findall(r"(\w+)://", str(cfg.get("dependency"))):
                if other not in (self.backend, "auto"):
                    raise JobError(f"dependency names a job of {other}, and this one goes to {self.backend}.")
            request = self._request(Submission(app, options, self._asks_for_gpus(options)))
        return specs.AppDryRunInfo(request, _shown)

    def submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
        # With --json, a dry run prints each field of the request.
        is_only_shown = (command := command_line()) and command.dryrun
        info = super().submit_dryrun(app, _masked_options(cfg) if is_only_shown else cfg)
        info.app = copy.copy(app)
        info.app.roles = [copy.copy(role) for role in app.roles]
        for role in info.app.roles:
            role.env, role.args = hidden(role.env), list(map(masked, role.args))
        info.cfg = _masked_options(info.cfg)
        if "env" in info.cfg:
            info.cfg = dict(info.cfg, env=hidden(Options.read({"env": info.cfg["env"]}).env))
        return info

    def schedule(self, dryrun_info: specs.AppDryRunInfo) -> str:
        with refusing():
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

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        with _plainly():
            found = self._describe(app_id)
            # TorchX would end these commands without a word, as if they had worked.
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
            log.warning("Warning: %s keeps one log for each node, without times or streams.", self.backend)
        found = self._describe(app_id)
        elements = [each.role for each in found.roles_statuses] if found else []
        lines = (
            self._log_lines(app_id, role_name, k, should_tail)
            if not elements or role_name in elements
            else (
                # Under the role's own name, as `torchx run` asks, an array gives its elements in turn.
                f"[{element}] {line}"
                for element in elements
                for line in self._log_lines(app_id, element, k, should_tail)
            )
        )
        return filter_regex(regex, lines) if regex else lines

    def _cancel_existing(self, app_id: str) -> None:
        with _plainly():
            self._cancel(app_id)

    def _delete_existing(self, app_id: str) -> None:
        with _plainly():
            self._delete(app_id)

    def list(self, cfg: Mapping[str, Any] | None = None) -> Any:
        with _plainly():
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
    state = next((state for state in _TELLING_FIRST if state in states), AppState.SUCCEEDED)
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
    typed = command.cfg if (command := command_line()) else {}
    meant = {SYNONYMS.get(name, name) for name in typed}
    return {
        name: value for name, value in cfg.items() if name in typed or SYNONYMS.get(name, name) not in meant
    }


def _masked_options(cfg: Mapping[str, Any]) -> dict[str, Any]:
    return {name: masked(value) if isinstance(value, str) else value for name, value in cfg.items()}


def _shown(request: Request) -> str:
    lines = [str(request)]
    lines += [f"{name}={HIDDEN} is passed on apart from this." for name in request.secrets]
    lines += [f"Warning: a real submission would be refused. {problem}" for problem in request.problems]
    return masked("\n".join(lines))


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """TorchX's other commands print every exception but SystemExit with a traceback."""
    try:
        yield
    except JobError as error:
        if "torchx.cli.main" in sys.modules and threading.current_thread() is threading.main_thread():
            raise SystemExit(f"Error: {error}") from None
        raise
