"""A submission as Kubernetes objects: an Indexed Job, a headless Service, and a Secret if it has secrets."""

import json
import os
import re
from typing import Any

import yaml
from torchx import specs

from stagerun.common.errors import JobError
from stagerun.common.signals import RUN_ME_AGAIN
from stagerun.schedulers.base import outline
from stagerun.schedulers.options import Options
from stagerun.schedulers.submission import Submission
from stagerun.spec import aliases

Manifest = dict[str, Any]
MANAGED = "app.kubernetes.io/managed-by"
JOB_LABEL = "stagerun/job"
RECORD = "stagerun/record"
VERSION = 1
INDEX = "batch.kubernetes.io/job-completion-index"
CONTAINER = "main"
_USER = 1000
_EFFECTS = {effect.lower(): effect for effect in ("NoSchedule", "PreferNoSchedule", "NoExecute")}
# Pods wait for a node and pull their image each on their own, so one may start long before another.
_RENDEZVOUS = "join_timeout=3600,read_timeout=3600"
# GKE mounts NVIDIA's driver here, and leaves it to the image to find it.
_FIND_DRIVER = """\
if [ -d /usr/local/nvidia/lib64 ]; then
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"
    export PATH="$PATH:/usr/local/nvidia/bin"
fi"""


def job(submission: Submission, role: specs.Role, name: str, namespace: str) -> Manifest:
    options, nodes = submission.options, role.num_replicas
    if options.array and nodes > 1:
        raise JobError("On k8s an array's elements have one node each. Submit these jobs one by one.")
    if len(options.partition) > 1:
        raise JobError("A Job is in one Kueue queue, and partition names several. Keep one.")
    labels = {MANAGED: "stagerun", JOB_LABEL: name}
    record = {"version": VERSION, "name": submission.name, "role": role.name, "array": bool(options.array)}
    record["outline"] = outline(role)
    free_restarts = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [RUN_ME_AGAIN]}},
    ]
    is_elastic = (role.min_replicas or nodes) < nodes
    spec = {
        "completionMode": "Indexed",
        "completions": options.array or nodes,
        "parallelism": options.array_limit or options.array or nodes,
        # One failure ends the pods of all nodes, and Kubernetes counts each.
        "backoffLimitPerIndex" if options.array else "backoffLimit": role.max_retries * nodes,
        "podFailurePolicy": {"rules": free_restarts} if options.requeue else None,
        # The first pod is always part of the job. Another may never have found a node.
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]} if is_elastic else None,
        # A replacement must not start while the pod that it replaces is still saving.
        "podReplacementPolicy": "Failed",
        "activeDeadlineSeconds": options.time,
        "suspend": bool(options.partition) or None,
        "template": {"metadata": {"labels": labels}, "spec": _pod(submission, role, name, namespace)},
    }
    queue = {"kueue.x-k8s.io/queue-name": options.partition[0]} if options.partition else {}
    metadata = {"name": name, "labels": labels | queue, "annotations": {RECORD: json.dumps(record)}}
    ours = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": _set(spec)}
    made = _merged(ours, _raw(options.k8s_options))
    return restricted(made, options.run_as_user) if options.run_as_user else made


def pod_spec(job: Manifest) -> Manifest:
    return job["spec"]["template"]["spec"]


def main_container(job: Manifest) -> Manifest:
    return next(each for each in pod_spec(job)["containers"] if each["name"] == CONTAINER)


