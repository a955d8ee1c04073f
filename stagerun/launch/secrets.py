"""Which environment variables are secrets, and keeping their values out of sight."""

import re
from collections.abc import Mapping

from stagerun.common.masking import HIDDEN, has_credentials, masked

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY|_KEY|_KEY_ID)$|(^|_)SECRET_", re.IGNORECASE
)


class Secret(str):
    """`torchx run --dryrun` prints an AppDef with `repr`."""

    def __repr__(self) -> str:
        return HIDDEN


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) or has_credentials(value)


def marked(env: Mapping[str, str]) -> dict[str, str]:
    return {name: Secret(value) if is_secret(name, value) else value for name, value in env.items()}


def hidden(env: Mapping[str, str]) -> dict[str, str]:
    return {name: HIDDEN if _SECRET_NAME.search(name) else masked(str(value)) for name, value in env.items()}
