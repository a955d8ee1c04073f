"""The Kubernetes API, with objects as plain dictionaries, and errors that say what to do."""

import contextlib
import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stagerun.common.errors import JobError

_TIMEOUT_SECONDS = 30
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_ADVICE = {
    401: "Log in again, or check your kubeconfig.",
    403: "schedulers/k8s/rbac.yaml lists the rights that it takes.",
}


class NotFound(JobError):
    pass


class Unreachable(JobError):
    pass


class Cluster:
    """The client library takes a second to import, so each method imports it when it is needed."""

    def default_namespace(self) -> str:
        from kubernetes import config

        if _uses_service_account():
            # In kubectl's order.
            if namespace := os.environ.get("POD_NAMESPACE"):
                return namespace
            with contextlib.suppress(OSError):
                return _POD_NAMESPACE.read_text().strip() or "default"
        with contextlib.suppress(config.ConfigException):
            return config.list_kube_config_contexts(_kubeconfig())[1]["context"].get("namespace", "default")
        return "default"

    def problem(self) -> str | None:
        """Why there can be no client, if so. It makes no request."""
        try:
            self._client  # noqa: B018
        except JobError as error:
            return str(error)
        return None

    def call(
        self, verb: str, namespace: str, kind: str, name: str = "", body: Any = None, **query: str
    ) -> Any:
        """`kind` is as in the API's paths, such as jobs. With none, it is the namespace itself."""
        path = _path(namespace, kind, name)
        with self._errors():
            response = self._open(verb, path, query, body=body, _request_timeout=_TIMEOUT_SECONDS)
            return json.loads(response.data)

    def log_lines(self, namespace: str, pod: str, container: str, follow: bool) -> Iterator[str]:
        query = {"container": container, "follow": str(follow).lower()}
        with self._errors():
            for line in self._open("get", _path(namespace, "pods", f"{pod}/log"), query):
                yield line.decode(errors="replace").removesuffix("\n") + "\n"

    def _open(self, verb: str, path: str, query: dict[str, str], **options: Any) -> Any:
        """The library's typed calls would refuse or drop a field that is newer than the library."""
        from kubernetes.dynamic import DynamicClient

        client = DynamicClient(self._client, discoverer=lambda *_: None)
        return client.request(verb, path, query_params=list(query.items()), serialize=False, **options)

    @cached_property
    def _client(self) -> Any:
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            if _uses_service_account():
                config.load_incluster_config(settings)
            else:
                config.load_kube_config(_kubeconfig(), client_configuration=settings)
        except config.ConfigException as error:
            raise JobError(
                f"There is no usable kubeconfig at {_kubeconfig()} ({error}). "
                "Point KUBECONFIG at your cluster's."
            ) from None
        return client.ApiClient(settings)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except ApiException as error:
            message = error.body or error.reason
            with contextlib.suppress(ValueError, KeyError):
                message = json.loads(message)["message"]
            kind = NotFound if error.status == 404 else JobError if 400 <= error.status < 500 else Unreachable
            raise kind(f"Kubernetes says: {message}. {_ADVICE.get(error.status, '')}".strip()) from None
        except HTTPError as error:
            raise Unreachable(
                f"Cannot reach Kubernetes at {self._client.configuration.host}: "
                f"{getattr(error, 'reason', error)}. Check your kubeconfig's context, and the network."
            ) from None


def _path(namespace: str, kind: str, name: str) -> str:
    api = "apis/batch" if kind == "jobs" else "api"
    return quote(f"/{api}/v1/namespaces/{namespace}/{kind}/{name}".rstrip("/"))


def _uses_service_account() -> bool:
    """Inside a pod that has no kubeconfig. KUBECONFIG may list several files."""
    files = map(os.path.expanduser, _kubeconfig().split(os.pathsep))
    return "KUBERNETES_SERVICE_HOST" in os.environ and not any(map(os.path.exists, files))


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
