"""What holds on every scheduler."""

import json
import sys

import pytest
import ranks
from sites import AWKWARD, job_id, until

OURS = ("sbatch", "bsub", "k8s")
ALL_REDUCE = """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
with open(f"{os.path.dirname(__file__)}/{sys.argv[1]}-{dist.get_rank()}", "w") as file:
    json.dump([total.item(), sys.argv[2:], os.environ["NOTE"]], file)
dist.destroy_process_group()
"""
SAVER = "trap 'sleep 2; echo saved > \"$0\"; exit 75' TERM; echo ready; sleep 300 & wait"


def test_two_nodes_train_the_local_runs_weights_and_then_score(site, job, tmp_path):
    out, scores = tmp_path / "it's a $run, `id`", tmp_path / "scores"
    start = ["run", "-s", site.name, "--workspace=", "--log"]
    output = site.torchx(
        *start, "stagerun.components.pipeline_train", "-j=2x1", *site.words(), *job.words(out)
    )
    assert "a pipeline of 2 ranks" in output and "Traceback" not in output
    job.assert_identical(out)

    words = [f"--model={out}/model", f"--data={job.data}", f"--out={scores}", "model.precision=fp32"]
    site.torchx(*start, "stagerun.components.pipeline_infer", "-j=2x1", *site.words(), *words)
    ranks.infer(2, out / "model", job.data, tmp_path / "local").succeeded()
    # An image may lack the C compiler for the linear layers' kernel, and then rounds otherwise.
    local = ranks.read_lines(tmp_path / "local/results.jsonl")
    expected = [it | {"logprob": pytest.approx(it["logprob"], abs=1e-4)} for it in local]
    assert ranks.read_lines(scores / "results.jsonl") == expected


def test_ddp_and_spmd_meet_across_nodes_and_get_their_text_unchanged(site, exchange):
    script = exchange / "my 'job' $1.py"
    script.write_text(ALL_REDUCE)
    flags = {"script": str(script), "j": "2x1", "name": AWKWARD.replace("/", ""), "env": {"NOTE": AWKWARD}}
    for handle in [site.submit(name, name, AWKWARD, "", ":", flags=flags) for name in ("ddp", "spmd")]:
        site.wait(handle)
    for result in ("ddp-0", "ddp-1", "spmd-0", "spmd-1"):
        assert json.loads((exchange / result).read_text()) == [3, [AWKWARD, "", ":"], AWKWARD]


def test_sh_gets_its_text_and_its_secret_and_streams_its_log(site, exchange):
    code = "import json, os, sys, time\n"
    code += "print(json.dumps([sys.argv[2:], os.environ['A'], os.environ['A_TOKEN']]))\n"
    code += "while not os.path.exists(sys.argv[1]): time.sleep(0.1)"
    flags = {"env": {"A": AWKWARD, "A_TOKEN": "hush$$" + AWKWARD}, "num_replicas": 2}
    handle = site.submit("sh", sys.executable, "-c", code, exchange / "go", AWKWARD, flags=flags)
    site.see(f"{handle}/sh/1", json.dumps([[AWKWARD], AWKWARD, "hush$$" + AWKWARD]))
    until(lambda: site.status(handle)["state"] == "RUNNING", 20)
    assert job_id(handle) in site.torchx("list", "-s", site.name)
    described = site.torchx("describe", handle)
    assert "'num_replicas': 2" in described and ("'memMB': 1024" in described or site.name not in OURS)
    (exchange / "go").touch()
    site.wait(handle)
    if site.name == "k8s":
        assert "hush" not in site.run("kubectl", "get", "jobs,pods", "-o", "yaml")
    elif site.name in OURS:
        folder = site.status(handle)["ui_url"].removeprefix("file://")
        assert site.run("grep", "-rl", "--exclude=*.log", "hush", folder, status=1) == ""


def test_a_failing_job_shows_failed_and_its_cause(site, job, out):
    handle = site.submit("pipeline_train", *job.words(out, code__task="absent:Task"), flags={"j": "2x1"})
    site.wait(handle, "FAILED")
    assert "Error: code.task: cannot import absent:Task" in site.torchx("log", handle)


@pytest.mark.on(*OURS)
def test_a_cancelled_job_saves_and_stays_cancelled(site, exchange):
    handle = site.submit("sh", "-c", SAVER, exchange / "saved", flags={"entrypoint": "bash"})
    site.see(handle, "ready")
    site.torchx("cancel", handle)
    assert (exchange / "saved").exists()
    assert json.loads(site.torchx("status", "--json", handle).splitlines()[-1])["state"] == "CANCELLED"
    if site.name == "k8s":
        assert job_id(handle).partition(":")[2] not in site.run(
            "kubectl", "get", "all,secrets,endpointslices"
        )


