"""Keeps the credentials inside URLs out of all that is printed or stored."""

import functools
import logging
import re
from typing import Any

HIDDEN = "(hidden)"
# A password may hold any of / and @ unescaped. Digits and then a slash are a port and a path.
_PASSWORD = r"""[^\s/:@"'\[]*:(?!\d*[/?#])(?:(?!://)[^\s"])+"""
# The user's name goes too, and also where it stands alone, since tokens are often given as one.
_USER = re.compile(rf"""(?<=://){_PASSWORD}(?=@)|(?:(?<=http://)|(?<=https://))[^\s/?#"']+(?=@)""", re.I)
_IN_QUERY = re.compile(
    r"""([?&][\w.-]*(?:password|passwd|pwd|token|secret|api_?key|\bsig|signature)=)[^\s&"']+""", re.I
)


def has_password(text: str) -> bool:
    return bool(re.search(rf"://{_PASSWORD}@", text))


def has_credentials(text: str) -> bool:
    return bool(_USER.search(text) or ("://" in text and _IN_QUERY.search(text)))


def masked(text: str) -> str:
    return _IN_QUERY.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, text)) if "://" in text else text


@functools.cache
def mask_logs() -> None:
    """For this whole process. Libraries quote the URL of each request that they try again."""
    make_record = logging.getLogRecordFactory()

    def make_masked(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            text = record.getMessage()
        except (TypeError, ValueError):
            # logging reports a malformed message itself.
            return record
        if has_credentials(text):
            record.msg, record.args = masked(text), None
        if record.exc_info:
            record.exc_text = masked(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(make_masked)
