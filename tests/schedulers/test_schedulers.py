"""Options, dry runs and checks. tests/clusters runs the same schedulers for real."""

import dataclasses
import json
import os
import re
import subprocess

import pytest
import shell
import yaml
from dry_runs import _no_real_cluster, dry, pod_of  # noqa: F401
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torchx import specs
from torchx.runner import config, get_runner
from torchx.specs.finder import ComponentValidationException

from stagerun import components
from stagerun.api import JobError, attach
from stagerun.launch.names import unique
from stagerun.schedulers.k8s.manifests import INDEX
from stagerun.schedulers.k8s.status import described
from stagerun.schedulers.options import SYNONYMS, Options
from stagerun.schedulers.submission import Submission

OURS = ["local_durable", "sbatch", "bsub", "k8s"]
TEXT = st.text(st.sampled_from("$${}()app_id '\"\\`\n;,=%#é-"))
EVERY_OPTION = "name=first,queue=a;b,project=lab,qos=high,constraint=fast,walltime=1h30m,email=me@localhost"
EVERY_OPTION += (
    ",email_on=begin;END,signal=sigusr1,signal_lead=90,dependency=afterany:12,array=4,array_limit=2"
)
EVERY_OPTION += ",output=o-%j-%a,error=e"


def test_one_set_of_options_becomes_each_schedulers_flags():
    app = components.ddp(m="x", j="2:3x4", gpu=4, cpu=8, memMB=100)
    assert dry("sbatch", app, EVERY_OPTION).request.command[1:] == [
        *["--parsable", "--requeue", "--job-name=first", "--nodes=2-3", "--ntasks-per-node=1"],
        *[
            "--cpus-per-task=8",
            "--gres=gpu:4",
            "--mem=100M",
            "--partition=a,b",
            "--account=lab",
            "--qos=high",
        ],
        *["--constraint=fast", "--time=90", "--signal=B:USR1@90", "--output=o-%A-%a", "--error=e"],
        *["--open-mode=append", "--export=ALL", "--mail-user=me@localhost", "--mail-type=BEGIN,END"],
        *["--dependency=afterany:12", "--kill-on-invalid-dep=yes", "--array=0-3%2"],
    ]
    assert dry("bsub", app, EVERY_OPTION).request.command[1:] == [
        *["-J", "first[1-4]%2", "-n", "16,24", "-R", "span[ptile=8]", "-R", "rusage[mem=100MB/host]"],
        *[
            "-R",
            "select[fast]",
            "-gpu",
            "num=4/host:j_exclusive=yes",
            "-q",
            "a b",
            "-P",
            "lab",
            "-sla",
            "high",
            "-W",
            "90",
        ],
        *["-wa", "URG", "-wt", "2", "-Q", "75", "-r", "-o", "o-%J-%I", "-e", "e", "-u", "me@localhost"],
        *["-B", "-N", "-w", "ended(12)", "-ti"],
    ]


def test_raw_options_win_and_memory_can_be_left_out():
    app = components.sh("true", gpu=1)
    slurm = dry("sbatch", app, {"time": 5, "sbatch_options": "--time=9 --gpus-per-node=2 --mem-per-cpu=1G"})
    assert [w for w in slurm.request.command if w.startswith(("--time", "--g", "--mem"))] == [
        *["--time=9", "--gpus-per-node=2", "--mem-per-cpu=1G"]
    ]
    lsf = dry("bsub", app, {"queue": "a", "bsub_options": ["-q", "b", "-R", "span[hosts=1]"]}).request.command
    assert lsf.count("-q") == 1 and "span[ptile=1]" not in lsf and lsf[-3:] == ["b", "-R", "span[hosts=1]"]
    container = "{name: main, resources: {limits: {cpu: 9}}}"
    patch = f"spec:\n template:\n  spec:\n   subdomain: null\n   containers: [{container}]"
    pod = pod_of(app, {"k8s_options": patch})
    assert pod["containers"][0]["resources"]["limits"] == {
        "cpu": 9,
        "memory": "1024Mi",
        "nvidia.com/gpu": "1",
    }
    assert "subdomain" not in pod
    for scheduler in ("sbatch", "bsub"):
        assert "mem=" not in " ".join(dry(scheduler, app, "nomem=true").request.command)
    assert "memory" not in pod_of(app, "nomem=true")["containers"][0]["resources"]["limits"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 5400), ("1d 12H", 129600), ("1.5h", 5400), ("45s", 45), ("4:00:01", 14401), ("2-3", 183600)],
)
def test_times_as_people_write_them(text, seconds):
    assert Options.read({"time": text}).time == seconds


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"queue": "a", "partition": "b"}, "queue=a and partition=b are one option with two values"),
        ({"time": "4:00"}, "Slurm reads that as minutes, and LSF as hours"),
        ({"partiton": "a"}, "Did you mean 'partition'"),
        ({"signal": "KILL"}, "signal cannot be 'KILL'"),
        ({"email_on": "never"}, "email_on cannot be"),
        ({"command_template": "nice"}, "must hold {command}"),
        ({"env": "A"}, "NAME:VALUE"),
        ({"env": {"a b": "c"}}, "A shell cannot set"),
        ({"dependency": "first job"}, "a job's id or handle"),
        ({"time": 5, "grace_seconds": 300}, "could do no work"),
        ({"array": "0-3"}, "array=4 for 0-3"),
        ({"dependency": "bsub://torchx/3"}, "a job of bsub"),
        ({"array_limit": 2}, "array is not"),
        ({"array": 10**9}, "array cannot be"),
        ({"secret_env": "SURELY_UNSET"}, "SURELY_UNSET, which is not set"),
    ],
)
def test_bad_options_are_refused(cfg, message):
    with pytest.raises(ComponentValidationException, match=message):
        dry("sbatch", cfg=cfg)


