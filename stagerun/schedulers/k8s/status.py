"""Works out a job's state, and why it waits or has failed, from its Job and its pods."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from torchx.schedulers.api import DescribeAppResponse
from torchx.specs import AppState

from stagerun.common.errors import require_version
from stagerun.schedulers.base import Progress, description
from stagerun.schedulers.k8s.manifests import INDEX, RECORD, VERSION, Manifest

# Time for a kubelet to kill a pod whose grace period has ended and to report that, and for clock skew.
_OVERDUE = timedelta(seconds=10)


def record_of(job: Manifest) -> dict[str, Any]:
    record = json.loads(job["metadata"]["annotations"][RECORD])
    require_version(record["version"], VERSION, job["metadata"]["name"])
    return record


def index_of(pod: Manifest) -> str:
    return pod["metadata"]["annotations"][INDEX]


def described(app_id: str, job: Manifest, pods: list[Manifest], refusal: str = "") -> DescribeAppResponse:
    record, count = record_of(job), job["spec"]["completions"]
    if not record["array"]:
        progress = _progress(job, pods, refusal)
        return description(app_id, [progress], {record["role"]: count}, False, record["outline"])
    ended = dict.fromkeys(_indexes(job["status"].get("completedIndexes")), Progress(AppState.SUCCEEDED))
    ended |= dict.fromkeys(_indexes(job["status"].get("failedIndexes")), Progress(AppState.FAILED))
    elements = [
        ended.get(index) or _progress(job, [pod for pod in pods if index_of(pod) == str(index)])
        for index in range(count)
    ]
    found = description(app_id, elements, {record["role"]: 1}, True, record["outline"])
    if advice := lost_pods_advice(pods) or refusal:
        found.msg += f". {advice}"
    return found


def lacks_pods(job: Manifest, pods: list[Manifest]) -> bool:
    spec, status = job["spec"], job["status"]
    if _conditions(job, "True"):
        return False
    wanted = min(spec["parallelism"], spec["completions"] - status.get("succeeded", 0))
    return len(_in_phase(pods, "Pending", "Running")) < wanted


def refusal_of_pods(failures: list[Manifest], pods: list[Manifest]) -> str:
    """Why pods are not admitted, from the last FailedCreate event. Empty if a pod has been made since."""
    last = max(failures, key=lambda event: event.get("lastTimestamp") or "", default=None)
    newest = max((pod["metadata"]["creationTimestamp"] for pod in pods), default="")
    if not last or (last.get("lastTimestamp") or "") < newest:
        return ""
    # The pod's name is new with each try.
    why = last["message"].rpartition(" is forbidden: ")[2]
    text = f"Kubernetes does not admit its pods: {why}."
    if "hostPath" in why:
        text += " Mount a claim in place of the host's folder."
    if 'PodSecurity "restricted' in why and "runAsNonRoot" in why:
        text += " Cancel it, and submit it with -cfg run_as_user=1000."
    return text


def lost_pods_advice(pods: list[Manifest]) -> str:
    """Kubernetes replaces a pod only once its kubelet says that it has ended, which a lost one never does."""
    if not (lost := list(filter(_is_lost, pods))):
        return ""
    nodes = ", ".join(sorted({pod["spec"]["nodeName"] for pod in lost}))
    names = " ".join(pod["metadata"]["name"] for pod in lost)
    kubectl = f"kubectl -n {lost[0]['metadata']['namespace']}"
    # The Job's finalizer keeps even a pod that was deleted by force.
    return (
        f"The node {nodes} does not answer for {names}, and the job waits until it is back or removed. "
        "If it is down for good, give up its pods: "
        f"{kubectl} delete pod {names} --force --wait=false && "
        f"""{kubectl} patch pod {names} -p '{{"metadata":{{"finalizers":null}}}}'"""
    )


def _is_lost(pod: Manifest) -> bool:
    if pod["status"]["phase"] in ("Succeeded", "Failed") or "nodeName" not in pod["spec"]:
        return False
    # This is the end of its grace period, and not the start.
    deadline = pod["metadata"].get("deletionTimestamp")
    if deadline and datetime.now(UTC) > datetime.fromisoformat(deadline) + _OVERDUE:
        return True
    # When a node stops reporting, Kubernetes changes Ready alone. A kubelet would change both.
    is_silent = "Ready" in _conditions(pod, "False") and "ContainersReady" in _conditions(pod, "True")
    return is_silent and not pod["spec"].get("readinessGates")


def _progress(job: Manifest, pods: list[Manifest], refusal: str = "") -> Progress:
    indexes = [index_of(pod) for pod in pods]
    restarts = max((indexes.count(index) - 1 for index in indexes), default=0)
    conditions = _conditions(job, "True")
    if "deletionTimestamp" in job["metadata"]:
        return Progress(AppState.CANCELLED, "Cancelled.", restarts)
    if "Complete" in conditions:
        return Progress(AppState.SUCCEEDED, "", restarts)
    failure, advice = conditions.get("Failed"), lost_pods_advice(pods)
    if advice and all(map(_is_lost, _in_phase(pods, "Pending", "Running"))):
        # A Job that has failed says so only when all its pods have ended.
        failure = failure or conditions.get("FailureTarget")
    if failure:
        causes = [f"{failure.get('message')}."]
        if failure.get("reason") == "DeadlineExceeded":
            causes.append("Its pods and their logs are gone. Run the same command to carry on.")
        causes += [
            f"Node {index_of(pod)} exited with status {end['exitCode']} ({end.get('reason')})."
            for pod in pods
            for end in _container_states(pod, "terminated")
            if end["exitCode"]
        ]
        return Progress(AppState.FAILED, " ".join(dict.fromkeys([*causes, advice])).strip(), restarts)
    if advice:
        return Progress(AppState.UNKNOWN, advice, restarts)
    waits = [text for pod in _in_phase(pods, "Pending") for text in _why_waiting(pod)]
    if "Suspended" in conditions:
        waits.append("It is suspended until its queue admits it.")
    elif refusal:
        waits.append(refusal)
    elif not pods:
        waits.append("It has no pod yet. If that lasts, `kubectl describe job` says why.")
    started = _in_phase(pods, "Running", "Succeeded")
    if not started and not waits and _in_phase(pods, "Failed"):
        waits.append("Its pods have ended, and Kubernetes waits before it makes new ones.")
    state = AppState.RUNNING if started else AppState.PENDING
    return Progress(state, " ".join(dict.fromkeys(waits)), restarts)


def _why_waiting(pod: Manifest) -> list[str]:
    causes = [_conditions(pod, "False").get("PodScheduled"), *_container_states(pod, "waiting")]
    return [f"{it.get('reason')}: {it.get('message', '')}".removesuffix(": ") for it in causes if it]


def _conditions(resource: Manifest, status: str) -> dict[str, Manifest]:
    """The conditions of a Job or a pod that have this status, by their type."""
    return {it["type"]: it for it in resource["status"].get("conditions", []) if it["status"] == status}


def _in_phase(pods: list[Manifest], *phases: str) -> list[Manifest]:
    return [pod for pod in pods if pod["status"]["phase"] in phases]


def _container_states(pod: Manifest, kind: str) -> list[Manifest]:
    return [it["state"][kind] for it in pod["status"].get("containerStatuses", []) if kind in it["state"]]


def _indexes(text: str | None) -> list[int]:
    """Kubernetes writes them as 1,3-5."""
    spans = [[int(end) for end in span.split("-")] for span in (text or "").split(",") if span]
    return [index for span in spans for index in range(span[0], span[-1] + 1)]
