"""What a job asks of its nodes, and finds there: variables, GPUs, a network, an image."""

import os
import socket
import subprocess
from types import SimpleNamespace

import pytest
import ranks
import shell
import torch
from dry_runs import _no_real_cluster, dry, pod_of  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from torchx import specs
from torchx.specs.builders import materialize_appdef
from torchx.specs.finder import ComponentValidationException
from torchx.util.types import to_dict

from stagerun import components
from stagerun.apps import network
from stagerun.common.environment import NO_MALLOC_CACHE

needs_no_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")


def typed(*words, component=components.sh):
    return materialize_appdef(component, list(words))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A=x=1", {"A": "x=1"}),
        ("A=aGk==,B=", {"A": "aGk==", "B": ""}),
        ("A=,B=-Dx=1 -Dy=2;C=a:1,b:2", {"A": "", "B": "-Dx=1 -Dy=2", "C": "a:1,b:2"}),
        ("A='x=1,y=2', B=it's", {"A": "x=1,y=2", "B": "it's"}),
    ],
)
def test_a_value_of_env_or_metadata_may_be_empty_or_hold_an_equals_sign(text, expected):
    for component, rest in ((components.sh, ["true"]), (components.ddp, ["-m", "x"])):
        app = typed("--env", text, "--metadata", text, *rest, component=component)
        assert app.metadata == expected and expected.items() <= app.roles[0].env.items()


VALUES = st.text("ab,; ").map("a{}c".format) | st.text("a=,;").map("'{}'".format)


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from("ABC"), VALUES))
def test_pairs_that_torchx_can_read_keep_their_meaning(pairs):
    text = ",".join(f"{name}={value}" for name, value in pairs.items())
    assert components.sh("true", metadata=text).metadata == to_dict(text)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("sh", "--env=hush"),
        ("ddp", "--env==hush"),
        ("ddp", "--metadata=hush,A=1"),
        ("ddp", "--tee=7"),
        ("ddp", "--rdzv_conf=600"),
        ("ddp", "--mounts=type=bind,src=/a"),
        ("sh", "--mounts=/a:/b"),
        ("sh", "--num_replicas=0"),
    ],
)
def test_a_malformed_flag_is_refused_without_its_secret(name, flag):
    with pytest.raises(ComponentValidationException, match=flag.partition("=")[0]) as refusal:
        typed(flag, "true" if name == "sh" else "--m=x", component=getattr(components, name))
    assert "hush" not in str(refusal.value)


def test_an_equals_sign_reaches_the_job_from_the_command_line(job, out):
    words = ["run", "-s", "local_cwd", "components.py:sh", "--env", "A=x=1", "printenv", "A"]
    assert "sh/0 x=1" in shell.run("torchx", *words)
    late = components.pipeline_train(*job.words(out), "--env", "A=x=1")
    assert late.roles[0].env["A"] == "x=1"


@needs_no_gpu
def test_a_pipeline_job_that_asked_for_gpus_and_finds_none_fails(llama, data, out, monkeypatch):
    app = components.pipeline_train(model=str(llama), data=str(data), out=str(out), h="gpu.small")
    for name, value in app.roles[0].env.items():
        if name.startswith("STAGERUN_"):
            monkeypatch.setenv(name, value)
    ranks.train(2, llama, data, out, device="auto", train__steps=1).refused("asked for GPUs")
    ranks.train(1, llama, data, out, device="cpu", train__steps=1).succeeded()


@needs_no_gpu
@pytest.mark.parametrize("has_this_installation", [True, False])
def test_a_program_that_asked_for_gpus_and_finds_none_never_starts(has_this_installation):
    [role] = components.spmd(m="this", gpu=1).roles
    role = specs.macros.Values("", "id", "0", "HOST").apply(role)
    command = role.args[1] if has_this_installation else role.args[1].replace("[ -x ", "[ ! -x ", 1)
    environment = os.environ | role.env | {"PATH": f"{shell.BIN}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "asked for GPUs" in done.stderr


def limits(text):
    return f"spec: {{template: {{spec: {{containers: [{{name: main, resources: {{limits: {text}}}}}]}}}}}}"


@pytest.mark.parametrize(
    ("scheduler", "raw", "asks"),
    [
        ("sbatch", "--gres=gpu:a100:2", True),
        ("sbatch", "--gpus-per-node 10", True),
        ("sbatch", "-G4", True),
        ("sbatch", "--gres=gpu:0 --exclusive --partition=gpu --gpu-bind=none", False),
        ("bsub", "-gpu num=2", True),
        ("bsub", "-q gpu", False),
        ("k8s", limits("{amd.com/gpu: 1}"), True),
        ("k8s", limits("{cpu: 1}"), False),
    ],
)
def test_raw_options_can_ask_for_gpus_too(scheduler, raw, asks):
    info = dry(scheduler, components.ddp(m="x"), {f"{scheduler}_options": raw})
    assert ("export STAGERUN_NEEDS_GPU=1" in str(info)) == asks


@pytest.mark.parametrize(
    ("image", "policy"),
    [
        ("registry.example.org/me/stagerun:cuda", "Always"),
        ("me/stagerun:1.0", "Always"),
        (f"registry.example.org/me/stagerun:cuda@sha256:{'0' * 64}", None),
        ("stagerun:cpu", None),
        ("localhost:5000/stagerun:1", None),
    ],
)
def test_a_tag_in_a_registry_is_pulled_for_each_pod(image, policy):
    assert pod_of(components.sh("true", image=image))["containers"][0].get("imagePullPolicy") == policy


@pytest.mark.parametrize(
    ("variables", "own_name_is_loopback", "expected"),
    [
        ({}, False, None),
        ({"STAGERUN_LAST_HOST": "last"}, True, "eth1"),
        ({}, True, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, False, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=ib,eth0"}, False, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, False, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "absent"}, False, None),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth0"}, True, None),
    ],
)
def test_gloo_follows_nccls_interface(variables, own_name_is_loopback, expected, monkeypatch):
    # A made-up first node with several networks. The Slurm cluster's nodes have real ones.
    addresses = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "eth0": "192.0.2.2", "eth1": "192.0.2.3"}
    addresses |= {"ib0": "192.0.2.4"}
    routes = {"last": "192.0.2.3", "first": None if own_name_is_loopback else "192.0.2.3"}
    cards = {name: [SimpleNamespace(family=socket.AF_INET, address=it)] for name, it in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: cards)
    monkeypatch.setattr("psutil.net_if_stats", lambda: dict.fromkeys(cards, SimpleNamespace(isup=True)))
    monkeypatch.setattr("socket.gethostname", lambda: "first")
    monkeypatch.setattr(network, "_source_address", routes.get)
    assert network.gloo_interface(variables, "first") == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], None),
        (["parallel.recompute=true"], NO_MALLOC_CACHE),
        (["parallel.pp=1", "parallel.shard=true"], NO_MALLOC_CACHE),
        (["--gpu=2", "parallel.recompute=true"], None),
        (["--env=GLIBC_TUNABLES=", "parallel.recompute=true"], ""),
    ],
)
def test_mallocs_caches_are_off_only_for_cpu_ranks_that_save_memory(llama, data, out, words, expected):
    app = typed(
        f"--model={llama}", f"--data={data}", f"--out={out}", *words, component=components.pipeline_train
    )
    assert app.roles[0].env.get("GLIBC_TUNABLES") == expected
