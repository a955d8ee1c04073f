"""Dry runs of the schedulers. Import the fixture too, so that none can reach a real cluster."""

import os

import pytest
from torchx.runner import get_runner

from stagerun import components


@pytest.fixture(autouse=True)
def _no_real_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no.sock")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    # A dry run of TorchX's `slurm` calls sinfo, which without this file would look for a controller in DNS.
    monkeypatch.setenv("SLURM_CONF", os.devnull)


def dry(scheduler, app=None, cfg=""):
    with get_runner() as runner:
        options = runner.cfg_from_str(scheduler, cfg) if isinstance(cfg, str) else cfg
        return runner.dryrun(app or components.sh("true"), scheduler, options)


def pod_of(app=None, cfg=""):
    return dry("k8s", app, cfg).request.job["spec"]["template"]["spec"]