def test_synonyms_that_agree_are_one_and_an_option_that_is_lacking_warns(caplog):
    assert "--time=60" in dry("sbatch", cfg="time=60,walltime=1h").request.command
    assert "Warning" not in caplog.text
    for scheduler, cfg in {
        "sbatch": "namespace",
        "bsub": "volumes",
        "k8s": "qos",
        "local_durable": "account",
    }.items():
        dry(scheduler, cfg=f"{cfg}=x")
        assert f"{scheduler} has no option {cfg}" in caplog.text


@settings(max_examples=40)
@given(st.lists(TEXT, max_size=3), TEXT, st.booleans())
def test_any_text_survives_the_script_of_a_node(args, value, wrapped):
    app = components.sh("-c", 'printf "%s\\0" "$A" "$B" "$@"', "x", *args, entrypoint="sh", env={"A": value})
    wraps = {"setup": "set -- no", "command_prefix": "C=1", "command_template": "{command} | cat"}
    script = Submission(app, Options.read({"env": {"B": value}} | (wraps if wrapped else {}))).node_script("")
    for program in ("sh", "bash"):
        printed = subprocess.check_output([program, "-c", script]).decode()
        assert printed.split("\0")[:-1] == [value, value, *args]


@given(st.text())
@example("9 Lives" * 30)
def test_any_name_gives_a_valid_kubernetes_name(name):
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", f"{unique(name)}-99999-abcde")


def test_pods_get_their_volumes_tolerations_and_selectors():
    app = components.sh("true", mounts=["type=volume", "src=data", "dst=/again", "readonly"])
    pod = pod_of(app, "volumes=data:/data;/host:/h:ro,tolerations='a;b=c:noexecute',node_selector=x/y:z")
    assert pod["tolerations"] == [
        {"key": "a", "operator": "Exists"},
        {"key": "b", "operator": "Equal", "value": "c", "effect": "NoExecute"},
    ]
    assert pod["nodeSelector"] == {"x/y": "z"} and len(pod["volumes"]) == 3
    mounts = {mount["mountPath"]: mount for mount in pod["containers"][0]["volumeMounts"]}
    assert mounts["/again"]["name"] == mounts["/data"]["name"] and mounts["/h"]["readOnly"]


def test_a_k8s_job_in_which_nothing_can_run_is_not_running():
    # Made-up pods, since the test cluster's one node cannot be both lost and alive.
    def pod(index, phase, **metadata):
        metadata |= {"name": f"pod-{index}", "namespace": "ml", "annotations": {INDEX: str(index)}}
        return {"metadata": metadata, "spec": {"nodeName": f"node-{index}"}, "status": {"phase": phase}}

    job = dry("k8s", components.sh("true", num_replicas=2)).request.job | {"status": {}}
    assert described("id", job, [pod(0, "Failed"), pod(1, "Failed")]).state == specs.AppState.PENDING
    pods = [pod(0, "Failed"), pod(1, "Running", deletionTimestamp="2020-01-01T00:00:00Z")]
    assert described("id", job, pods).state == specs.AppState.UNKNOWN
    job["status"]["conditions"] = [{"type": "FailureTarget", "status": "True", "message": "No retry is left"}]
    found = described("id", job, pods)
    assert found.state == specs.AppState.FAILED and "node-1 does not answer" in found.msg


