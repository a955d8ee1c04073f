"""parallel.offload, and other choices that only GPUs have, on the stand-in device."""

import gc
import re

import families
import faults
import pytest
import quantized_files
import runs
import stand_in_device
import tiny
import torch
from bounds import memory_gb
from faults import in_small_pieces
from ranks import metrics, read_lines
from reference import Reference
from safetensors.torch import load_file
from stand_in_jobs import checked, run
from steps import ONE_STEP, assert_reference_scores, assert_reference_step

from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.planner import survey
from stagerun.runtime.backends import planning

pytestmark = pytest.mark.slow
STEPS = {"data__micro_tokens": 48, "train__microbatches": 2, "train__steps": 3, "train__lr": 1e-2}
LORA = {"model__lora__rank": 2}
SHARDED = {"parallel__pp": 1, "parallel__shard": True}


@pytest.fixture(scope="module")
def rows():
    """Few, since each operation on the stand-in device goes through Python."""
    return tiny.rows(5)


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


def say_bytes_on_device():
    """After each forward pass, which is when a rank holds most."""
    storages, make = [], stand_in_device._device_storage

    def noted(host):
        storage = make(host)
        storages.append((torch.multiprocessing.reductions.StorageWeakRef(storage), host.nbytes()))
        return storage

    def say():
        gc.collect()
        print(f"<{sum(size for ref, size in storages if not ref.expired())} bytes>", flush=True)

    stand_in_device._device_storage = noted
    faults.on_call(f"{TransformersRankModel.__module__}.TransformersRankModel.forward", say, after=True)()


def trained(out):
    return {
        name: it for file in (out / "model").glob("*.safetensors") for name, it in load_file(file).items()
    }


def assert_same_run(out, plain):
    torch.testing.assert_close(runs.figures(out), runs.figures(plain), rtol=1e-5, atol=0)
    torch.testing.assert_close(trained(out), trained(plain), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "keys", "most"),
    [
        ("optimizer", {"model__precision": "bf16", "parallel__recompute": True}, 0.5),
        ("optimizer", {"parallel__recompute": True}, 0.65),
        ("activations", {"train__optimizer": "sgd"}, 0.65),
        ("activations", LORA | {"parallel__recompute": True}, 0.95),
        ("weights", LORA | {"parallel__recompute": True}, 0.75),
        ("weights,activations", LORA, 0.35),
    ],
)
def test_offloading_holds_less_and_changes_nothing(llama, data, tmp_path, kind, keys, most):
    held = []
    for name in ("none", kind):
        outcome, _ = run(
            "train",
            1,
            llama,
            data,
            tmp_path / name,
            in_small_pieces,
            say_bytes_on_device,
            **STEPS | keys,
            parallel__offload=name,
        )
        held.append(max(map(int, re.findall(r"<(\d+) bytes>", outcome.succeeded().output))))
    assert held[1] < most * held[0]
    assert_same_run(tmp_path / kind, tmp_path / "none")


@pytest.mark.parametrize(
    "keys", [{"parallel__schedule": "zero_bubble_v"}, {"parallel__schedule": "1f1b"}, SHARDED]
)
def test_it_gives_the_reference_step_on_two_ranks(llama, rows, data, out, keys):
    keys = ONE_STEP | keys | {"parallel__offload": "optimizer,activations"}
    checked("train", 2, llama, data, out, in_small_pieces, **keys)
    assert_reference_step(llama, rows, out)


def test_an_offloaded_optimizer_resumes_as_offloaded_shards(gpt2, tmp_path, out):
    job = runs.Job(gpt2, tmp_path)
    job.keys = {"data__micro_tokens": 48, "train__microbatches": 2, "train__steps": 5, "checkpoint__every": 1}
    job.keys["train__lr"] = 1e-2
    keys = job.keys | {"parallel__offload": "optimizer"}
    for step, more in ((1, {}), (3, SHARDED)):
        stop = faults.at_step(step, faults.send())
        run("train", 2, gpt2, job.data, out, in_small_pieces, stop, **keys | more)[0].stopped()
    checked("train", 2, gpt2, job.data, out, in_small_pieces, **keys | SHARDED)
    job.assert_equal_to_rounding(out)


def test_8_bit_moments_are_offloaded_too(data, tmp_path):
    model = tiny.save_model(tmp_path / "wide", intermediate_size=300, num_hidden_layers=2)
    for kind in ("none", "optimizer"):
        keys = STEPS | {"train__optimizer": "adamw_8bit", "parallel__offload": kind}
        checked("train", 1, model, data, tmp_path / kind, in_small_pieces, **keys)
    assert_same_run(tmp_path / "optimizer", tmp_path / "none")


@pytest.mark.parametrize(
    ("family", "pack"), [("qwen3_moe", quantized_files.gptq), ("qwen3_5", None), ("gemma4", None)]
)
def test_published_models_train_and_generate_with_offloaded_weights(tmp_path, rows, data, out, family, pack):
    model = plain = families.save(tmp_path / "full", family)
    if pack:
        model, plain = pack(model, tmp_path)
    for kind in ("none", "weights,activations"):
        keys = STEPS | LORA | {"model__lora__targets": "all", "train__steps": 2, "parallel__offload": kind}
        checked("train", 1, model, data, tmp_path / kind, in_small_pieces, **keys)
    assert_same_run(tmp_path / kind, tmp_path / "none")
    keys = {"infer__task": "generate", "infer__max_new_tokens": 2, "parallel__offload": "weights"}
    checked("infer", 2, model, data, out, **keys)
    reference = Reference(plain)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 2)[0] for row in rows]
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == expected


def test_it_comes_on_by_itself_where_nothing_else_fits(llama, rows, data, tmp_path, out):
    keys = {"data__micro_tokens": 48, "parallel__memory_gb": memory_gb(220, on_gpu=True)}
    output = run("infer", 1, llama, data, out, **keys)[0].succeeded().output
    assert "offloading is on" in output and "(offloads weights)" in output
    assert_reference_scores(llama, rows, out)
    run("infer", 1, llama, data, tmp_path / "not", **keys, parallel__offload="none")[0].refused(
        "remove parallel.offload=none"
    )


def test_on_a_slow_link_packs_go_through_the_host(llama, rows, data, out):
    keys = ONE_STEP | {"parallel__tflops": 1e-4, "parallel__link_mbit": 1}
    assert "through host memory while" in run("train", 2, llama, data, out, **keys)[0].succeeded().output
    assert_reference_step(llama, rows, out)


def _measure_quickly():
    planning._WORTH_MEASURING, survey._WINDOW_SECONDS, survey._MOST_BYTES = 0, 0.01, 2**16
    measure = survey._measure_link
    # A fast link, whatever this machine's load, keeps the packs on the device.
    survey._measure_link = lambda *args: measure(*args)._replace(rate=1e15, delay=0)


def test_measuring_and_8_bits_keep_nccls_rules(llama, rows, data, out):
    calls = checked("train", 3, llama, data, out, _measure_quickly, **ONE_STEP, parallel__compress="int8")
    assert ("uint8", 2**16) in {tuple(tensor) for call in calls for tensor in call.tensors}
    assert metrics(out)[0]["loss"] == pytest.approx(Reference(llama).loss(rows).item(), rel=1e-3)