def restricted(job: Manifest, user: int = _USER) -> Manifest:
    """Adds what the `restricted` Pod Security level asks for, wherever k8s_options has not set it."""
    pod, main = pod_spec(job), main_container(job)
    context: Manifest = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    confined = {"securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}}
    ours: Manifest = {
        kind: [{"name": each["name"], **confined} for each in pod[kind]]
        for kind in ("containers", "initContainers")
        if kind in pod
    }
    if not any({"runAsUser", "runAsNonRoot"} & it.get("securityContext", {}).keys() for it in (pod, main)):
        # The image's user may be root. fsGroup lets another user write to a new volume.
        context |= {"runAsUser": user, "runAsGroup": user, "fsGroup": user}
        context |= {"fsGroupChangePolicy": "OnRootMismatch"}
        # The image does not know this user, who then has no name, and no home for the caches.
        variables = [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "stagerun"}]
        ours["containers"][pod["containers"].index(main)]["env"] = variables
    return _merged({"spec": {"template": {"spec": ours | {"securityContext": context}}}}, job)


def service(name: str) -> Manifest:
    spec = {"clusterIP": "None", "selector": {JOB_LABEL: name}, "publishNotReadyAddresses": True}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def asks_for_gpus(options: Options) -> bool:
    """Whether k8s_options do."""
    try:
        limits = main_container(_raw(options.k8s_options))["resources"]["limits"]
        return any(re.search("gpu|/mig-", key) and it not in (None, 0, "0") for key, it in limits.items())
    except (KeyError, TypeError, AttributeError, StopIteration):
        return False


def _pod(submission: Submission, role: specs.Role, name: str, namespace: str) -> Manifest:
    options, resource = submission.options, role.resource
    volumes, mounts = _volumes(options, role)
    amounts = {
        "cpu": resource.cpu > 0 and str(resource.cpu),
        "memory": resource.memMB > 0 and not options.nomem and f"{resource.memMB}Mi",
        options.gpu_resource: resource.gpu > 0 and str(resource.gpu),
        **{device: str(count) for device, count in resource.devices.items()},
    }
    limits = {key: amount for key, amount in amounts.items() if amount}
    own_secrets = [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}
        for key in submission.secrets()
    ]
    # Kubernetes expands $(NAME) in a command, and turns $$ into $.
    script = _script(submission, name, namespace).replace("$", "$$")
    container = {
        "name": CONTAINER,
        "image": role.image,
        "imagePullPolicy": _pull_policy(role.image),
        "command": ["bash" if role.entrypoint == "bash" else "sh", "-c", script],
        "env": own_secrets,
        "envFrom": [{"secretRef": {"name": each}} for each in options.secrets],
        "resources": {"requests": limits, "limits": dict(limits)},
        "volumeMounts": mounts,
    }
    instance = resource.capabilities.get(key := "node.kubernetes.io/instance-type")
    pod = {
        "restartPolicy": "Never",
        "subdomain": name,
        # As PID 1, a command without a handler would ignore SIGTERM.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": submission.grace_seconds,
        "serviceAccountName": options.service_account,
        "priorityClassName": options.priority_class,
        "imagePullSecrets": [{"name": each} for each in options.pull_secrets],
        "nodeSelector": ({key: instance} if instance else {}) | options.node_selector,
        "tolerations": [_toleration(text) for text in options.tolerations],
        "containers": [_set(container)],
        "volumes": volumes,
    }
    return _set(pod)


def _pull_policy(image: str) -> str | None:
    """A tag can move, and by default each node would keep running whichever build it pulled first."""
    is_pinned = "@" in image
    # Such an image was loaded into the nodes by hand, and there may be nowhere to pull it from.
    is_local = "/" not in image or re.match(r"localhost[:/]", image)
    return None if is_pinned or is_local else "Always"


def _script(submission: Submission, name: str, namespace: str) -> str:
    if submission.options.array:
        place = ["node=0 element=$JOB_COMPLETION_INDEX", "export TORCHX_RANK0_HOST=localhost"]
    else:
        # The first pod uses its short name. It must see at once that it is the host, and DNS takes a moment.
        place = [
            "node=$JOB_COMPLETION_INDEX",
            f"export TORCHX_RANK0_HOST={name}-0.{name}",
            f'[ "$node" != 0 ] || TORCHX_RANK0_HOST={name}-0',
        ]
    # Of two values for one setting, torchrun takes the later.
    ours = f'export PET_RDZV_CONF="{_RENDEZVOUS}${{PET_RDZV_CONF:+,$PET_RDZV_CONF}}" STAGERUN_SEPARATE_LOGS=1'
    return "\n".join([f"job_id={namespace}:{name}", *place, _FIND_DRIVER, submission.node_script("", [ours])])


