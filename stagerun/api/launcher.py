"""Builds AppDefs from Python values, and submits them through TorchX's runner."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from torchx import specs
from torchx.runner import config as torchx_config
from torchx.specs.finder import ComponentValidationException

from stagerun import components
from stagerun.api.grid import folder_name, has_finished, points
from stagerun.api.handle import NOTHING_TO_DO, Handle, runner
from stagerun.api.keywords import as_words, flattened
from stagerun.api.shipping import copy_workspace, send
from stagerun.api.ticket import Element, Ticket
from stagerun.common.environment import PAYLOAD, WORKSPACE
from stagerun.common.errors import JobError, suggestion
from stagerun.launch.command_line import as_if_typed
from stagerun.launch.job_paths import JobPaths
from stagerun.launch.names import slug, unique
from stagerun.preflight.stored_keys import as_resumed, as_resumed_on_disk
from stagerun.spec.job import Data, Kind
from stagerun.spec.load import Command, load_command
from stagerun.spec.paths import require_place
from stagerun.storage.places import AnyPlace, Place, local_path, place
from stagerun.store.folder import PAYLOADS, RunFolder
from stagerun.user_code.payload import Payload

_Path = str | os.PathLike[str]
_FLAGS = set(inspect.signature(components.spmd).parameters) - {"args", "script", "m"}
_COMPONENTS = {"train": components.pipeline_train, "infer": components.pipeline_infer}
_WITH_ARRAYS = ("local_durable", "sbatch", "bsub", "k8s", "auto")


class Launcher:
    """Where jobs run, and on what.

    `scheduler` and `cfg` are `-s` and `-cfg`, with the same defaults from .torchxconfig. `flags` are the
    components' own, such as `j="2x8"` or `gpu=8`. Objects and return values travel through `folder`,
    which may be in a bucket. By default it is .stagerun: here, or in the run folder if that is in a bucket.
    """

    def __init__(
        self,
        scheduler: str | None = None,
        cfg: Mapping[str, Any] | None = None,
        *,
        folder: AnyPlace | None = None,
        **flags: Any,
    ) -> None:
        self._scheduler = scheduler or torchx_config.get_config("cli", "run", "scheduler") or "local_durable"
        if self._scheduler not in (known := runner().scheduler_backends()):
            raise JobError(f"Unknown scheduler {self._scheduler!r}. They are {', '.join(known)}.")
        for flag in flags.keys() - _FLAGS:
            hint = suggestion(flag, _FLAGS) or " A scheduler's options go in cfg."
            raise JobError(f"The components have no flag {flag!r}.{hint}")
        require_place("folder", folder)
        self._cfg, self._folder = dict(cfg or {}), None if folder is None else _absolute(folder)
        self._here = _absolute(PAYLOADS)
        self._flags: dict[str, Any] = flags | ({"j": str(flags["j"])} if "j" in flags else {})

    def using(self, cfg: Mapping[str, Any] | None = None, **flags: Any) -> Self:
        """A copy with more, or other, options and flags."""
        cfg, flags = self._cfg | dict(cfg or {}), self._flags | flags
        other = type(self)(self._scheduler, cfg, folder=self._folder, **flags)
        other._here = self._here
        return other

    def train(self, config: _Path | None = None, **keys: Any) -> Handle:
        """`pipeline_train`. A keyword is `model`, `data`, `out`, `task`, or a section as a dict."""
        return self._submit_job("train", config, keys)

    def infer(self, config: _Path | None = None, **keys: Any) -> Handle:
        """`pipeline_infer`, with keywords as for `train`."""
        return self._submit_job("infer", config, keys)

    def sweep(
        self,
        grid: Mapping[str, Iterable[Any]],
        config: _Path | None = None,
        *,
        out: AnyPlace,
        kind: Kind = "train",
        at_once: int | None = None,
        **keys: Any,
    ) -> Handle:
        """A job for each combination, in a folder of its own below `out`. Finished ones are left out."""
        require_place("out", out)
        apps: list[specs.AppDef] = []
        parts, payload = [], None
        for point in points(grid):
            folder = _absolute(out) / folder_name(point)
            own_keys = dict(flattened(keys)) | point | {"out": folder}
            # The points share one payload.
            app, command = self._job_app(kind, config, own_keys, payload)
            payload = app.roles[0].env.get(PAYLOAD)
            done = has_finished(as_resumed(command))
            parts.append(Element(element=None if done else len(apps), out=str(folder), point=point))
            apps += [] if done else [app]
        ticket = Ticket(kind=kind, parts=parts, is_array=True)
        if not apps:
            ticket.save(id := f"{NOTHING_TO_DO}{unique('sweep')}")
            return Handle(id, ticket)
        if "name" not in self._flags:
            apps[0].name = slug(_absolute(out).name)
        apps[0].roles = [app.roles[0] for app in apps]
        return self._submit(apps[0], ticket, len(apps), at_once)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Handle:
        """Calls `function` on every rank, under torchrun. Its results are the ranks' return values."""
        return self._submit_calls(function, [(args, kwargs)], is_array=False)

    def map(
        self, function: Callable[..., Any], arguments: Iterable[Any], *, at_once: int | None = None
    ) -> Handle:
        """Calls `function` with each tuple of arguments, as an array. Its results are rank 0's values."""
        calls: list[Any] = [(each if isinstance(each, tuple) else (each,), {}) for each in arguments]
        if not calls:
            raise JobError("map was given no arguments, so there is nothing to run.")
        return self._submit_calls(function, calls, is_array=True, at_once=at_once)

    def _submit_job(self, kind: Kind, config: _Path | None, keys: Mapping[str, Any]) -> Handle:
        app, command = self._job_app(kind, config, dict(flattened(keys)))
        return self._submit(app, Ticket(kind=kind, parts=[Element(out=command.job.out)]))

    def _job_app(
        self, kind: Kind, config: _Path | None, keys: Mapping[str, Any], payload: str | None = None
    ) -> tuple[specs.AppDef, Command]:
        # The job file may be in the workspace, and only the job says whether its folder is in a bucket.
        here = (self._folder and local_path(self._folder)) or self._here
        workspace, files = copy_workspace(here)
        file = None if config is None else files.get(os.fspath(config), os.fspath(config))
        words, objects = as_words(keys, files)
        command = load_command(kind, words, file, as_resumed=functools.partial(as_resumed_on_disk, kind))
        job = command.job
        folder = self._folder or (here if local_path(job.out) else place(job.out) / PAYLOADS)
        if workspace and folder != here:
            if not self._folder:
                RunFolder(job.out).check(as_resumed(command), kind)
            workspace, sent = copy_workspace(folder)
            words, objects = as_words(keys, files, sent)
            command = load_command(kind, words, file, as_resumed=functools.partial(as_resumed_on_disk, kind))
        unsent = Payload(folder / unique(kind)) if objects and not payload else None
        payload = str(unsent.folder) if unsent else payload
        with self._as_torchx_run():
            app = _COMPONENTS[kind](*words, config=file, **self._flags_with(payload, workspace))
        # They are sent only after the checks, so that a job that is refused leaves nothing behind.
        if unsent:
            send(unsent, objects)
        job_paths = JobPaths.of(app.roles[0])
        assert job_paths
        job_paths.inputs.extend(str(it) for it in (payload, workspace) if it and local_path(it))
        job_paths.note_in(app.roles[0])
        return app, command

    def _submit_calls(
        self, function: Callable[..., Any], calls: list[Any], is_array: bool, at_once: int | None = None
    ) -> Handle:
        if not callable(function):
            raise JobError(f"{function!r} is not a function. Give the function itself, without calling it.")
        folder = self._folder or self._here
        name, (workspace, _) = getattr(function, "__name__", "call"), copy_workspace(folder)
        arguments = {f"arguments-{number}": call for number, call in enumerate(calls)}
        payload = folder / unique(name)
        send(Payload(payload), {"function": function} | arguments)
        flags: dict[str, Any] = {"name": f"/{name}", "tee": 0} | self._flags_with(str(payload), workspace)
        with self._as_torchx_run():
            app = components.spmd(m="stagerun.apps.call", **flags)
            if app.roles[0].num_replicas > 1:
                # The nodes of each element meet at a port of their own.
                app.roles += [components.spmd(m="stagerun.apps.call", **flags).roles[0] for _ in calls[1:]]
        for role in app.roles:
            inputs = [str(workspace)] if workspace and local_path(workspace) else []
            JobPaths(str(payload), inputs, str(Data().cache_folder()), shares_out=True).note_in(role)
        parts = [Element(element=number) for number in range(len(calls))]
        ticket = Ticket(kind="call", parts=parts, is_array=is_array, parcel=str(payload))
        return self._submit(app, ticket, len(calls) if is_array else None, at_once)

    def _flags_with(self, payload: str | None, workspace: Place | None) -> dict[str, Any]:
        ours = {name: str(path) for name, path in ((PAYLOAD, payload), (WORKSPACE, workspace)) if path}
        return self._flags | {"env": {**(self._flags.get("env") or {}), **ours}}

    def _submit(
        self, app: specs.AppDef, ticket: Ticket, elements: int | None = None, at_once: int | None = None
    ) -> Handle:
        scheduler, cfg = self._scheduler, dict(self._cfg)
        if elements and scheduler not in _WITH_ARRAYS:
            raise JobError(
                f"{scheduler} has no arrays. For map and sweep, use one of {', '.join(_WITH_ARRAYS)}."
            )
        cfg |= {"array": elements} if elements else {}
        cfg |= {"array_limit": at_once} if at_once is not None else {}
        with self._as_torchx_run():
            torchx_config.apply(scheduler, cfg)
            if scheduler == "local_durable":
                # The job outlives a kernel that restarts.
                cfg.setdefault("detach", True)
            id = runner().run(app, scheduler, cfg)
        ticket.save(id)
        return Handle(id, ticket)

    @contextlib.contextmanager
    def _as_torchx_run(self) -> Iterator[None]:
        try:
            with as_if_typed(self._scheduler, self._cfg):
                yield
        except ComponentValidationException as error:
            raise JobError(str(error)) from None


def _absolute(folder: AnyPlace) -> Place:
    return path.expanduser().absolute() if (path := local_path(folder)) else place(folder)
