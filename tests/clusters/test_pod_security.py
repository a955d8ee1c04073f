"""A namespace that enforces the restricted Pod Security level."""

import pytest
import shell
from sites import until

pytestmark = pytest.mark.on("k8s")
NO_MOUNTS = {"mounts": None}
WHO = ("sh", "sh", "-c", 'echo "user $(id -u)"; touch ~/written')


def restricted(site, name):
    site.run("kubectl", "create", "namespace", name)
    site.run("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    site.run("kubectl", "-n", name, "apply", "-f", shell.ROOT / "schedulers/k8s/rbac.yaml")
    return {"namespace": name}


def test_its_pods_are_admitted_and_elsewhere_the_images_user_stays(site):
    assert "user 1000" in site.wait(site.submit(*WHO, cfg=restricted(site, "strict"), flags=NO_MOUNTS))
    assert "user 0" in site.wait(site.submit(*WHO, flags=NO_MOUNTS))
    assert "user 7" in site.wait(site.submit(*WHO, cfg={"run_as_user": 7}, flags=NO_MOUNTS))


def test_the_status_says_why_a_pod_is_not(site):
    handle = site.submit("sh", "true", cfg=restricted(site, "refusing"))
    until(lambda: "hostPath" in site.status(handle)["msg"], 60)
    assert 'violates PodSecurity "restricted' in site.status(handle)["msg"]
    site.torchx("cancel", handle)
    account = "--as=system:serviceaccount:refusing:stagerun-submitter"
    for words in (["namespace", "refusing"], ["events"]):
        site.run("kubectl", "-n", "refusing", account, "get", *words)
