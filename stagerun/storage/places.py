"""A place is a local path, or a URL in a bucket."""

import os
import re
from pathlib import Path

from stagerun.common.errors import JobError
from stagerun.storage.bucket.path import BucketPath

Place = Path | BucketPath
AnyPlace = str | os.PathLike[str] | BucketPath

_URL = re.compile(r"\s*(s3|gs)://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)


def place(name: AnyPlace) -> Place:
    if isinstance(name, BucketPath):
        return name
    if not (isinstance(name, str) and (url := _URL.match(name))):
        return Path(name)
    scheme, bucket, parts = url[1].lower(), url[2].strip(), [it for it in url[3].rstrip().split("/") if it]
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        # What stands there may be a password, so it is not repeated.
        raise JobError(
            f"A URL is written {scheme}://BUCKET/PATH. Credentials and the endpoint come from the "
            "environment, and not from the URL."
        )
    if {".", ".."} & set(parts) or re.search(r"[\x00-\x1f\x7f]", "".join(parts)):
        raise JobError(f"{name!r} cannot be in a bucket. Leave out . and .., and control characters.")
    return BucketPath(scheme, bucket, "/".join(parts))


def absolute(name: AnyPlace) -> str:
    if isinstance(found := place(name), BucketPath):
        return str(found)
    return os.path.abspath(os.path.expanduser(found))


def is_absolute(name: str) -> bool:
    """Whether it names the same place from any working folder, as no hub name or relative path does."""
    return os.path.isabs(name) or bool(_URL.match(name))


def local_path(name: AnyPlace) -> Path | None:
    """For code that deals with this machine's file systems, such as mounts. None if it is on none of them."""
    return found if isinstance(found := place(name), Path) else None
