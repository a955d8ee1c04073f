"""Fits our AppDefs to TorchX's own schedulers, above all `local_docker`, through a role's `pre_proc` hook."""

import contextlib
import getpass
import glob
import os
from pathlib import Path
from typing import Any

from torchx import specs

from stagerun.common.errors import JobError, warn
from stagerun.common.masking import HIDDEN, masked
from stagerun.launch.command_line import command_line
from stagerun.launch.job_paths import JobPaths, image_problem, mount_of, within
from stagerun.launch.names import slug
from stagerun.launch.resources import Demand
from stagerun.launch.secrets import hidden, is_secret, marked
from stagerun.storage.places import local_path

_TORCHX_SCHEDULERS = ("docker", "kubernetes", "slurm", "local")
_PATIENCE_SECONDS = 10


class _Role(specs.Role):
    demand: Demand | None = None

    def pre_proc(self, scheduler: str, dryrun_info: specs.AppDryRunInfo) -> specs.AppDryRunInfo:
        # A sweep has a role for each job, and they share `dryrun_info`. Each warning is given once.
        warned: set[str] = vars(dryrun_info).setdefault("warned", set())
        for warning in self.demand.warnings(self, scheduler) if self.demand else ():
            if warning not in warned:
                warned.add(warning)
                warn(warning)
        if scheduler not in _TORCHX_SCHEDULERS:
            return dryrun_info
        if scheduler == "docker":
            _fit_containers(self, dryrun_info.request)
        if scheduler == "kubernetes" and (problem := image_problem(self)):
            warn(problem)
        secrets = [value for name, value in self.env.items() if is_secret(name, value) and value]

        def shown(_: object) -> str:
            text = repr(dryrun_info)
            for secret in secrets:
                text = text.replace(secret.replace("$$", "$"), HIDDEN)
            return masked(text)

        return specs.AppDryRunInfo(dryrun_info.request, shown)


def fitted(app: specs.AppDef, demand: Demand | None = None) -> specs.AppDef:
    """`app`, with its secrets marked and its roles given our `pre_proc` hook."""
    app.metadata = {name: masked(value) for name, value in app.metadata.items()}
    app.roles = [_Role(**vars(role)) for role in app.roles]
    command = command_line()
    for role in app.roles:
        if command.dryrun:
            # TorchX prints all of the AppDef, and with --json all of the request.
            role.env, role.args = hidden(role.env), list(map(masked, role.args))
        role.env = marked(role.env)
        role.demand = demand
    # `torchx run` builds an image before any hook runs, and so would fail before the hook could check.
    if command.scheduler == "local_docker" and not command.dryrun:
        _check_docker(app.roles[0])
    return app


def _check_docker(role: specs.Role) -> None:
    if not (daemon := _daemon()):
        raise JobError(
            f"No Docker daemon answers at {os.environ.get('DOCKER_HOST', 'its usual socket')}. "
            "Start it, and join the docker group; or run without Docker, with -s local_durable."
        )
    # From that file, TorchX builds an image of the user's own.
    if not os.path.exists("Dockerfile.torchx") and (problem := image_problem(role)):
        raise JobError(problem)
    if role.image.startswith("stagerun:") and not _has_image(role.image):
        raise JobError(f"Docker has no image {role.image}. Build it from schedulers/local_docker/Dockerfile.")
    if role.resource.cpu > daemon["NCPU"]:
        raise JobError(f"--cpu is {role.resource.cpu}, and Docker has {daemon['NCPU']} CPUs. Lower it.")
    if (job_paths := JobPaths.of(role)) and (mount := _mount_of(job_paths.out, role)) and mount.read_only:
        raise JobError(f"{job_paths.out} is on a read-only mount. Choose another --out.")
    for path in job_paths.missing_inputs() if job_paths else ():
        # A path below the current folder cannot be in the image.
        if within(path, os.getcwd()) and not _mount_of(path, role):
            raise JobError(f"{path} does not exist. Check the path.")


def _daemon() -> dict[str, Any] | None:
    import docker

    with contextlib.suppress(docker.errors.DockerException, OSError):
        return docker.from_env(timeout=_PATIENCE_SECONDS).info()
    return None


