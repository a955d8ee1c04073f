"""Whether a Job's pods will see its inputs, and whether its run folder will outlast them."""

import os
from collections.abc import Iterator

from stagerun.launch.job_paths import JobPaths, within
from stagerun.schedulers.base import log
from stagerun.schedulers.k8s.manifests import CONTAINER, Manifest
from stagerun.storage.places import in_bucket

_VANISHING = {"emptyDir", "ephemeral"}


def volume_of(path: str, job: Manifest) -> Manifest | None:
    """The volume, with its mount's fields."""
    pod = job["spec"]["template"]["spec"]
    mounts = next(each for each in pod["containers"] if each["name"] == CONTAINER).get("volumeMounts", [])
    around = [mount for mount in mounts if within(path, mount["mountPath"])]
    if not (mount := max(around, key=lambda mount: len(mount["mountPath"]), default=None)):
        return None
    return next((volume | mount for volume in pod["volumes"] if volume["name"] == mount["name"]), None)


def _problems_of_out(job_paths: JobPaths, job: Manifest, nodes: int) -> Iterator[str]:
    volume = volume_of(job_paths.out, job)
    if not volume or _VANISHING & volume.keys():
        yield (
            f"{job_paths.out} would vanish with its pod. Mount a claim with -cfg volumes=CLAIM:/data, "
            "and put --out below /data. Or put it in a bucket."
        )
    elif volume.get("readOnly"):
        yield f"{job_paths.out} is on a read-only volume. Choose another --out."
    elif "hostPath" in volume:
        log.warning(
            "Warning: %s is on a host path, which %s must find the same on every node.",
            job_paths.out,
            "the pods" if nodes > 1 else "a replacement pod",
        )


def storage_problems(job_paths: JobPaths, job: Manifest, nodes: int) -> Iterator[str]:
    if not in_bucket(job_paths.out):
        yield from _problems_of_out(job_paths, job, nodes)
    for path in job_paths.inputs:
        if not volume_of(path, job):
            here = "is on this machine, but on" if os.path.exists(path) else "is on"
            log.warning(
                "Warning: %s %s no volume of the pods. The job fails unless its image has it.", path, here
            )