@pytest.mark.parametrize("scheduler", [*OURS, "auto", "local_cwd", "local_docker", "slurm", "kubernetes"])
def test_a_dry_run_of_every_component_works_and_shows_no_secret(scheduler, job, out, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hush-1")
    env = {"HF_TOKEN": "hush-2", "MAX_TOKENS": "shown-5"}
    cfg = {"secret_env": "PRIVATE", "env": "WANDB_API_KEY=hush-3"} if scheduler in OURS else {}
    for app in (
        components.pipeline_train(*job.words(out), j="2x1", env=env),
        components.spmd(m="x", env=env),
        components.sh("true", env=env),
    ):
        info = dry(
            scheduler, app, {"queue": "default", "validate_spec": False} if scheduler == "kubernetes" else cfg
        )
        shown = f"{info} {info.app} {info.cfg}"
        assert "hush" not in shown and "shown-5" in str(info)
        if scheduler == "k8s":
            assert next(yaml.safe_load_all(str(info).partition("\n---")[0])) == info.request.job


def test_a_dry_run_as_json_shows_no_secret_either():
    words = ["-cfg", "env=A_TOKEN:hush", "components.py:sh", "--env=B_PASSWORD=hush", "true"]
    output = shell.run("torchx", "run", "-s", "sbatch", "--dryrun", "--json", *words)
    assert "hush" not in output and json.loads(output.splitlines()[-1])["request"]["command"][0] == "sbatch"


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ("sbatch", "There is no sbatch on PATH"),
        ("bsub", "There is no bsub on PATH"),
        ("k8s", "Point KUBECONFIG"),
        ("local_docker", "No Docker daemon answers"),
    ],
)
def test_a_missing_scheduler_is_named_without_a_traceback(bare_path, scheduler, message):
    output = shell.run("torchx", "run", "-s", scheduler, "components.py:sh", "true", env=bare_path, status=1)
    assert message in output and "Traceback" not in output


def test_what_would_fail_after_the_wait_is_found_before_it(job, out):
    def problems(scheduler, out, cfg="", image="mine", **keys):
        app = components.pipeline_train(*job.words(out, **keys), **{"image": image} if image else {})
        return " ".join(dry(scheduler, app, cfg).request.problems)

    assert "lacks stagerun" in problems("k8s", out, image=None)
    assert "would vanish" in problems("k8s", out) and "would vanish" in problems("k8s", "/dev/shm/run")
    assert "read-only" in problems("k8s", "/data/run", "volumes=claim:/data:ro")
    assert "--out" not in problems("k8s", "/data/run", "volumes=claim:/data")
    assert "the nodes do not share" in problems("sbatch", "/dev/shm/run")
    assert "absent.jsonl does not exist" in problems("bsub", out, data__path="absent.jsonl")
    with pytest.raises(ComponentValidationException, match="one run folder"):
        problems("sbatch", out, "array=2")


def test_the_command_line_beats_a_synonym_in_the_file_and_takes_values_as_typed(tmp_path):
    (tmp_path / "config").write_text("[sbatch]\ntime = 4h\naccount = lab\n")
    cfg = "walltime=1h,account=,env=A=1;B=2,sbatch_options=--comment=x,signal_lead=2m"
    env = os.environ | {"TORCHXCONFIG": str(tmp_path / "config")}
    output = shell.run(
        "torchx", "run", "-s", "sbatch", "--dryrun", "-cfg", cfg, "components.py:sh", "true", env=env
    )
    assert all(part in output for part in ("--time=60", "export B=2", "--comment=x", "TERM@120"))
    assert "--account" not in output


def test_slips_on_the_command_line_get_no_traceback():
    for words, message in (
        (["run", "-cfg", "grace_secnds=1", "components.py:sh", "true"], "Did you mean 'grace_seconds'"),
        (["cancel", "local_durable://torchx/absent"], "knows no job absent"),
        (["run", "-cfg", "setup=exit 0", "components.py:sh", "true"], "the option setup failed, or exited"),
    ):
        output = shell.run("torchx", *words, status=1)
        assert message in output and "Traceback" not in output


def test_a_job_may_name_what_its_dependency_will_make(data, out):
    words = ["components.py:pipeline_infer", "--model=./later/model", f"--data={data}", f"--out={out}"]
    output = shell.run("torchx", "run", "-s", "sbatch", "--dryrun", "-cfg", "dependency=7", *words)
    assert "--dependency=afterok:7" in output and "does not exist" not in output


