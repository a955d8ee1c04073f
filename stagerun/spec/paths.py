"""Refuses a URL where a path is wanted. It would otherwise become a local folder named `s3:`."""

import os
import re

from stagerun.errors import JobError
from stagerun.spec.job import Job, flatten

# One slash is enough, since pathlib makes s3:/bucket of s3://bucket. fsspec chains its schemes with ::.
_URL = re.compile(r"\s*[A-Za-z][\w+.-]+(::[\w+.-]+)*:/")
_HUB_KEYS = ("model.name", "data.path", "data.eval_path", "train.reference")
_PATH_KEYS = ("out", "data.cache", "report.tracker", "train.eval_metric")
_CODE_SECTIONS = ("code.", "packing.")


def refuse_url(name: str, path: str | os.PathLike[str] | None, takes_hub_names: bool = False) -> None:
    """`name` is the key, flag or argument that was given `path`."""
    if path is None or not _URL.match(os.fspath(path)):
        return
    advice = "Give a path on a local or shared file system"
    if takes_hub_names:
        advice += ", or a hub name such as owner/name"
    raise JobError(f"{name} cannot be {path}: URLs are not supported. {advice}.")


def refuse_urls(job: Job) -> None:
    for key, value in flatten(job).items():
        if key in _HUB_KEYS or key in _PATH_KEYS or key.startswith(_CODE_SECTIONS):
            refuse_url(key, value, takes_hub_names=key in _HUB_KEYS)
    for path in job.rl.reward_paths:
        refuse_url("rl.rewards", path)
    for name, keys in (job.data.mix or {}).items():
        for key in ("path", "eval_path"):
            refuse_url(f"data.mix.{name}.{key}", keys.get(key), takes_hub_names=True)
