import json
import subprocess

import pytest
import shell
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.elastic import utils as elastic
from torchx import specs
from torchx.specs.finder import ComponentValidationException

from stagerun import components
from stagerun.apps.host import host_share

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$HOME",
    "$$",
    "${app_id}",
    "${local_rank}",
    "`id`",
    "a,b=c",
    "",
    "line\nbreak",
    "--r",
    "é",
    "*",
]
ALL_REDUCE = """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
with open(f"{os.environ['RESULT']}-{dist.get_rank()}", "w") as file:
    json.dump([total.item(), sys.argv[1:], os.environ["NOTE"]], file)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_spmd_and_ddp_run_at_once_on_two_nodes_each_and_keep_their_arguments(tmp_path):
    (tmp_path / "my $job.py").write_text(ALL_REDUCE)
    (tmp_path / "job.py").write_text(ALL_REDUCE)
    jobs = [
        shell.start(
            *["torchx", "run", "-s", "local_cwd", f"stagerun.components.{name}", "-j", "2x1", *program],
            *["--env", f"RESULT={name},NOTE=$$ ${{app_id}}", "--", *AWKWARD],
            cwd=tmp_path,
        )
        for name, program in (("spmd", ["--script", "my $job.py"]), ("ddp", ["-m", "job"]))
    ]
    for job in jobs:
        shell.finish(job)
    for result in ("spmd-0", "spmd-1", "ddp-0", "ddp-1"):
        assert json.loads((tmp_path / result).read_text()) == [3, AWKWARD, "$$ ${app_id}"]


@pytest.mark.parametrize("entrypoint", [False, True])
def test_sh_runs_a_command_with_its_arguments_unchanged(tmp_path, entrypoint):
    code = f"import json, sys; json.dump(sys.argv[1:], open({str(tmp_path / 'seen')!r}, 'w'))"
    start = ["--entrypoint", shell.BIN / "python", "--"] if entrypoint else ["--", shell.BIN / "python"]
    shell.torchx_run("sh", *start, "-c", code, *AWKWARD)
    assert json.loads((tmp_path / "seen").read_text()) == AWKWARD


@settings(max_examples=40)
@given(st.lists(st.text(st.sampled_from("$${}app_id '\"\\`\n;é-")), max_size=4))
def test_any_arguments_survive_torchx_and_the_shell(args):
    role = specs.macros.Values("", "id", "0", "HOST").apply(components.ddp(*args, script="x.py").roles[0])
    command = role.args[1].partition("fi; ")[2]
    printed = subprocess.check_output(["bash", "-c", f'torchrun() {{ printf "%s\\0" "$@"; }}; {command}'])
    words = printed.decode().split("\0")[:-1]
    assert elastic.macros.substitute(words[words.index("x.py") + 1 :], "0") == args


@pytest.mark.parametrize("component", [components.spmd, components.ddp])
def test_the_familiar_arguments_reach_the_app(component):
    app = component(
        m="a.b",
        h="aws_p4d.24xlarge",
        j="2:4",
        name="study/first",
        metadata={"k": "v"},
        mounts=["type=bind", "src=/a", "dst=/b"],
        max_retries=3,
        debug=True,
        rdzv_port=1234,
        rdzv_conf="timeout=5",
        tee=1,
    )
    [role] = app.roles
    assert (app.name, app.metadata, role.env["TORCHX_TRACKING_EXPERIMENT_NAME"]) == (
        "first",
        {"k": "v"},
        "study",
    )
    assert (role.min_replicas, role.num_replicas, role.resource.gpu, role.max_retries) == (2, 4, 8, 3)
    assert role.mounts[0].dst_path == "/b" and role.env["TORCH_DISTRIBUTED_DEBUG"] == "DETAIL"
    for part in ("--nnodes 2:4 --nproc_per_node 8 --tee 1", ":1234", "--rdzv_conf timeout=5"):
        assert part in role.args[1]


def test_local_nodes_get_separate_gpus_and_a_share_of_the_cores():
    local = {"TORCHX_JOB_ID": "local_cwd://torchx/x", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    assert [host_share(local | {"STAGERUN_NODE": node}, 2, 2, cores=16, gpus=4) for node in "01"] == [
        {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": "4,5"},
        {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": "6,7"},
    ]
    assert host_share({"TORCHX_JOB_ID": "slurm://torchx/1"}, 2, 2, cores=16, gpus=4) == {
        "OMP_NUM_THREADS": "8"
    }
    assert host_share({"STAGERUN_CORES": "4"}, 2, 2, cores=16, gpus=0) == {"OMP_NUM_THREADS": "2"}
    assert host_share({"OMP_NUM_THREADS": "3"}, 1, 2, cores=16, gpus=0) == {"OMP_NUM_THREADS": "3"}


def test_the_job_is_sealed_into_the_app_and_late_flags_count(llama, data, tmp_path, out):
    (tmp_path / "job.yaml").write_text("train: {steps: 41}")
    late = ["-j", "3x1", "--env=A=b", "train.seed=5", "--config", str(tmp_path / "job.yaml")]
    app = components.pipeline_train(
        "train.lr=0.5", *late, model=str(llama), data=str(data), out=str(out), cpu=7
    )
    [role] = app.roles
    assert (role.num_replicas, role.env["A"], role.resource.cpu) == (3, "b", 7)
    assert all(part in role.args[1] for part in ('"steps": 41', '"lr": 0.5', '"seed": 5'))
    assert "job.yaml" not in role.args[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": "absent/*.csv"}, "No data file matches"),
        ({"model": "./absent"}, "no model folder"),
        ({"model": "not a/hub/name"}, "neither a folder here nor on the hub"),
        ({"config": "absent.yaml"}, "Cannot read the job file"),
        ({"j": "2x4", "key": "parallel.pp=8"}, "7 layers, too few for 8 stages"),
        ({"j": "0x2"}, "no ranks"),
        ({"j": "two"}, "Invalid format"),
        ({"h": "no.such.host"}, "no.such.host"),
        ({"key": "parallel.pp=3"}, "does not divide the 2 ranks"),
        ({"key": "data.prompt=Q: {promt}"}, "no column 'promt'.*Did you mean 'prompt'"),
        ({"lines": ""}, "has no rows"),
        ({"lines": '{"text": "a"}\n\n{"text": }'}, "line 3: malformed JSON"),
        ({"lines": '{"body": "a"}'}, r"The columns are \['body'\]"),
        ({"lines": '{"text": null}'}, "line 1: the column 'text' is null"),
    ],
)
def test_bad_input_is_refused_before_submission(llama, data, tmp_path, out, change, message):
    options = {"model": str(llama), "data": str(data), "out": str(out)} | change
    if "lines" in options:
        options["data"] = str(tmp_path / "rows.jsonl")
        (tmp_path / "rows.jsonl").write_text(options.pop("lines"))
    with pytest.raises(ComponentValidationException, match=message):
        components.pipeline_train(options.pop("key", "train.seed=0"), **options)
    assert not out.exists()


@pytest.mark.parametrize("model", ["runs/first/model", "./runs/first/model"])
def test_the_model_of_an_unfinished_run_is_explained(data, tmp_path, out, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/first").mkdir(parents=True)
    (tmp_path / "runs/first/run.json").write_text("{}")
    with pytest.raises(ComponentValidationException, match=r"when training finishes.*stagerun export"):
        components.pipeline_infer(model=model, data=str(data), out=str(out))


def test_a_path_inside_a_mount_is_left_to_the_workers(llama, out):
    mounts = ["type=volume", "src=corpus", "dst=/corpus"]
    app = components.pipeline_infer(model=str(llama), data="/corpus/rows.jsonl", out=str(out), mounts=mounts)
    assert "/corpus/rows.jsonl" in app.roles[0].args[1]


def test_a_folder_with_other_files_is_never_overwritten(llama, data, out):
    out.mkdir()
    tiny.save_rows(out / "config.yaml", [{"mine": 1}])
    output = shell.torchx_run("pipeline_train", "--model", llama, "--data", data, "--out", out, status=1)
    assert "already holds other files" in output and "Traceback" not in output
    assert [path.read_text() for path in out.iterdir()] == ['{"mine": 1}\n']


def test_a_dry_run_imports_no_torch(llama, data, out):
    words = [
        "run",
        "--dryrun",
        "components.py:pipeline_train",
        f"--model={llama}",
        f"--data={data}",
        f"--out={out}",
    ]
    code = f"import sys, torchx.cli.main as m; m.main({words}); "
    code += "print({'torch', 'transformers'} & set(sys.modules))"
    output = shell.run("python", "-c", code)
    assert "stagerun.apps.train" in output and output.endswith("set()\n")


@pytest.mark.parametrize("name", components.__all__)
def test_help_describes_the_arguments(name):
    output = shell.torchx_run(name, "--help")
    assert "how often the scheduler may restart" in output
    assert ("data.micro_tokens=2048" in output) == name.startswith("pipeline")


def test_unlike_nodes_on_one_machine_share_its_cores_and_gpus_by_their_ranks():
    local = {"TORCHX_JOB_ID": "local_cwd://torchx/1", "STAGERUN_NODE_RANKS": "3,1"}
    assert [host_share(local | {"STAGERUN_NODE": str(node)}, 2, 3 - 2 * node, 16, 4) for node in (0, 1)] == [
        {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": "0,1,2"},
        {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": "3"},
    ]
