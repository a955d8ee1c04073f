"""What only one scheduler has."""

import json
import os

import pytest
import shell
from sites import IMAGE, job_id, until


@pytest.mark.on("sbatch")
def test_slurm_takes_every_option_and_gives_each_node_its_gpus(site, tmp_path):
    cfg = {
        "queue": ["main", "abrupt"],
        "project": "lab",
        "qos": "normal",
        "constraint": "fast",
        "time": "1d2h",
    }
    cfg |= {"email": "root@localhost", "job_name": "a b", "nomem": True, "job_dir": str(tmp_path / "50% 'x'")}
    cfg["sbatch_options"] = "--comment='raw wins' --time=5:00:00"
    flags = {"gpu": 2, "cpu": 3, "num_replicas": 2}
    handle = site.submit("sh", "sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES", cfg=cfg, flags=flags)
    assert sorted(site.wait(handle).splitlines()[-2:]) == ["sh/0 node1 0,1", "sh/1 node2 0,1"]
    shown = site.run("scontrol", "show", "job", job_id(handle))
    for part in ("JobName=a b", "Account=lab", "Features=fast", "TimeLimit=05:00:00", "MailType=END,FAIL"):
        assert part in shown
    assert "NumNodes=2 NumCPUs=6" in shown and "Comment=raw wins" in shown and "HetJobId" not in shown


@pytest.mark.on("sbatch")
def test_nodes_that_do_not_share_the_run_folder_fail_before_they_load(site, job):
    handle = site.submit("pipeline_train", *job.words("/mnt/run"), flags={"j": "2x1"})
    log = site.wait(handle, "FAILED")
    assert "The nodes do not share /mnt/run" in log and "parameters" not in log


@pytest.mark.on("sbatch")
def test_status_and_log_outlast_slurms_memory_of_the_job(site, tmp_path):
    handle = site.submit("sh", "echo", "hello")
    site.wait(handle)
    (tmp_path / "squeue").write_text("#!/bin/sh\n")
    (tmp_path / "squeue").chmod(0o755)
    forgetful = {"PATH": f"{tmp_path}:{site.env['PATH']}"}
    assert "SUCCEEDED" in site.torchx("status", handle, env=forgetful)
    assert "hello" in site.torchx("log", handle, env=forgetful)


@pytest.mark.on("k8s")
def test_pods_get_their_account_secrets_memory_and_place_with_only_the_documented_rights(site):
    def kubectl(*words, **options):
        return site.run("kubectl", "-n", "team", *words, **options)

    kubectl("create", "namespace", "team")
    kubectl("apply", "-f", shell.ROOT / "schedulers/k8s/rbac.yaml")
    kubectl("create", "secret", "generic", "keys", "--from-literal=FROM_SECRET=hush")
    kubectl("create", "priorityclass", "high", "--value=10")
    config = json.loads(kubectl("config", "view", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": kubectl("create", "token", "stagerun-submitter").strip()}
    config["contexts"][0]["context"]["namespace"] = "team"
    (site.shared / "limited.json").write_text(json.dumps(config))
    limited = {"KUBECONFIG": str(site.shared / "limited.json")}

    cfg = {"service_account": "stagerun-submitter", "secrets": "keys", "priority_class": "high"}
    cfg |= {"pull_secrets": "registry", "tolerations": "gpu=yes:noschedule", "node_selector": "pool:big"}
    flags = {"num_replicas": 2, "name": "An_Overlong UPPER-case name " * 9, "env": {"MY_TOKEN": "t"}}
    command = "echo $FROM_SECRET; dd if=/dev/zero of=/dev/shm/big bs=1M count=100"
    kubectl("taint", "node", "head", "gpu=yes:NoSchedule")
    try:
        handle = site.submit("sh", "sh", "-c", command, cfg=cfg, flags=flags, env=limited)
        until(lambda: "node affinity/selector" in site.status(handle)["msg"])
        assert site.status(handle)["state"] == "PENDING"
        kubectl("label", "node", "head", "pool=big")
        assert site.wait(handle).count("hush") == 2
    finally:
        kubectl("taint", "node", "head", "gpu-")
    for pod in json.loads(kubectl("get", "pods", "-o", "json"))["items"]:
        assert (pod["spec"]["priority"], pod["spec"]["serviceAccountName"]) == (10, "stagerun-submitter")
    assert "hush" in site.torchx("log", handle, env=limited)
    assert "An_Overlong" in site.torchx("list", "-s", "k8s", env=limited)
    site.torchx("delete", handle, env=limited)
    assert job_id(handle).partition(":")[2] not in kubectl("get", "all,secrets")


@pytest.mark.on("k8s")
def test_k8s_refuses_what_would_wait_for_ever_and_holds_a_queued_job(site, job):
    claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: one-node}, spec: "
    claim += "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}"
    site.run("kubectl", "apply", "-f-", text=claim)
    for cfg, message in {
        "volumes=one-node:/data": "cannot share --out",
        "volumes=absent:/data": "has no persistent volume claim absent",
        "volumes=/tmp:/data,secrets=absent": "has no secret absent",
        "volumes=/tmp:/data,k8s_options={spec: {sspend: true}}": "unknown field",
    }.items():
        words = ["stagerun.components.pipeline_train", "-j=2x1", f"--image={IMAGE}", *job.words("/data/run")]
        output = site.torchx("run", "-s", "k8s", "-cfg", cfg, *words, status=1)
        assert message in output and "Traceback" not in output

    handle = site.submit("sh", "true", cfg={"queue": "team-queue"}, flags={"gpu": 1})
    until(lambda: "until its queue admits it" in site.status(handle)["msg"])
    name = job_id(handle).partition(":")[2]
    assert name in site.run("kubectl", "get", "jobs", "-l", "kueue.x-k8s.io/queue-name=team-queue")
    site.run("kubectl", "patch", "job", name, "-p", '{"spec": {"suspend": false}}')
    until(lambda: "Insufficient nvidia.com/gpu" in site.status(handle)["msg"])
    site.torchx("cancel", handle)


@pytest.mark.on("local_docker")
def test_docker_is_checked_before_anything_is_pulled_or_built(site, job, out):
    for words, message in (
        ([], "lacks stagerun"),
        ([f"--image={IMAGE}", f"--cpu={os.cpu_count() + 1}"], "Lower it"),
        (["--image=stagerun:cpu"], "Build it"),
        ([f"--image={IMAGE}", "data.path=./absent.jsonl"], "absent.jsonl does not exist"),
    ):
        command = ["run", "-s", "local_docker", "stagerun.components.pipeline_train", *job.words(out), *words]
        output = site.torchx(*command, status=1)
        assert message in output and "Traceback" not in output


@pytest.mark.on("local_docker")
def test_a_script_in_the_workspace_runs_in_its_container(site, tmp_path):
    (tmp_path / "hello.py").write_text("import os; print('rank', os.environ['RANK'], sep='=')")
    words = [
        "run",
        "-s",
        "local_docker",
        f"--workspace={tmp_path}",
        "stagerun.components.spmd",
        *site.words(),
    ]
    assert "rank=0" in site.torchx(*words, "--script=hello.py")
