"""Whether a Job's pods will see its inputs, and whether its run folder will outlast them."""

import os
from collections.abc import Iterator

from stagerun.common.errors import warn
from stagerun.launch.job_paths import JobPaths, mount_of
from stagerun.schedulers.k8s.manifests import Manifest, main_container, pod_spec
from stagerun.storage.places import local_path

_VANISHING = {"emptyDir", "ephemeral"}


def volume_of(path: str, job: Manifest) -> Manifest:
    """The volume that holds `path`, with its mount's fields. It is empty if there is none."""
    mount = mount_of(path, {it["mountPath"]: it for it in main_container(job).get("volumeMounts", [])})
    if not mount:
        return {}
    return next((it | mount for it in pod_spec(job)["volumes"] if it["name"] == mount["name"]), {})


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
        who = "the pods" if nodes > 1 else "a replacement pod"
        warn(f"{job_paths.out} is on a host path, which {who} must find the same on every node.")


def storage_problems(job_paths: JobPaths, job: Manifest, nodes: int) -> Iterator[str]:
    if local_path(job_paths.out):
        yield from _problems_of_out(job_paths, job, nodes)
    for path in job_paths.inputs:
        if not volume_of(path, job):
            here = "is on this machine, but on" if os.path.exists(path) else "is on"
            warn(f"{path} {here} no volume of the pods. The job fails unless its image has it.")