def test_docker_gets_the_jobs_paths_mounted(job, out):
    app = components.pipeline_train(*job.words(out, data__path=job.folder / "row*.jsonl"), name="It's_A name")
    request = dry("local_docker", app).request
    [container] = request.containers
    # As `torchx run --dryrun --json` reads it.
    [printed] = dataclasses.asdict(request)["containers"]
    mounts = {mount["Target"]: mount["ReadOnly"] for mount in printed["kwargs"]["mounts"]}
    assert [mounts[str(path)] for path in (out, job.folder, job.model)] == [False, True, True]
    assert mounts[container.kwargs["environment"]["HF_HOME"]] is False
    assert container.kwargs["hostname"].startswith("it-s-a-name-")


def test_two_containers_get_different_gpus(monkeypatch):
    # There is no GPU here, so its device files are made up.
    monkeypatch.setattr("glob.glob", lambda pattern: [f"/dev/nvidia{number}" for number in range(4)])
    containers = dry("local_docker", components.ddp(m="x", j="2x2", gpu=2)).request.containers
    assert [each.kwargs["device_requests"][0]["DeviceIDs"] for each in containers] == [["0", "1"], ["2", "3"]]


def test_auto_falls_back_to_this_machine_and_says_so(bare_path):
    output = shell.run(
        "torchx", "run", "-s", "auto", "--log", "components.py:sh", "echo", "hi", env=bare_path
    )
    assert "the scheduler is local_durable" in output and "sh/0 hi" in output


def test_local_arrays_and_dependencies(tmp_path):
    with get_runner() as runner:
        command = (
            f"cd {tmp_path}; mkdir alone && sleep 0.2 && rmdir alone && echo $STAGERUN_ARRAY_INDEX $0 $B"
        )
        roles = [components.sh("sh", "-c", command, word).roles[0] for word in ("a", "b")]
        roles.append(components.sh("false").roles[0])
        cfg = {"array": 3, "array_limit": 1, "setup": "export B=set"}
        array = runner.run(specs.AppDef("many", roles), "local_durable", cfg)
        after = {
            how: runner.run(components.sh("true"), "local_durable", {"dependency": f"{how}:{array}"})
            for how in ("afterok", "afterany", "afternotok")
        }
        states = [runner.wait(handle, 0.1).state.name for handle in after.values()]
        assert states == ["CANCELLED", "SUCCEEDED", "SUCCEEDED"]
        assert runner.status(array).msg == "2 SUCCEEDED, 1 FAILED"
        assert [line for role in "01" for line in runner.log_lines(array, role)] == ["0 a set\n", "1 b set\n"]
        assert list(runner.log_lines(array, "sh")) == ["[0] 0 a set\n", "[1] 1 b set\n"]
        assert runner.status(f"{array}_1").state == specs.AppState.SUCCEEDED
        runner.delete(array)
        assert runner.status(f"{array}_1") is None


@pytest.mark.parametrize("scheduler", [*OURS, "auto", "local_docker"])
def test_each_sample_config_works_with_its_comments_removed(scheduler, tmp_path, caplog, monkeypatch):
    text = (shell.ROOT / "schedulers" / scheduler / ".torchxconfig").read_text()
    (tmp_path / "config").write_text(text.replace("\n;", "\n"))
    monkeypatch.setenv("TORCHXCONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("HF_TOKEN", "t")
    cfg = {}
    config.apply(scheduler, cfg)
    assert cfg and dry(scheduler, cfg=cfg) and "runopt" not in caplog.text and "no option" not in caplog.text


def test_a_stored_job_and_its_ticket_open_and_a_later_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    job, ticket = tmp_path / "stagerun/jobs/old", tmp_path / "stagerun/tickets"
    for folder in (job, ticket):
        folder.mkdir(parents=True)
    (job / "supervisor.log").touch()
    stored = {"version": 1, "name": "old", "replicas": {"train": 1}, "state": "SUCCEEDED"}
    (job / "status.json").write_text(json.dumps(stored))
    (ticket / "local_durable%3A%2F%2Ftorchx%2Fold.json").write_text(
        '{"version":1,"kind":"train","parts":[{"element":0,"out":"/run","point":{}}],"parcel":null}'
    )
    handle = attach("local_durable://torchx/old")
    assert (handle.status(), str(handle.out)) == ("SUCCEEDED", "/run")
    (job / "status.json").write_text('{"version": 2}')
    with pytest.raises(JobError, match="Upgrade stagerun"):
        handle.status()


def test_the_docs_cover_every_option():
    pages = "".join(page.read_text() for page in (shell.ROOT / "docs/schedulers").glob("*.md"))
    assert [name for name in [*Options.model_fields, *SYNONYMS] if f"`{name}`" not in pages] == []
