"""Kubernetes 1.31 and later, with no operator. A job's id is NAMESPACE:NAME."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml
from torchx import specs
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse
from torchx.specs import AppState

from stagerun.common.errors import JobError, warn
from stagerun.launch.job_paths import image_problem
from stagerun.launch.names import unique
from stagerun.schedulers.base import COMMON_OPTIONS, BaseScheduler, Request
from stagerun.schedulers.files import state_folder
from stagerun.schedulers.k8s import manifests, status
from stagerun.schedulers.k8s.client import Cluster, NotFound, Unreachable
from stagerun.schedulers.k8s.manifests import Manifest
from stagerun.schedulers.k8s.storage import storage_problems, volume_of
from stagerun.schedulers.options import Options
from stagerun.schedulers.submission import Submission

_POLL_SECONDS = 0.5
_SECONDS_TO_WIND_UP = 60


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


@dataclass(kw_only=True)
class K8sRequest(Request):
    namespace: str
    job: Manifest
    service: Manifest
    out_claims: list[str]
    """The claims that several pods will write to."""

    def __str__(self) -> str:
        objects = yaml.dump_all([self.job, self.service], Dumper=_Dumper, sort_keys=False)
        return f"# In the namespace {self.namespace}:\n{objects}"


class K8sScheduler(BaseScheduler):
    backend = "k8s"
    supported = COMMON_OPTIONS | {"partition", "time", "nomem", "requeue", "namespace", "service_account"}
    supported |= {"volumes", "secrets", "pull_secrets", "gpu_resource", "tolerations", "node_selector"}
    supported |= {"priority_class", "k8s_options", "run_as_user"}

    def __init__(self, session_name: str, **_: object) -> None:
        super().__init__(session_name)
        self._cluster = Cluster()
        self._advised: dict[str, str] = {}
        """By job, the advice that its status last had."""

    def _asks_for_gpus(self, options: Options) -> bool:
        return manifests.asks_for_gpus(options)

    def _request(self, submission: Submission) -> K8sRequest:
        role, name = submission.uniform_role(self.backend), unique(submission.name)
        namespace = submission.options.namespace or self._cluster.default_namespace()
        if not re.fullmatch(r"[a-z0-9-]{1,63}", namespace):
            raise JobError(f"{namespace!r} cannot be a namespace. Use lower-case letters, digits and dashes.")
        job = manifests.job(submission, role, name, namespace)
        if job["metadata"]["name"] != name:
            raise JobError("k8s_options must not rename the Job, whose name its pods meet by. Set job_name.")
        problems, claims = list(filter(None, [self._cluster.problem(), image_problem(role)])), []
        for paths in submission.job_paths:
            problems += storage_problems(paths, job, role.num_replicas)
            if role.num_replicas > 1 and (claim := volume_of(paths.out, job).get("persistentVolumeClaim")):
                claims.append(claim["claimName"])
        service = manifests.service(name)
        return K8sRequest(namespace=namespace, job=job, service=service, out_claims=claims, problems=problems)

    def _submit(self, request: K8sRequest) -> str:
        call, namespace, name = self._cluster.call, request.namespace, request.job["metadata"]["name"]
        self._check_references(request)
        job = manifests.restricted(request.job) if self._is_restricted(namespace) else request.job
        made = call("post", namespace, "jobs", body=job, fieldValidation="Strict")
        # Whatever deletes the Job then deletes these too.
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made["metadata"]["uid"]}
        metadata = {"name": name, "ownerReferences": [owner | {"blockOwnerDeletion": True}]}
        try:
            if request.secrets:
                secret = {"apiVersion": "v1", "kind": "Secret", "stringData": request.secrets}
                call("post", namespace, "secrets", body=secret | {"metadata": metadata})
            call("post", namespace, "services", body=request.service | {"metadata": metadata})
        except BaseException:
            call("delete", namespace, "jobs", name, propagationPolicy="Foreground")
            raise
        self._advised[f"{namespace}:{name}"] = ""
        return f"{namespace}:{name}"

    def _is_restricted(self, namespace: str) -> bool:
        """In other namespaces a pod keeps its image's user, who may own the files on its volumes."""
        try:
            metadata = self._cluster.call("get", namespace, "")["metadata"]
        except JobError:
            return False
        # OpenShift fills in a user of the namespace's own, and refuses any other.
        is_openshift = "openshift.io/sa.scc.uid-range" in metadata.get("annotations", {})
        level = metadata.get("labels", {}).get("pod-security.kubernetes.io/enforce")
        return level == "restricted" and not is_openshift

    def _check_references(self, request: K8sRequest) -> None:
        """Kubernetes takes a Job that names what does not exist, and then keeps it waiting for ever."""
        pod, namespace = manifests.pod_spec(request.job), request.namespace
        claims = [volume.get("persistentVolumeClaim", {}).get("claimName") for volume in pod["volumes"]]
        sources = [source for container in pod["containers"] for source in container.get("envFrom", [])]
        references = [("persistent volume claim", claim) for claim in claims]
        references += [("secret", source.get("secretRef", {}).get("name")) for source in sources]
        references += [("service account", pod.get("serviceAccountName"))]
        for kind, name in references:
            try:
                found = name and self._cluster.call("get", namespace, kind.replace(" ", "") + "s", name)
            except NotFound:
                advice = "Create it, or check the name."
                raise JobError(f"The namespace {namespace} has no {kind} {name}. {advice}") from None
            except Unreachable:
                raise
            except JobError:
                # The user may have the right to use it, but not to read it.
                continue
            if kind == "persistent volume claim" and name in request.out_claims:
                modes = found["spec"]["accessModes"]
                if "ReadWriteMany" not in modes:
                    raise JobError(
                        f"The claim {name} is {modes[0]}, so the nodes cannot share --out. "
                        "Use one that is ReadWriteMany, or -j 1xN."
                    )

    def _describe(self, app_id: str) -> DescribeAppResponse | None:
        try:
            if not (job := self._job(app_id)):
                return _remembered(app_id)
            pods = self._pods(app_id)
        except Unreachable as error:
            # A short outage of the server must not end a wait.
            return DescribeAppResponse(app_id, AppState.UNKNOWN, msg=str(error))
        refusal = self._refusal_of_pods(job, pods) if status.lacks_pods(job, pods) else ""
        advice = status.lost_pods_advice(pods) or refusal
        # A user who follows the log sees no status, and would not learn why the log has stopped.
        if advice and advice != self._advised.get(app_id, advice):
            warn(advice)
        self._advised[app_id] = advice
        return status.described(app_id, job, pods, refusal)

    def _refusal_of_pods(self, job: Manifest, pods: list[Manifest]) -> str:
        """Only a Job's events say why a pod of it was not admitted."""
        selector = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        with contextlib.suppress(JobError):
            events = self._cluster.call("get", job["metadata"]["namespace"], "events", fieldSelector=selector)
            return status.refusal_of_pods(events["items"], pods)
        return ""

    def _log_lines(self, app_id: str, role: str, node: int, follow: bool) -> Iterator[str]:
        """The logs of the node's pods, one after another, as far as Kubernetes still has them."""
        job, namespace, shown = self._job(app_id), _split(app_id)[0], set()
        index = role if job and status.record_of(job)["array"] else str(node)
        while True:
            found = self._describe(app_id)
            ended = not found or specs.is_terminal(found.state)
            for pod in self._pods(app_id):
                name, has_started = pod["metadata"]["name"], pod["status"]["phase"] != "Pending"
                if status.index_of(pod) == index and has_started and name not in shown:
                    shown.add(name)
                    try:
                        yield from self._cluster.log_lines(namespace, name, manifests.CONTAINER, follow)
                    except JobError as error:
                        warn(f"the log of {name} ends here. {error}")
            if ended or not follow:
                return
            time.sleep(_POLL_SECONDS)

    def _cancel_existing(self, app_id: str) -> None:
        if not (job := self._job(app_id)):
            return
        namespace, name = _split(app_id)
        _tombstone(app_id).parent.mkdir(parents=True, exist_ok=True)
        _tombstone(app_id).touch()
        self._cluster.call("delete", namespace, "jobs", name, propagationPolicy="Foreground")
        grace = manifests.pod_spec(job)["terminationGracePeriodSeconds"]
        deadline = time.monotonic() + grace + _SECONDS_TO_WIND_UP
        while self._job(app_id):
            if time.monotonic() > deadline:
                advice = status.lost_pods_advice(self._pods(app_id))
                raise JobError(f"{name} is being deleted, and still has pods. {advice}".strip())
            time.sleep(_POLL_SECONDS)

    def _delete_existing(self, app_id: str) -> None:
        self._cancel_existing(app_id)
        _tombstone(app_id).unlink(missing_ok=True)

    def _list(self, options: Options) -> list[ListAppResponse]:
        namespace = options.namespace or self._cluster.default_namespace()
        ours = f"{manifests.MANAGED}=stagerun"
        jobs = self._cluster.call("get", namespace, "jobs", labelSelector=ours)["items"]
        pods = self._cluster.call("get", namespace, "pods", labelSelector=ours)["items"]
        listed = []
        for job in sorted(jobs, key=lambda job: job["metadata"]["creationTimestamp"]):
            name = job["metadata"]["name"]
            own = [pod for pod in pods if pod["metadata"]["labels"].get(manifests.JOB_LABEL) == name]
            state = status.described(name, job, own).state
            listed.append(ListAppResponse(f"{namespace}:{name}", state, name=status.record_of(job)["name"]))
        return listed

    def _job(self, app_id: str) -> Manifest | None:
        namespace, name = _split(app_id)
        with contextlib.suppress(NotFound):
            job = self._cluster.call("get", namespace, "jobs", name)
            return job if manifests.RECORD in job["metadata"].get("annotations", {}) else None
        return None

    def _pods(self, app_id: str) -> list[Manifest]:
        namespace, name = _split(app_id)
        found = self._cluster.call("get", namespace, "pods", labelSelector=f"{manifests.JOB_LABEL}={name}")
        return sorted(found["items"], key=lambda pod: pod["metadata"]["creationTimestamp"])


def _split(app_id: str) -> tuple[str, str]:
    namespace, _, name = app_id.rpartition(":")
    return namespace or "default", name


def _tombstone(app_id: str) -> Path:
    """A cancel leaves nothing in the cluster, so only this empty file tells such a job from a mistyped id."""
    return state_folder() / "k8s" / f"{app_id}.cancelled"


def _remembered(app_id: str) -> DescribeAppResponse | None:
    if not _tombstone(app_id).exists():
        return None
    return DescribeAppResponse(app_id, AppState.CANCELLED, 0, "Cancelled. Its pods and their logs are gone.")
