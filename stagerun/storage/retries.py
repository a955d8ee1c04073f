"""Which failures of a request to a bucket are transient, and for how long it is retried."""

import random
import re
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from stagerun.common.errors import JobError

T = TypeVar("T")

COMMAND_SECONDS, STARTUP_SECONDS, JOB_SECONDS = 5.0, 60.0, 900.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
_SILENT_SECONDS, _SECONDS_BETWEEN_WARNINGS = 10, 60
_TRANSIENT_STATUSES = (408, 409, 429)
# What a delete may say of one key, in a response whose status is 200.
_TRANSIENT_FOR_A_KEY = ("InternalError", "ServiceUnavailable", "SlowDown", "OperationAborted")
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "NoSuchUpload", "InvalidPart", *_TRANSIENT_FOR_A_KEY)
_EXPIRED_CODES = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")

_patience = COMMAND_SECONDS
_warned_at = -float("inf")


class Changed(Exception):
    """The object is not as a conditional request expected."""


class Denied(JobError):
    pass


class Unexplained(JobError):
    """A refusal that gives no reason, as no response to a HEAD request can."""


class NoAccess(JobError):
    """This machine cannot reach the bucket. Another may."""


class Unreachable(NoAccess):
    pass


def keep_trying_for(seconds: float) -> None:
    """For all of this process's requests. A command gives up soon, since someone waits for it."""
    global _patience
    _patience = seconds


def retried(request: Callable[[], T], action: str, url: str, patience: float | None = None) -> T:
    """`action` completes "Cannot ... URL". A missing object raises FileNotFoundError."""
    from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

    start, pause = time.monotonic(), _FIRST_PAUSE
    patience = _patience if patience is None else patience
    while True:
        try:
            return request()
        except (BaseError, FileNotFoundError) as error:
            # obstore takes a 409 for an object that exists. S3 means that two requests met, and neither won.
            if isinstance(error, AlreadyExistsError | PreconditionError) and "code: 409" not in str(error):
                raise Changed(url) from None
            cause = _transient_cause(error, action, url)
        waited = time.monotonic() - start
        if waited >= patience:
            raise Unreachable(
                f"Cannot {action} {url}: {cause}, for {waited:.0f} s. Check the network and the endpoint, "
                "and run the same command."
            )
        if waited > _SILENT_SECONDS:
            _warn(f"Cannot {action} {url}: {cause}. Trying again, for {patience - waited:.0f} s more.")
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _transient_cause(error: Exception, action: str, url: str) -> str:
    """Raises, unless another try may succeed. A response's text can quote credentials, so it is left out."""
    text = str(error)
    # The user named the run folder, and not these files of ours.
    url = re.sub(r"/\.(lease|probe)$", "", url)
    status, code = re.search(r"status code: (\d+)", text), re.search(r"(?:<Code>|\(code: )(\w+)", text)
    number, name = int(status[1]) if status else 0, code[1] if code else ""
    answer = " ".join(filter(None, ["the server answers", status and status[1], name]))
    if number >= 500 or number in _TRANSIENT_STATUSES or name in _TRANSIENT_CODES:
        return answer
    if name == "NoSuchBucket":
        raise JobError(
            f"There is no bucket {'/'.join(url.split('/')[:3])}. Check its name, or create it."
        ) from None
    if name in _EXPIRED_CODES:
        raise Denied(
            f"Cannot {action} {url}: the temporary credentials have expired. Renew them, and run the same "
            "command. A long job needs a role or a profile that renews itself, and no AWS_SESSION_TOKEN."
        ) from None
    if isinstance(error, FileNotFoundError) or name == "NoSuchKey":
        raise FileNotFoundError(2, "No such object", url) from None
    if number in (401, 403) or name == "AccessDenied":
        raise Denied(
            f"Cannot {action} {url}: {answer}. Check the credentials, and what they allow."
        ) from None
    if number or name or "redirect without LOCATION" in text:
        cause = answer if number or name else "the bucket is in another region"
        kind = Unexplained if (number, name) == (400, "") else JobError
        raise kind(f"Cannot {action} {url}: {cause}. Check the region and the endpoint.") from None
    if "InvalidCertificate" in text:
        raise NoAccess(
            f"Cannot {action} {url}: the server's certificate is not trusted. Set AWS_CA_BUNDLE."
        ) from None
    if "dns error" in text:
        return "the server's name is not found"
    return "the server's reply broke off" if "body error" in text else "the server does not answer"


def _warn(text: str) -> None:
    global _warned_at
    if time.monotonic() - _warned_at > _SECONDS_BETWEEN_WARNINGS:
        _warned_at = time.monotonic()
        print(f"Warning: {text}", file=sys.stderr, flush=True)
