"""Which environment variables are secrets, and keeping their values out of sight."""

import re
from collections.abc import Mapping

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY|_KEY|_KEY_ID)$|(^|_)SECRET_", re.IGNORECASE
)


class Secret(str):
    """`torchx run --dryrun` prints an AppDef with `repr`."""

    def __repr__(self) -> str:
        return HIDDEN


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def marked(env: Mapping[str, str]) -> dict[str, str]:
    return {name: Secret(value) if is_secret(name) else value for name, value in env.items()}


def hidden(env: Mapping[str, str]) -> dict[str, str]:
    return {name: HIDDEN if is_secret(name) else value for name, value in env.items()}