@pytest.mark.on(*OURS)
def test_set_up_prefix_and_template_wrap_the_command_and_retries_are_bounded(site, exchange):
    cfg = {
        "setup": ["export ORDER=setup", f"cd {exchange}"],
        "env": {"B": AWKWARD},
        "secret_env": "PRIVATE",
        "command_prefix": 'env ORDER="$ORDER prefix"',
        "command_template": "echo template; {command} >> seen",
        "job_name": AWKWARD,
    }
    command = 'echo "$ORDER|$B|$PRIVATE|$0"; exit 3'
    flags = {"max_retries": 1}
    handle = site.submit("sh", "sh", "-c", command, AWKWARD, cfg=cfg, flags=flags, env={"PRIVATE": "p"})
    assert site.wait(handle, "FAILED").count("template") == 2
    assert (exchange / "seen").read_text() == f"setup prefix|{AWKWARD}|p|{AWKWARD}\n" * 2
    status = site.status(handle)
    assert status["num_restarts"] == 1 and "status 3" in status["msg"]


@pytest.mark.on(*OURS)
def test_an_array_keeps_its_limit_and_one_failure_spares_the_rest(site, exchange):
    command = f"cd {exchange}; mkdir alone && sleep 1 && rmdir alone && echo index $STAGERUN_ARRAY_INDEX"
    command += "; [ $STAGERUN_ARRAY_INDEX != 1 ]"
    handle = site.submit("sh", "sh", "-c", command, cfg={"array": 3, "array_limit": 1})
    log = site.wait(handle, "FAILED")
    assert all(f"{index}/0 index {index}" in log for index in range(3))
    states = [role["replicas"][0]["state"] for role in site.status(handle)["roles"]]
    assert states == [4, 5, 4]
    assert "sh/0 [2] index 2" in site.torchx("log", f"{handle}/sh/0")
    if site.name == "sbatch":
        assert (
            site.run("squeue", "-h", "-r", "-t", "all", "-j", job_id(handle), "-o", "%K").split().count("2")
            == 1
        )


@pytest.mark.on("sbatch", "bsub")
def test_jobs_wait_for_their_dependency_and_copy_their_output(site, exchange):
    first = site.submit(
        "sh", "sh", "-c", f"until [ -e {exchange}/go ]; do sleep 0.1; done; touch {exchange}/made"
    )
    cfg = {"dependency": first, "output": f"{exchange}/new/%j.out", "error": f"{exchange}/new/%j.err"}
    second = site.submit("sh", "sh", "-c", f"ls {exchange}/made; echo trouble >&2", cfg=cfg)
    never = site.submit("sh", "true", cfg={"dependency": f"afternotok:{job_id(first)}"})
    cancelled = site.submit("sh", "true", cfg={"dependency": first})
    assert site.status(second)["state"] == "PENDING"
    site.torchx("cancel", cancelled)
    (exchange / "go").touch()
    assert "trouble" in site.wait(second)
    assert (exchange / f"new/{job_id(second)}.out").read_text() == f"{exchange}/made\n"
    assert (exchange / f"new/{job_id(second)}.err").read_text() == "trouble\n"
    until(lambda: {site.status(each)["state"] for each in (never, cancelled)} == {"CANCELLED"})
    assert "can never hold" in site.submit("sh", "true", cfg={"dependency": never}, status=1)
    if site.name == "sbatch":
        assert "does not know" in site.submit("sh", "true", cfg={"dependency": 99999}, status=1)


@pytest.mark.on("sbatch", "bsub")
def test_requeues_are_bounded_and_one_nodes_failure_ends_the_others(site):
    stopper = site.submit("sh", "sh", "-c", "echo ran; exit 75", cfg={"max_requeues": 1})
    command = '[ "${SLURM_NODEID:-$(ps -ww -o args= -p $PPID | rev | cut -c1)}" = 1 ] && exit 9; sleep 300'
    failing = site.submit("sh", "-c", command, flags={"num_replicas": 2, "entrypoint": "bash"})
    assert "Node 1 exited with status 9" in site.wait(failing, "FAILED")
    assert site.wait(stopper, "FAILED").count("ran") == 2
    assert "no requeue left" in site.status(stopper)["msg"]


@pytest.mark.on("sbatch", "bsub")
def test_the_schedulers_own_cancel_is_never_requeued_and_its_refusal_is_plain(site, exchange):
    handle = site.submit(
        "sh", "-c", SAVER.replace("sleep 2", ":"), exchange / "saved", flags={"entrypoint": "bash"}
    )
    site.see(handle, "ready")
    site.run("scancel" if site.name == "sbatch" else "bkill", job_id(handle))
    assert site.wait(handle, "CANCELLED").count("ready") == 1

    words = ["run", "-s", site.name, "-cfg", "queue=absent", "stagerun.components.sh", "true"]
    output = site.torchx(*words, status=1)
    assert "absent" in output and "Traceback" not in output


@pytest.mark.on("sbatch", "bsub")
def test_auto_takes_the_scheduler_that_the_host_has(site):
    output = site.torchx("run", "-s", "auto", "--log", "stagerun.components.sh", "echo", "hello")
    assert f"so the scheduler is {site.name}" in output and "sh/0 hello" in output
