"""What the passes in distill.teacher_pass must be like. It imports no torch, to check before the queue."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.job import Job
from stagerun.storage.digests import sampled_digest, short_hash
from stagerun.store.folder import RunFolder
from stagerun.store.teacher_pass import About, label_bytes, read_shard, shard_names


def about_pass(teacher: Any, job: Job, quantize: str) -> About:
    """`teacher` is its `ModelSource`."""
    # Its own digest passes over weight files that have unusual names.
    files = sorted(map(sampled_digest, Path(teacher.name).glob("*.safetensors")))
    keys, digest = job.distill, short_hash([teacher.digest, files, quantize])
    return About(teacher.adapter or teacher.name, digest, teacher.tokens_digest, keys.top_k, keys.temperature)


def size_of_pass(job: Job, labels: int, source: Any) -> str:
    vocabulary = source.config.get_text_config().vocab_size
    return f"{labels * label_bytes(min(job.distill.top_k, vocabulary), vocabulary) / 2**20:,.1f} MB"


def check_passes(job: Job, names: Iterable[str]) -> None:
    for name in names:
        folder = RunFolder(name).teacher_pass
        shards = (read_shard(folder / it, checks_records=False) for it in shard_names(folder))
        if not (first := next(filter(None, shards), None)):
            raise JobError(
                f"distill.teacher_pass: {name} holds no teacher's pass. Give the --out of a job with "
                "infer.task=distill or train.task=distill."
            )
        require_serves(first.header.about, name, job)


def require_serves(about: About, name: str, job: Job) -> None:
    keys = job.distill
    if about.temperature != keys.temperature:
        raise JobError(
            f"distill.teacher_pass: {name} was made at another temperature, which cannot be changed "
            f"afterwards. Set distill.temperature={about.temperature:g}."
        )
    if about.top_k < keys.top_k:
        raise JobError(
            f"distill.teacher_pass: {name} has only {about.top_k} tokens for each label. "
            f"Set distill.top_k={about.top_k}."
        )
