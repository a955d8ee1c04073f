"""What a Job and its pods say of how it is going."""

import json
from typing import Any

from torchx.schedulers.api import DescribeAppResponse
from torchx.specs import AppState

from stagerun.errors import JobError
from stagerun.schedulers.base import Progress, description
from stagerun.schedulers.k8s_manifests import INDEX, RECORD, VERSION, Manifest


def record_of(job: Manifest) -> dict[str, Any]:
    record = json.loads(job["metadata"]["annotations"][RECORD])
    if record["version"] > VERSION:
        raise JobError(f"{job['metadata']['name']} has format version {record['version']}. Upgrade stagerun.")
    return record


def index_of(pod: Manifest) -> str:
    return pod["metadata"]["annotations"][INDEX]


def described(app_id: str, job: Manifest, pods: list[Manifest]) -> DescribeAppResponse:
    record, count = record_of(job), job["spec"]["completions"]
    if not record["array"]:
        return description(app_id, [_progress(job, pods)], {record["role"]: count}, False, record["outline"])
    ended = dict.fromkeys(_indexes(job["status"].get("completedIndexes")), Progress(AppState.SUCCEEDED))
    ended |= dict.fromkeys(_indexes(job["status"].get("failedIndexes")), Progress(AppState.FAILED))
    elements = [
        ended.get(index) or _progress(job, [pod for pod in pods if index_of(pod) == str(index)])
        for index in range(count)
    ]
    return description(app_id, elements, {record["role"]: 1}, True, record["outline"])


def _progress(job: Manifest, pods: list[Manifest]) -> Progress:
    indexes = [index_of(pod) for pod in pods]
    restarts = max((indexes.count(index) - 1 for index in indexes), default=0)
    conditions = {
        each["type"]: each for each in job["status"].get("conditions", []) if each["status"] == "True"
    }
    if "deletionTimestamp" in job["metadata"]:
        return Progress(AppState.CANCELLED, "Cancelled.", restarts)
    if "Complete" in conditions:
        return Progress(AppState.SUCCEEDED, "", restarts)
    if "Failed" in conditions:
        causes = [f"{conditions['Failed'].get('message')}."]
        if conditions["Failed"].get("reason") == "DeadlineExceeded":
            causes.append("Its pods and their logs are gone. Run the same command to carry on.")
        causes += [
            f"Node {index_of(pod)} exited with status {end['exitCode']} ({end.get('reason')})."
            for pod in pods
            for end in _container_states(pod, "terminated")
            if end["exitCode"]
        ]
        return Progress(AppState.FAILED, " ".join(dict.fromkeys(causes)), restarts)
    waits = [text for pod in pods if pod["status"]["phase"] == "Pending" for text in _why_waiting(pod)]
    if "Suspended" in conditions:
        waits.append("It is suspended until its queue admits it.")
    elif not pods:
        waits.append("It has no pod yet. If that lasts, `kubectl describe job` says why.")
    started = any(pod["status"]["phase"] != "Pending" for pod in pods)
    return Progress(
        AppState.RUNNING if started else AppState.PENDING, " ".join(dict.fromkeys(waits)), restarts
    )


def _why_waiting(pod: Manifest) -> list[str]:
    unplaced = [
        each
        for each in pod["status"].get("conditions", [])
        if (each["type"], each["status"]) == ("PodScheduled", "False")
    ]
    return [
        f"{each.get('reason')}: {each.get('message', '')}".removesuffix(": ")
        for each in [*unplaced, *_container_states(pod, "waiting")]
    ]


def _container_states(pod: Manifest, kind: str) -> list[Manifest]:
    return [
        each["state"][kind] for each in pod["status"].get("containerStatuses", []) if kind in each["state"]
    ]


def _indexes(text: str | None) -> list[int]:
    """Kubernetes writes them as 1,3-5."""
    spans = [[int(end) for end in span.split("-")] for span in (text or "").split(",") if span]
    return [index for span in spans for index in range(span[0], span[-1] + 1)]
