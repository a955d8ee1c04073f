"""On Kubernetes, a job whose run folder, model, data and code are in a bucket needs no volume."""

import json
import subprocess
import sys

import pytest
import s3
import shell
from test_preemption import evict

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "writer-id", "AWS_SECRET_ACCESS_KEY": "writer-secret"}
ENVIRONMENT = CREDENTIALS | {"AWS_ENDPOINT_URL": s3.ENDPOINT, "PYTHONPATH": str(shell.ROOT / "tests/support")}
_SUBMIT = """
import json, sys, time
from pathlib import Path
import s3
from stagerun.api import Launcher

class SlowInStep4:
    def loss(self, logits, pack):
        import torch
        from stagerun.models.kernels.cross_entropy import token_losses
        return token_losses(logits, torch.as_tensor(pack.tokens[pack.labelled])).sum()

    def after_step(self, figures):
        if figures["step"] == 4:
            print("Paused.", flush=True)
            time.sleep(15)

keys, flags, cfg = json.load(sys.stdin)
for key in ("model.name", "data.path", "data.eval_path"):
    keys[key] = s3.upload(Path(keys[key]), f"s3://runs/in/{Path(keys[key]).name}")
print(Launcher("k8s", cfg, **flags).train(task=SlowInStep4, **keys).id)
"""
_DOWNLOAD = "import sys, pathlib, s3; s3.download('s3://runs/run', pathlib.Path(sys.argv[1]))"


@pytest.mark.on("k8s")
def test_a_job_with_no_volume_survives_an_eviction(site, job, out):
    buckets = shell.ROOT / "tests/buckets"
    subprocess.run(["flock", shell.ROOT / "schedulers", buckets / "cluster.sh", "install"], check=True)
    site.run(buckets / "serve.sh", site.folder / "seaweedfs")
    flags = site.flags() | {"j": "2x1", "env": {"OMP_NUM_THREADS": "1", "AWS_ENDPOINT_URL": s3.ENDPOINT}}
    # The last is the tests' folder. The others hold only Python, which the image lacks.
    flags["mounts"] = flags["mounts"][:-3]
    keys = dict(word.split("=", 1) for word in job.words("s3://runs/run"))
    call = json.dumps([keys, flags, {"secret_env": list(CREDENTIALS)}])
    handle = site.run(sys.executable, "-c", _SUBMIT, text=call, env=ENVIRONMENT).splitlines()[-1]
    site.see(handle, "Paused.")
    manifest = site.run("kubectl", "get", "job", evict(site, handle, 0), "-o", "json")
    mounts = json.loads(manifest)["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert all(it.get("readOnly") or it["mountPath"] == "/dev/shm" for it in mounts), mounts
    log = site.wait(handle)
    assert "Resuming after step 4" in log and "writer-" not in log + manifest
    site.run(sys.executable, "-c", _DOWNLOAD, out, env=ENVIRONMENT)
    job.assert_identical(out)
