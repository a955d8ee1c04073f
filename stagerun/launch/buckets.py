"""Tells whether this machine can check a bucket for the workers, whose credentials and network may differ."""

import logging
import os
import re

from torchx import specs

from stagerun.launch.command_line import command_line
from stagerun.storage.bucket.connection import VARIABLE_PREFIXES
from stagerun.storage.places import Place
from stagerun.storage.retries import NoAccess

_LOCAL = ("local_durable", "local_cwd")
_INHERITING = (*_LOCAL, "sbatch", "bsub", "auto", "slurm")
_MAY_CHANGE_THEM = ("setup", "command_prefix", "command_template")


class Reach:
    def __init__(self, role: specs.Role) -> None:
        command = command_line()
        self._scheduler, options = command.scheduler, command.options()
        self._has_our_settings = self._passes_ours_on(options) and not _sets_others(role, options)
        self._answers: dict[str, bool] = {}

    def sees(self, path: Place) -> bool:
        bucket = path.anchor
        if bucket not in self._answers:
            self._answers[bucket] = self._has_our_settings and self._answers_us(path)
        return self._answers[bucket]

    def _passes_ours_on(self, options: dict[str, object]) -> bool:
        if self._scheduler in _INHERITING:
            return True
        named = " ".join(str(options.get(name)) for name in ("secret_env", "copy_env"))
        return any(prefix in named for prefix in VARIABLE_PREFIXES)

    def _answers_us(self, path: Place) -> bool:
        try:
            path.exists()
        except NoAccess as error:
            if self._scheduler in _LOCAL:
                raise
            logging.getLogger("stagerun").warning("Warning: the workers will check %s. Here: %s", path, error)
            return False
        return True


def _sets_others(role: specs.Role, options: dict[str, object]) -> bool:
    if any(options.get(name) for name in _MAY_CHANGE_THEM):
        return True
    given = options.get("env") or {}
    if isinstance(given, str):
        given = dict(item.strip().partition(":")[::2] for item in re.split("[,;]", given))
    assert isinstance(given, dict)
    return any(
        name.startswith(VARIABLE_PREFIXES) and os.environ.get(name) != value
        for name, value in (given | role.env).items()
    )
