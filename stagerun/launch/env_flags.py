"""Reads the components' --env, --metadata and --mounts, and reports the flags that TorchX rejects."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from torchx import specs

from stagerun.common.errors import JobError

# A quoted span, or else a separator that has a name and an = after it.
_TOKENS = re.compile(r"""(['"])(?:\\.|(?!\1).)*?\1|(?P<separator>[,;])(?=[^,;='"]+=)""", re.DOTALL)


def read_pairs(flag: str, given: Mapping[str, str] | str | None) -> dict[str, str]:
    """As TorchX reads them, except that a value may be empty, or hold an = without quotes."""
    if not isinstance(given, str):
        return dict(given or {})
    if not given.strip():
        return {}
    cuts = [found.start() for found in _TOKENS.finditer(given) if found["separator"]]
    pairs = {}
    for before, end in zip([-1, *cuts], [*cuts, len(given)], strict=True):
        name, equals, value = given[before + 1 : end].partition("=")
        if not name.strip() or not equals or re.search("[,;]", name):
            # The text is not shown, since it may hold a secret.
            raise JobError(f"{flag} takes NAME=VALUE pairs, as in {flag} A=1,B=2.")
        pairs[name.strip()] = unquoted(value)
    return pairs


def unquoted(value: str) -> str:
    return re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", value.strip())


def check_mounts(mounts: list[str] | None) -> None:
    try:
        specs.parse_mounts(mounts or [])
    except (KeyError, ValueError) as error:
        # TorchX's error for a missing field is that field's name alone.
        reason = str(error.args[0])
        if " " not in reason:
            reason = f"a mount lacks {reason}"
        raise JobError(f"--mounts: {reason}. Write type=bind,src=/host,dst=/job.") from None


@contextlib.contextmanager
def torchx_checks() -> Iterator[None]:
    """Around a call of TorchX's that raises ValueError or KeyError for a bad flag."""
    try:
        yield
    except (ValueError, KeyError) as error:
        raise JobError(str(error.args[0])) from None
