"""What our schedulers do alike: read the options, hide secrets, and refuse in plain words."""

import abc
import contextlib
import copy
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar

from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream, filter_regex
from torchx.specs import AppState

from stagerun.errors import JobError
from stagerun.launch.refusal import refusing
from stagerun.launch.secrets import HIDDEN, hidden
from stagerun.schedulers.options import SYNONYMS, Options
from stagerun.schedulers.submission import Submission

log = logging.getLogger("stagerun")
EVERYWHERE = {"job_name", "setup", "env", "secret_env", "command_prefix", "command_template"}
EVERYWHERE |= {"grace_seconds", "array", "array_limit"}
_TELLING_FIRST = (AppState.RUNNING, AppState.PENDING, AppState.UNKNOWN, AppState.FAILED, AppState.CANCELLED)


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
    def _list(self, options: Options) -> list[ListAppResponse]: ...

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
            options = Options.read(cfg)
            for name in options.lacking(self.supported):
                log.warning("Warning: %s has no option %s, so it is ignored.", self.backend, name)
            request = self._request(Submission(app, options))
        return specs.AppDryRunInfo(request, _shown)

    def submit_dryrun(self, app: specs.AppDef, cfg: Mapping[str, Any]) -> specs.AppDryRunInfo:
        info = super().submit_dryrun(app, cfg)
        info.app = copy.copy(app)
        info.app.roles = [copy.copy(role) for role in app.roles]
        for role in info.app.roles:
            role.env = hidden(role.env)
        if "env" in info.cfg:
            info.cfg = dict(info.cfg, env=hidden(Options.read({"env": info.cfg["env"]}).env))
        return info

    def schedule(self, dryrun_info: specs.AppDryRunInfo) -> str:
        with refusing():
            if problems := dryrun_info.request.problems:
                raise JobError("\n ".join(problems))
            return self._submit(dryrun_info.request)

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        with _plainly():
            return self._describe(app_id)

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
                f"{self.backend} keeps one log for each replica, without times or separate streams."
            )
        lines = self._log_lines(app_id, role_name, k, should_tail)
        return filter_regex(regex, lines) if regex else lines

    def _cancel_existing(self, app_id: str) -> None:
        with _plainly():
            self._cancel(app_id)

    def list(self, cfg: Mapping[str, Any] | None = None) -> Any:
        with _plainly():
            return self._list(Options.read(cfg or {}))


def description(
    app_id: str,
    elements: Sequence[Progress],
    roles: Mapping[str, int],
    is_array: bool,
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
        roles=[specs.Role(name, image="", num_replicas=count) for name, count in roles.items()],
        roles_statuses=statuses,
    )


def _shown(request: Request) -> str:
    lines = [str(request)]
    lines += [f"{name}={HIDDEN} is passed on apart from this." for name in request.secrets]
    lines += [f"Warning: a real submission would be refused. {problem}" for problem in request.problems]
    return "\n".join(lines)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """TorchX's other commands print every exception but SystemExit with a traceback."""
    try:
        yield
    except JobError as error:
        if "torchx.cli.main" in sys.modules and threading.current_thread() is threading.main_thread():
            raise SystemExit(f"Error: {error}") from None
        raise
