"""Refuses a URL where it cannot be used. It would otherwise become a local folder named `s3:`."""

import os
import re

from stagerun.common.errors import JobError
from stagerun.common.masking import has_password
from stagerun.spec.job import INPUT_KEYS, Job, flatten, inputs_in
from stagerun.storage.places import AnyPlace, local_path

# One slash is enough, since pathlib makes s3:/bucket of s3://bucket. fsspec chains its schemes with ::.
# A bucket's URL with its colon mistyped counts too.
_URL = re.compile(r"\s*[A-Za-z][\w+.-]+(::[\w+.-]+)*:/|\s*(?i:s3|gs);?//")
_PASSWORD = re.compile(r"(?<=:/).*@")
_HUB_KEYS = ("model.name", "data.path", "data.eval_path")
_PATH_KEYS = ("data.cache", "report.tracker")
_CODE_SECTIONS = ("code.", "packing.")


def refuse_url(name: str, path: str | os.PathLike[str] | None) -> None:
    """`name` is the key, flag or argument that was given `path`."""
    if url := _as_url(path):
        raise JobError(
            f"{name} cannot be {url}: URLs are not supported there. "
            "Give a path on a local or shared file system."
        )


def require_place(name: str, path: AnyPlace | None, takes_hub_names: bool = False) -> None:
    """Like `refuse_url`, but a bucket's URL is allowed."""
    if path and local_path(path) and (url := _as_url(path)):
        hub = ", a hub name such as owner/name" if takes_hub_names else ""
        mangled = " pathlib drops a slash, so give a URL as text." if re.match(r"(s3|gs):/[^/]", url) else ""
        raise JobError(
            f"{name} cannot be {url}: such URLs are not supported. "
            f"Give a path{hub}, s3://BUCKET/PATH or gs://BUCKET/PATH.{mangled}"
        )


def refuse_urls(job: Job) -> None:
    for key, value in flatten(job).items():
        if key in _HUB_KEYS or key == "out":
            require_place(key, value, takes_hub_names=key in _HUB_KEYS)
        elif key in _PATH_KEYS or key.startswith(_CODE_SECTIONS):
            refuse_url(key, value)
    for key in INPUT_KEYS:
        for name in inputs_in(job, key):
            require_place(key, name, takes_hub_names=True)
    for key, path, _ in (*job.named_code("train"), *job.named_code("infer")):
        refuse_url(key, path)
    for name, keys in (job.data.mix or {}).items():
        for key in ("path", "eval_path"):
            require_place(f"data.mix.{name}.{key}", keys.get(key), takes_hub_names=True)
    for key, value in flatten(job).items():
        # A resume and an export need each key as it was given, so it cannot be stored masked.
        if has_password(str(value)):
            raise JobError(
                f"{key} holds a URL with a password, and a job's keys are stored and shown. "
                "Pass it in an environment variable, or, if it is text for the model, in the data."
            )


def _as_url(path: object) -> str | None:
    """The URL without its password, or None if it is no URL."""
    return _PASSWORD.sub("/", str(path)) if path is not None and _URL.match(str(path)) else None
