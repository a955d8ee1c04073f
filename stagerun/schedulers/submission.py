"""An AppDef with its options, and the shell that starts one of its nodes."""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence

from torchx import specs

from stagerun.common.environment import ARRAY_INDEX, LOG_WORKERS, NEEDS_GPU, PYTHON_PREFIX
from stagerun.common.errors import JobError
from stagerun.launch.job_paths import JobPaths
from stagerun.launch.secrets import is_secret
from stagerun.schedulers.options import Options

DEFAULT_GRACE_SECONDS = 300
# The option setup runs in a function, so that it cannot change the script's arguments.
_SET_UP = """\
set_up() {{ eval {commands}; }}
trap 'echo "Error: the commands of the option setup failed, or exited." >&2; exit 1' EXIT
set -e; set_up; set +e; trap - EXIT"""
# A signal reaches only the shell, which must pass it on and then wait for all that the template started.
_RUN_TEMPLATE = """\
trap 'trap : TERM; kill -TERM 0' TERM; trap : USR1 USR2
(trap : TERM USR1 USR2; eval {template}) &
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done
exit $status"""


@dataclasses.dataclass(frozen=True)
class Submission:
    """An array of N elements runs one role N times, or N roles once each."""

    app: specs.AppDef
    options: Options
    raw_gpus: bool = False
    """Whether the scheduler's raw options ask for GPUs, which the component cannot know."""

    def __post_init__(self) -> None:
        array, roles = self.options.array, self.app.roles
        if self.options.array_limit and not array:
            raise JobError("array_limit is set, and array is not. Add array=N, or remove the limit.")
        if array and len(roles) not in (1, array):
            raise JobError(f"An array of {array} needs one role or {array}, and the app has {len(roles)}.")
        outs = {paths.out for paths in self.job_paths if not paths.shares_out}
        if array and outs and len(outs) != array:
            raise JobError("The array's elements would all use one run folder. Submit a job for each --out.")
        for name in [*self.options.env, *self.options.secret_env, *(it for role in roles for it in role.env)]:
            if not name or "=" in name:
                raise JobError(f"{name!r} cannot be the name of an environment variable.")

    @property
    def name(self) -> str:
        return self.options.job_name or self.app.name

    @property
    def job_paths(self) -> list[JobPaths]:
        return [job_paths for role in self.app.roles if (job_paths := JobPaths.of(role))]

    @property
    def grace_seconds(self) -> int:
        """By default, a short job keeps at least three quarters of its time for work."""
        if self.options.grace_seconds is not None:
            return self.options.grace_seconds
        time = self.options.time
        return min(DEFAULT_GRACE_SECONDS, time // 4) if time else DEFAULT_GRACE_SECONDS

    @property
    def index_variables(self) -> list[str]:
        return list(filter(None, (ARRAY_INDEX, self.options.array_variable))) if self.options.array else []

    def uniform_role(self, scheduler: str) -> specs.Role:
        """The role that stands for all, on a scheduler that gives every node the same resources."""
        first, *others = self.app.roles
        if others and not self.options.array:
            raise JobError(f"{scheduler} runs one role, and {self.app.name} has {len(self.app.roles)}.")
        if any(_shape(role) != _shape(first) for role in others):
            raise JobError("The elements of an array must have the same nodes, resources, image and retries.")
        return first

    def environment(self, role: specs.Role) -> dict[str, str]:
        """A node's variables, without the secrets. The macros in `role` must have been replaced."""
        defaults = {"PYTHONUNBUFFERED": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(self.grace_seconds)}
        defaults |= {PYTHON_PREFIX: shlex.join(prefix)} if (prefix := self.options.python_prefix) else {}
        defaults |= {LOG_WORKERS: "1"} if self.options.log_workers else {}
        defaults |= {NEEDS_GPU: "1"} if self.raw_gpus else {}
        variables = defaults | self.options.env | role.env
        secret_env = self.options.secret_env
        return {name: it for name, it in variables.items() if not (is_secret(name, it) or name in secret_env)}

    def secrets(self) -> dict[str, str]:
        found = []
        for role in self.app.roles:
            variables = self.options.env | specs.macros.Values("", "", "", "").apply(role).env
            found.append({name: str(value) for name, value in variables.items() if is_secret(name, value)})
        if any(secrets != found[0] for secrets in found):
            raise JobError("The roles of one job must have the same secrets.")
        if unset := [name for name in self.options.secret_env if name not in os.environ]:
            raise JobError(f"secret_env names {unset[0]}, which is not set here. Export it, or remove it.")
        return found[0] | {name: os.environ[name] for name in self.options.secret_env}

    def wrapped(self, command: Sequence[str]) -> list[str]:
        """The command, inside the set-up, prefix and template if there are any."""
        options = self.options
        if not (options.setup or options.command_prefix or options.command_template):
            return list(command)
        return ["bash", "-c", "\n".join(self._run('"$@"')), "stagerun", *command]

    def node_script(self, root: str, after_variables: Sequence[str] = ()) -> str:
        """Shell that sets one node's variables and runs its command. It reads $job_id, $node and $element."""
        values = specs.macros.Values(root, "\0job_id\0", "\0node\0", "TORCHX_RANK0_HOST")
        branches = []
        for number, role in enumerate(map(values.apply, self.app.roles)):
            cores = {"STAGERUN_CORES": str(role.resource.cpu)} if role.resource.cpu > 0 else {}
            lines = [_export(name, value) for name, value in (cores | self.environment(role)).items()]
            lines += after_variables
            lines += self._run(" ".join(map(_word, [role.entrypoint, *role.args])))
            branches.append(lines if len(self.app.roles) == 1 else [f"{number})", *lines, ";;"])
        body = [line for lines in branches for line in lines]
        index = [f'export {name}="$element"' for name in self.index_variables]
        return "\n".join(index + (body if len(branches) == 1 else ['case "$element" in', *body, "esac"]))

    def _run(self, words: str) -> list[str]:
        options = self.options
        setup = _SET_UP.format(commands=shlex.quote(options.setup or ""))
        lines = [setup] if options.setup else []
        lines.append(f"set -- {words}")
        command = f'{options.command_prefix or ""} "$@"'.lstrip()
        if options.command_template:
            template = options.command_template.replace("{command}", command)
            return [*lines, _RUN_TEMPLATE.format(template=shlex.quote(template))]
        return [*lines, f"eval exec env {shlex.quote(command)}" if options.command_prefix else 'exec "$@"']


def _shape(role: specs.Role) -> tuple[object, ...]:
    return role.num_replicas, role.min_replicas, role.resource, role.image, role.mounts, role.max_retries


def _export(name: str, value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise JobError(f"A shell cannot set the variable {name!r}. Use letters, digits and underscores.")
    return f"export {name}={_word(value)}"


def _word(text: str) -> str:
    """Quotes text for the shell. A name between two NULs, which no argument can hold, is a variable."""
    parts = [f'"${it}"' if n % 2 else shlex.quote(it) for n, it in enumerate(text.split("\0")) if it]
    return "".join(parts) or "''"
