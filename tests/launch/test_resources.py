"""Warnings before the queue about GPUs, cores and memory."""

import json
import re
import time

import huggingface_hub
import pytest
import tiny
import torch
from torchx.runner import get_runner
from transformers import AutoConfig, AutoModelForCausalLM

from stagerun import components
from stagerun.launch.command_line import as_if_typed
from stagerun.launch.model_size import model_size
from stagerun.planner.sizes import CPU_BASE, GPU_HOST_BASE

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
PARAMETERS_8B = 8_030_261_248


@pytest.fixture(autouse=True)
def _no_real_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no.sock")
    monkeypatch.setenv("TORCHXCONFIG", "")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Llama 3 8B, with a sparse file of the right size for its weights."""
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(folder)
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(2 * PARAMETERS_8B)
    return folder


@pytest.fixture
def warnings(llama, data, out, caplog):
    def of(words, scheduler="sbatch", cfg=None, model=llama, kind="train", jobs=1):
        caplog.clear()
        component, cfg = getattr(components, f"pipeline_{kind}"), cfg or {}
        with as_if_typed(scheduler, cfg), get_runner() as runner:
            apps = [
                component(*words.split(), model=str(model), data=str(data), out=f"{out}{number}")
                for number in range(jobs)
            ]
            apps[0].roles = [app.roles[0] for app in apps]
            runner.dryrun(apps[0], scheduler, cfg | ({"array": jobs} if jobs > 1 else {}))
        return [text for text in caplog.messages if re.search("gives each node|GPU", text)]

    return of


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpu 8", "6 will be idle. Use -j 1x8, or --gpu 2."),
        ("--gpu 1", "gloo, which is much slower than NCCL. Use -j 1x1, or --gpu 2."),
        ("--gpu 2 -j 1:3x1", "Use -j 1:3x2, or --gpu 1."),
        ("-h gpu.large -j 1x2", "Use -j 1x4, or a host type (-h) with 2 GPUs."),
        ("device=cuda", "Use --gpu 2."),
        ("device=cpu --gpu 2", "device=cpu leaves idle"),
        ("-j 1x4", "2 cores for its 4 ranks, which will wait for each other. Use --cpu 4"),
        ("--memMB 500", "for starting 2 ranks"),
    ],
)
def test_a_mismatch_names_its_cause_and_the_flag(warnings, words, message):
    [warning] = warnings(words)
    assert message in warning


@pytest.mark.parametrize("words", ["", "--gpu 2", "-h gpu.large -j 1", "-j 1x4 --cpu=-1 --memMB=-1"])
def test_a_job_that_fits_gets_no_warning(warnings, words):
    assert not warnings(words)


@pytest.mark.parametrize("scheduler", ["bsub", "k8s"])
def test_a_sweep_warns_once_also_with_a_secret(warnings, scheduler):
    assert len(warnings("--gpu 1 --env HF_TOKEN=abc", scheduler, jobs=3)) == 1


def test_options_that_overrule_a_flag_silence_its_warning(warnings, tmp_path, monkeypatch):
    assert not warnings("device=cuda", cfg={"sbatch_options": "--gpus-per-node=2"})
    assert not warnings("--memMB 500", cfg={"sbatch_options": "--mem=0"})
    assert warnings("device=cuda", cfg={"sbatch_options": "--hold"})
    (tmp_path / "config").write_text("[sbatch]\nnomem = true\n")
    monkeypatch.setenv("TORCHXCONFIG", str(tmp_path / "config"))
    assert not warnings("--memMB 500") and warnings("--memMB 500", cfg={"nomem": False})


@pytest.mark.parametrize("scheduler", ["local_durable", "local_cwd"])
def test_a_local_job_is_judged_by_the_machines_gpus_alone(warnings, large, monkeypatch, scheduler):
    def on(gpus, words):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        return "".join(text for text in warnings(words, scheduler, model=large) if "Warning: " in text)

    assert not on("0", "device=cuda -j 1x4") and not on("0,1", "--gpu 1") and not on("0,1", "--gpu 8")
    assert "gloo" in on("0", "--gpu 1") and "-j 1x4" in on("0,1,2,3", "--gpu 8")


def needed(warnings):
    [warning] = warnings
    return int(re.search(r"needs about ([\d,]+)", warning)[1].replace(",", "")) * 2**20


@pytest.mark.parametrize(
    ("kind", "words", "bytes_for_a_parameter"),
    [
        ("train", "--gpu 2", 12),
        ("train", "--gpu 2 -j 2:4x2 parallel.pp=2", 6),
        ("train", "--gpu 2 train.optimizer=sgd", 4),
        ("train", "--gpu 2 parallel.offload=optimizer", 12 + 12),
        ("train", "--gpu 2 model.lora.rank=8 parallel.offload=weights", 2),
        ("train", "", 16 + 12),
        ("train", "parallel.pp=1 checkpoint.background=false", 32),
        ("train", "parallel.pp=1 parallel.shard=true checkpoint.minutes=0", 16),
        ("train", "model.lora.rank=8", 2),
        ("infer", "model.precision=fp32 -j 2x2", 2),
    ],
)
def test_memory_is_counted_and_the_advice_is_enough(warnings, large, kind, words, bytes_for_a_parameter):
    found = warnings(f"{words} --cpu 16", model=large, kind=kind)
    ranks = 2 * (GPU_HOST_BASE if "--gpu" in words else CPU_BASE)
    assert needed(found) - ranks == pytest.approx(bytes_for_a_parameter * PARAMETERS_8B, rel=1e-3)
    advice = re.search(r"Use (--memMB \d+)", found[0])[1]
    assert not warnings(f"{words} --cpu 16 {advice}", model=large, kind=kind)


def test_gpus_need_little_host_memory_without_the_background_save(warnings, large):
    assert "or set checkpoint.background=false" in warnings("--gpu 2", model=large)[0]
    words = "--gpu 2 checkpoint.background=false"
    assert not warnings(words, model=large) and not warnings("--gpu 2", model=large, kind="infer")


def test_a_large_model_on_two_cores_is_pointed_to_gpus(warnings, large):
    [warning] = warnings("--memMB 32000", model=large, kind="infer")
    assert "8.0B parameters" in warning and "--cpu 9" in warning and "--gpu 2" in warning


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_size_is_that_of_the_real_model_also_behind_an_adapter(tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family, torch.bfloat16, shard="200KB", hidden_size=256)
    real = AutoModelForCausalLM.from_pretrained(folder).num_parameters()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    assert model_size(str(folder)) == model_size(str(tmp_path))
    assert model_size(str(folder)).parameters == pytest.approx(real, rel=0.02)


def test_a_quantized_models_tables_count_as_plain(tmp_path):
    config = AutoConfig.for_model("llama", **LLAMA_8B, quantization_config={"quant_method": "awq"})
    config.save_pretrained(tmp_path)
    tables = 2 * 128256 * 4096
    with open(tmp_path / "model.safetensors", "wb") as file:
        stored = file.truncate(2 * tables + (PARAMETERS_8B - tables) // 2)
    assert model_size(str(tmp_path)) == (PARAMETERS_8B, stored)


def test_a_config_alone_or_an_odd_one_gives_no_size(tmp_path):
    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(tmp_path)
    assert model_size(str(tmp_path)) is None
    for text in ("{", "[1]", '{"hidden_size": null, "n_layer": 2}'):
        (tmp_path / "config.json").write_text(text)
        assert model_size(str(tmp_path)) is None


def test_the_hub_gives_the_size_and_a_slow_one_is_waited_for_once(large, tmp_path, monkeypatch):
    (tmp_path / "index").write_text(json.dumps({"metadata": {"total_size": 2 * PARAMETERS_8B}}))

    def download(name, file, revision=None):
        time.sleep(5 if name == "slow/model" else 0)
        return str(large / file if file == "config.json" else tmp_path / "index")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert model_size("quick/model").parameters == pytest.approx(PARAMETERS_8B)
    start = time.monotonic()
    assert not any(model_size("slow/model") for _ in range(5))
    assert time.monotonic() - start < 4