def _has_image(name: str) -> bool:
    import docker

    return bool(docker.from_env(timeout=_PATIENCE_SECONDS).images.list(name))


def _mount_of(path: str, role: specs.Role) -> Any:
    return mount_of(path, {mount.dst_path: mount for mount in role.mounts})


def _fit_containers(role: specs.Role, job: Any) -> None:
    from docker.types import Mount
    from torchx.schedulers.docker_scheduler import LABEL_APP_ID, LABEL_REPLICA_ID, LABEL_ROLE_NAME

    name, _, suffix = job.app_id.rpartition("-")
    job.app_id = job.app_id if job.app_id.isprintable() else f"{slug(name)}-{suffix}"
    host = f"{slug(name)[:20].rstrip('-')}-{suffix}-{slug(role.name)[:20].rstrip('-')}"
    job_paths = JobPaths.of(role)
    paths = _binds(job_paths, role) if job_paths else {}
    # As plain dicts, since `torchx run --dryrun --json` cannot copy a Mount.
    binds = [dict(Mount(path, path, "bind", read_only)) for path, read_only in paths.items()]
    # Containers run as the user, who then owns the run folder's files. Rootless Docker does so itself.
    own = job_paths and not _mount_of(job_paths.out, role) and os.getuid()
    user = own and "name=rootless" not in (_daemon() or {}).get("SecurityOptions", [])
    for container in job.containers:
        options = container.kwargs
        labels = options["labels"]
        labels[LABEL_APP_ID] = job.app_id
        if labels[LABEL_ROLE_NAME] != role.name:
            continue
        options["name"] = options["hostname"] = f"{host}-{labels[LABEL_REPLICA_ID]}"
        # As PID 1, a command without a handler would ignore SIGTERM.
        options["init"] = True
        options["mounts"] = options["mounts"] + binds
        # TorchX asks for a count, which gives every container the same first GPUs.
        if 0 < (gpus := role.resource.gpu) * role.num_replicas <= len(glob.glob("/dev/nvidia[0-9]*")):
            first = int(labels[LABEL_REPLICA_ID]) * gpus
            devices = [str(number) for number in range(first, first + gpus)]
            options["device_requests"][0].update(Count=0, DeviceIDs=devices)
        defaults = {"PYTHONUNBUFFERED": "1"}
        if role.resource.cpu > 0:
            defaults["STAGERUN_CORES"] = str(role.resource.cpu)
        if job_paths:
            defaults |= {"HF_HOME": _hub_home(), "XDG_CACHE_HOME": os.path.dirname(job_paths.token_cache)}
        if user:
            options["user"] = f"{os.getuid()}:{os.getgid()}"
            defaults |= {"USER": getpass.getuser(), "HOME": "/tmp"}
        variables = {name: str.__str__(value) for name, value in options["environment"].items()}
        options["environment"] = defaults | variables | {"TORCHX_RANK0_HOST": f"{host}-0"}


def _hub_home() -> str:
    from huggingface_hub import constants

    return constants.HF_HOME


def _binds(job_paths: JobPaths, role: specs.Role) -> dict[str, bool]:
    """Paths of this machine that the container gets under the same name, and whether each is read-only."""
    outputs = (job_paths.out, job_paths.token_cache, _hub_home())
    written = [path for path in outputs if local_path(path) and not _mount_of(path, role)]
    for path in [] if command_line().dryrun else written:
        os.makedirs(path, exist_ok=True)
    read = [path for path in map(_source_of, job_paths.inputs) if path and not _mount_of(path, role)]
    binds = dict.fromkeys((path for path in read if not any(within(path, each) for each in written)), True)
    return binds | dict.fromkeys(written, False)


def _source_of(pattern: str) -> str | None:
    """What to mount for an input. For a glob, that is the folder that holds all its matches."""
    if os.path.exists(pattern):
        return pattern
    matches = glob.glob(pattern, recursive=True)
    return os.path.commonpath([Path(match).parent for match in matches]) if matches else None