def _volumes(options: Options, role: specs.Role) -> tuple[list[Manifest], list[Manifest]]:
    """The pod's volumes, and the container's mounts of them."""
    sources: list[Manifest] = [{"emptyDir": {"medium": "Memory"}}]
    mounts: list[Manifest] = [{"name": "volume-0", "mountPath": "/dev/shm"}]
    for mount in [*map(_mount, options.volumes), *role.mounts]:
        if isinstance(mount, specs.DeviceMount):
            raise JobError(
                f"k8s mounts no devices, such as {mount.src_path}. Use a device plugin's resource."
            )
        if isinstance(mount, specs.VolumeMount):
            sources.append({"persistentVolumeClaim": {"claimName": mount.src}})
        else:
            sources.append({"hostPath": {"path": mount.src_path}})
        # A pod that has one claim as two volumes never starts, so equal sources share the first's name.
        name = f"volume-{sources.index(sources[-1])}"
        mounts.append(_set({"name": name, "mountPath": mount.dst_path, "readOnly": mount.read_only or None}))
    return [{"name": f"volume-{n}", **it} for n, it in enumerate(sources) if sources.index(it) == n], mounts


def _mount(text: str) -> specs.BindMount | specs.VolumeMount:
    source, _, path = text.removesuffix(":ro").partition(":")
    if not (source and path.startswith("/")):
        raise JobError(f"volumes cannot hold {text!r}. Write CLAIM:/path or /host/path:/path.")
    kind = specs.BindMount if source.startswith("/") else specs.VolumeMount
    return kind(source, path, text.endswith(":ro"))


def _toleration(text: str) -> Manifest:
    taint, _, effect = text.partition(":")
    key, equals, value = taint.partition("=")
    if effect and effect.lower() not in _EFFECTS:
        raise JobError(f"The toleration {text!r} has no known effect. Use {', '.join(_EFFECTS.values())}.")
    fields = {"key": key, "operator": "Equal" if equals else "Exists", "value": value or None}
    return _set(fields | {"effect": _EFFECTS.get(effect.lower())})


def _raw(given: str | Manifest | None) -> Manifest:
    raw: Any = given or {}
    try:
        if isinstance(raw, str) and os.path.isfile(path := os.path.expanduser(raw)):
            with open(path, "rb") as file:
                raw = aliases.load(file, path) or {}
        elif isinstance(raw, str):
            raw = aliases.load(raw, "k8s_options")
    except (yaml.YAMLError, RecursionError) as error:
        raise JobError(f"k8s_options is malformed YAML: {error}") from None
    if not isinstance(raw, dict):
        raise JobError(f"k8s_options={given} is neither a file nor YAML such as {{spec: {{suspend: true}}}}.")
    return raw


def _merged(ours: Any, raw: Any) -> Any:
    """Mappings merge, and null removes a key. List items merge by name, and the others are added."""
    if isinstance(ours, dict) and isinstance(raw, dict):
        merged = ours | {key: _merged(ours.get(key), value) for key, value in raw.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(ours, list) and isinstance(raw, list) and all(isinstance(i, dict) for i in ours + raw):
        named = {item["name"]: item for item in raw if "name" in item}
        kept = [_merged(item, named.get(item.get("name"), {})) for item in ours]
        our_names = [item.get("name") for item in ours]
        return kept + [item for item in raw if "name" not in item or item["name"] not in our_names]
    return raw


def _set(fields: Manifest) -> Manifest:
    """Only the fields that are set."""
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
