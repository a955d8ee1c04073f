"""What benchmarks/gpu/check.py runs. They download nothing, and need a GPU unless that rehearses on a CPU.

The most telling come first, in case time runs out. Most of those that could hang in NCCL come after the rest.
A dozen share one GPU at a time, so each must take little of its memory.
"""

import functools
import importlib.util
import itertools
import os

import families
import faults
import inference_kernels
import plain_attention
import policy_gradient
import preferences
import pytest
import quantized_files
import ranks
import runs
import tiny
import torch
import torch.distributed as dist
from peft import PeftModel
from plain_training import assert_lines
from ranks import metrics, read_lines
from reference import Reference, assert_close, weights
from safetensors.torch import load_file
from steps import ONE_STEP, assert_reference_step

from stagerun.generation import fusing, graphs
from stagerun.generation.engine import Engine
from stagerun.models import compiling
from stagerun.models.kernels import flex, grouped
from stagerun.models.kernels.inference import paged_attention
from stagerun.models.quantization import few_rows, on_gpu
from stagerun.parallel.host_memory import Copier, room_on_host
from stagerun.parallel.mesh import Mesh, World
from stagerun.parallel.pipeline import runner
from stagerun.parallel.pipeline.schedules import SCHEDULES
from stagerun.planner.search import Planner
from stagerun.runtime.backends import planning
from stagerun.spec.job import Job

GPUS = torch.cuda.device_count()
DEVICE = os.environ.get("STAGERUN_CHECK_DEVICE", "cuda" if GPUS else None)
pytestmark = pytest.mark.skipif(not DEVICE, reason="There is no GPU.")
needs_bitsandbytes = pytest.mark.skipif(
    not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed."
)
BF16, SHARDED = {"model__precision": "bf16"}, {"parallel__shard": True}
# Packs of this size are all rounded up to it, and so all compiled.
COMPILED = {"model__compile": "always", "data__micro_tokens": 32, "train__microbatches": 14}
THROUGH_HOST = "share a GPU"


def over_nccl():
    """With too few GPUs, each rank poses as a machine of its own, and NCCL joins them over loopback."""
    if int(os.environ["WORLD_SIZE"]) > GPUS:
        os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def on_one_gpu():
    os.environ["LOCAL_RANK"] = "0"


def with_no_room():
    over_nccl()
    usual = Planner.overflow
    Planner.overflow = lambda planner, layout: layout.stays_gathered or usual(planner, layout)


def measured():
    over_nccl()
    planning._WORTH_MEASURING = 0


def run(kind, count, model, data, out, *hooks, link=over_nccl, **keys):
    before = functools.partial(runs.plant, [link, faults.in_small_pieces, *hooks])
    keys = {"device": DEVICE} | ({"report__tensorboard": False} if kind == "train" else {}) | keys
    outcome = ranks.run_app(kind, count, model, data, out, before, 240, **keys)
    assert "failed its trial" not in outcome.output and "uncompiled" not in outcome.output, outcome.output
    assert (THROUGH_HOST in outcome.output) == (link is on_one_gpu and DEVICE == "cuda"), outcome.output
    return outcome


train, infer = functools.partial(run, "train"), functools.partial(run, "infer")


def strictly_compiled():
    """A layer that torch failed to compile would otherwise run as it is."""
    usual = compiling.compiled

    def compiled(layer):
        found = usual(layer)
        torch._dynamo.config.suppress_errors = False
        return found

    compiling.compiled = compiled


def waiting_is_an_error():
    """From the second pack on, since the first may copy a constant to the GPU."""
    usual, packs = runner._Round.run, []

    def guarded(*args):
        packs.append(args)
        if DEVICE == "cuda" and len(packs) > 1:
            torch.cuda.set_sync_debug_mode("error")
        return usual(*args)

    def allowed(*args):
        usual_run(*args)
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")

    usual_run = runner.Pipeline._run
    runner._Round.run, runner.Pipeline._run = guarded, allowed


@pytest.mark.parametrize(("count", "keys"), [(1, {}), (2, {"parallel__schedule": "zero_bubble_v"})])
def test_compiled_layers_give_the_reference_step(llama, rows, data, out, count, keys):
    keys = ONE_STEP | COMPILED | BF16 | keys
    assert "Compiling" in train(count, llama, data, out, strictly_compiled, **keys).succeeded().output
    assert_reference_step(llama, rows, out, tolerance=0.1)


@pytest.mark.parametrize("task", ["causal_lm", "score", "embed"])
def test_no_pack_waits_for_the_gpu(tmp_path, data, out, task):
    model = tiny.save_model(tmp_path / "model", "mistral", pad_token_id=5)
    keys = BF16 | {"data__micro_tokens": 64}
    if task == "causal_lm":
        train(1, model, data, out, waiting_is_an_error, **keys, train__steps=2).succeeded()
    else:
        infer(1, model, data, out, waiting_is_an_error, **keys, infer__task=task).succeeded()


@pytest.mark.parametrize(
    ("family", "precision"),
    [("gemma2", "fp32"), ("gpt_oss", "fp32"), ("mistral", "bf16"), ("qwen3_moe", "fp32"), ("gpt2", "fp32")],
)
def test_each_family_gives_the_reference_step(tmp_path, rows, data, out, family, precision):
    model = tiny.save_model(tmp_path / "model", family)
    train(1, model, data, out, **ONE_STEP, model__precision=precision).succeeded()
    assert_reference_step(model, rows, out, tolerance=1e-3 if precision == "fp32" else 0.1)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"softcap": 2.0, "window": 200, "widths": (256, 256)}),
        (torch.bfloat16, {"sinks": True, "window": 128, "widths": (64, 64), "heads": (8, 1)}),
        (torch.bfloat16, {"chunk": 256, "widths": (128, 128)}),
        (torch.float32, {"window": 100, "widths": (64, 64)}),
        (torch.bfloat16, {"heads": (32, 8), "widths": (128, 128)}),
        (torch.bfloat16, {"heads": (9, 3), "widths": (64, 64), "window": 100}),
        (torch.bfloat16, {"widths": (192, 128)}),
        (torch.float32, {"widths": (64, 64)}),
    ],
    ids=["softcap", "sinks", "chunks", "fp32-window", "grouped", "window", "narrower-values", "fp32"],
)
def test_attention_equals_its_definition(dtype, options):
    check = functools.partial(plain_attention.assert_right, (1, 600, 37, 300), DEVICE, dtype, **options)
    assert "failed its trial" not in ranks.on_ranks(1, check, timeout=240).succeeded().output


def check_dropout():
    for dtype in (torch.bfloat16, torch.float32):
        plain_attention.assert_one_dropout(DEVICE, dtype)


def check_the_flex_tiles_of_a_smaller_card():
    flex._KERNELS = flex._KERNELS[1:2]
    plain_attention.assert_right((1, 600, 37), DEVICE, torch.bfloat16, widths=(256, 256), softcap=2.0)


@torch.no_grad()
def check_grouped_matmuls():
    for dtype in (torch.bfloat16, torch.float32):
        assert not grouped.fails_its_trial(torch.device(DEVICE), dtype, True)
        input, stack = torch.randn(7, 64).to(DEVICE, dtype), torch.randn(4, 32, 64).to(DEVICE, dtype).mT
        ends = torch.tensor([0, 3, 3, 7], dtype=torch.int32, device=DEVICE)
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        output = grouped.grouped_matmul(input, stack, ends)
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")
        expected = torch.cat([input[:3] @ stack[1], input[3:] @ stack[3]])
        torch.testing.assert_close(output, expected, rtol=0.02, atol=0.1)


@pytest.mark.parametrize(
    "check", [check_dropout, check_the_flex_tiles_of_a_smaller_card, check_grouped_matmuls]
)
def test_the_other_paths_of_attention_and_experts_are_right(check):
    assert "failed its trial" not in ranks.on_ranks(1, check, timeout=240).succeeded().output


def check_paged_attention(dtype):
    attend = paged_attention.through_triton if DEVICE == "cuda" else paged_attention.attend
    for options in (inference_kernels.ATTENTION | inference_kernels.LONG_ATTENTION).values():
        inference_kernels.assert_attention(attend, DEVICE, dtype, **options)


def check_packed_products(dtype):
    for name in inference_kernels.FORMATS.keys() - {"nf4"}:
        for counts in ([70], [0, 25, 0, 2]):
            inference_kernels.assert_packed_product(few_rows.multiply, DEVICE, dtype, name, counts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("check", [check_paged_attention, check_packed_products])
def test_the_kernels_of_generation_equal_their_definitions(check, dtype):
    ranks.on_ranks(1, check, dtype, timeout=240).succeeded()


def check_unpacking():
    for name in (inference_kernels.FORMATS | inference_kernels.UNPACKED_FORMATS).keys() - {"nf4"}:
        inference_kernels.assert_unpacking(on_gpu.unpack, DEVICE, torch.bfloat16, name)


def test_the_fused_unpacking_gives_the_same_bits_as_torch():
    assert "failed its trial" not in ranks.on_ranks(1, check_unpacking, timeout=240).succeeded().output


def with_no_room_beside_training():
    planning.memory.room_beside_training = lambda *_: 0


def without_graphs():
    graphs.runs_on = lambda _: False


@pytest.mark.parametrize(("keys", "how"), [({"model__compile": "always"}, "kept"), ({}, "captured again")])
def test_grpo_samples_the_same_with_graphs_as_without(llama, tmp_path, out, keys, how):
    data = tiny.save_rows(tmp_path / "prompts.jsonl", policy_gradient.ROWS)
    usual = policy_gradient.KEYS | {"rl__kl": 1, "infer__max_new_tokens": 12}
    hook = strictly_compiled if how == "kept" else with_no_room_beside_training
    output = train(1, llama, data, out, hook, **usual | keys).succeeded().output
    assert (f"CUDA graphs, which are {how}" in output) == (DEVICE == "cuda"), output
    train(1, llama, data, tmp_path / "plain", without_graphs, **usual).succeeded()
    assert policy_gradient.rollouts(out, 2) == policy_gradient.rollouts(tmp_path / "plain", 2)


def without_fusing():
    fusing.runs_on = lambda _: False


def decoding_that_waits_is_an_error():
    """For ten batches, once their graph and their kernels have had their trials."""
    usual, count = Engine.step, itertools.count()

    def step(engine):
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 5 <= next(count) < 15 else "default")
        return usual(engine)

    Engine.step = step


def test_fused_sampling_gives_the_plain_tokens_and_never_waits(tmp_path, rows):
    model = tiny.save_model(tmp_path / "model", vocab_size=fusing.LEAST_VOCABULARY)
    data = tiny.save_rows(tmp_path / "prompts.jsonl", rows[:8])
    keys = {"infer__task": "generate", "infer__max_new_tokens": 20, "infer__token_logprobs": True}
    keys |= {"infer__temperature": 0.7, "infer__top_k": 50, "infer__repetition_penalty": 1.2}
    tokens = []
    for hook in (decoding_that_waits_is_an_error, without_fusing):
        infer(1, model, data, tmp_path / hook.__name__, hook, **keys).succeeded()
        tokens.append([it["token_ids"] for it in read_lines(tmp_path / hook.__name__ / "results.jsonl")])
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(
    ("family", "count", "keys", "has_graphs"),
    [
        ("llama", 1, {"model__compile": "always"}, True),
        ("llama", 2, {"infer__rows_in_flight": 5, "data__micro_tokens": 64}, True),
        ("gemma2", 1, {}, True),
        ("gemma2", 2, {"parallel__pp": 1} | SHARDED, False),
        ("gpt_oss", 1, {}, None),
        ("mxfp4", 1, {}, True),
        ("qwen3_next", 1, {}, False),
    ],
)
def test_replies_equal_the_reference(tmp_path, rows, out, family, count, keys, has_graphs):
    if family == "mxfp4":
        model, plain = quantized_files.mxfp4(families.save(tmp_path / "full", "gpt_oss"), tmp_path)
    else:
        model = plain = (tiny.save_model if family in tiny.FAMILIES else families.save)(
            tmp_path / "m", family
        )
    prompts = ["Rows that begin alike. " * (number % 3) + row["prompt"] for number, row in enumerate(rows)]
    data = tiny.save_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    keys = keys | {"infer__task": "generate", "infer__max_new_tokens": 6}
    output = infer(count, model, data, out, strictly_compiled, **keys).succeeded().output
    assert ("Compiling" in output) == ("model__compile" in keys), output
    if DEVICE == "cuda" and has_graphs is not None:
        assert ("CUDA graphs" in output) == has_graphs, output
    reference = Reference(plain)
    expected = [reference.generate(reference.tokenizer(prompt).input_ids, 6)[0] for prompt in prompts]
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == expected


def stash_and_fetch():
    device = torch.device("cuda", 0)
    assert room_on_host(torch.zeros((), device="meta"), device).is_pinned()
    buffers = [torch.randn(count * 2**18, device=device) for count in (65, 129, 33)]
    torch.testing.assert_close(Copier(device).stash(buffers)().get(), buffers, rtol=0, atol=0)
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    assert pinned == pytest.approx(sum(it.nbytes for it in buffers), rel=0.05)


@pytest.mark.skipif(DEVICE != "cuda", reason="Only CUDA pins memory.")
def test_offloaded_activations_pin_what_the_planner_counts():
    ranks.on_ranks(1, stash_and_fetch).succeeded()


@pytest.mark.parametrize(
    ("kinds", "keys"), [("optimizer,activations", {}), ("weights,activations", {"model__lora__rank": 2})]
)
def test_offloading_changes_no_figure(llama, data, tmp_path, kinds, keys):
    keys = keys | {"data__micro_tokens": 96, "train__steps": 4, "train__lr": 1e-2, "checkpoint__every": 2}
    for name in ("none", kinds):
        train(1, llama, data, tmp_path / name, **keys, parallel__offload=name).succeeded()
    torch.testing.assert_close(
        runs.figures(tmp_path / kinds), runs.figures(tmp_path / "none"), rtol=1e-4, atol=0
    )


def sum_over_all_ranks():
    mesh = Mesh(World.join(), Job(device=DEVICE))
    dist.all_reduce(total := torch.full([3], mesh.rank + 1.0, device=mesh.comm_device))
    assert total.tolist() == [mesh.size * (mesh.size + 1) / 2] * 3
    assert ("nccl" in dist.get_backend()) == (DEVICE == "cuda")
    dist.destroy_process_group()


def test_nccl_joins_every_gpu():
    ranks.on_ranks(max(1, GPUS), sum_over_all_ranks).succeeded()


LAYOUTS = {name: (2, {"parallel__schedule": name}) for name in SCHEDULES} | {
    "one-rank": (1, {}),
    "one-rank-bf16": (1, BF16),
    "replicas": (2, {"parallel__pp": 1, "parallel__recompute": True}),
    "2x2-bf16": (4, {"parallel__pp": 2, "parallel__schedule": "zero_bubble_v"} | BF16),
    "2x2-fsdp": (4, {"parallel__pp": 2} | SHARDED),
    "fsdp-bf16": (2, {"parallel__pp": 1} | SHARDED | BF16),
    "fsdp-with-no-room": (2, {"parallel__pp": 1, "link": with_no_room} | SHARDED),
    "measured": (3, {"link": measured}),
    "unlike-replicas": (4, {"parallel__pp": 2, "parallel__tflops": "1,3,3,1", "parallel__link_mbit": 1e12}),
    "slow-link": (2, {"parallel__tflops": 1e-4, "parallel__link_mbit": 1}),
    "int8-bf16": (2, {"parallel__compress": "int8"} | BF16),
    "offloaded-bf16": (2, {"parallel__offload": "optimizer,activations"} | BF16),
    "through-host": (2, {"link": on_one_gpu}),
    "through-host-fsdp": (2, {"link": on_one_gpu, "parallel__pp": 1} | SHARDED),
}
if GPUS > 2:
    LAYOUTS["every-gpu"] = (min(GPUS, 7), {})
    LAYOUTS["every-gpu-fsdp"] = (GPUS, {"parallel__pp": 1} | SHARDED)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_reference_step_and_evaluates(llama, rows, data, out, layout):
    count, keys = LAYOUTS[layout]
    train(count, llama, data, out, **ONE_STEP | keys | {"data__eval_path": data, "train__lr": 10}).succeeded()
    tolerance = 0.1 if "bf16" in layout else 1e-3
    assert_reference_step(llama, rows, out, lr=10, tolerance=tolerance)
    expected = Reference(out / "model").loss(rows).item()
    assert metrics(out)[0]["eval_loss"] == pytest.approx(expected, rel=tolerance / 2)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_grpo_follows_the_plain_gradient_of_its_replies(llama, tmp_path, out, schedule):
    data = tiny.save_rows(tmp_path / "prompts.jsonl", policy_gradient.ROWS)
    train(2, llama, data, out, **policy_gradient.KEYS, rl__kl=1, parallel__schedule=schedule).succeeded()
    assert_lines(out, policy_gradient.follow(Reference(llama), out, kl=1, start=Reference(llama)))


@pytest.mark.parametrize(
    ("count", "keys"),
    [(2, {"parallel__ep": 2}), (2, {"parallel__cp": 2} | BF16), (4, {"parallel__ep": 2, "parallel__cp": 2})],
    ids=["experts", "context-bf16", "both-in-a-pipeline"],
)
def test_divided_experts_and_packs_give_the_reference_step(tmp_path, rows, data, out, count, keys):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe")
    train(count, model, data, out, **ONE_STEP | keys).succeeded()
    assert_reference_step(model, rows, out, tolerance=0.1 if "model__precision" in keys else 1e-3)


def test_dpo_takes_the_plain_steps(llama, tmp_path, out):
    rows = preferences.pairs(9)
    data = tiny.save_rows(tmp_path / "pairs.jsonl", rows)
    train(2, llama, data, out, **preferences.KEYS, train__task="dpo", data__eval_path=data).succeeded()
    assert_lines(out, preferences.two_steps(Reference(llama), rows, preferences.dpo))


def test_kto_takes_the_plain_steps(llama, tmp_path, out):
    rows = preferences.labelled(14)
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    train(2, llama, data, out, **preferences.KTO, data__eval_path=data).succeeded()
    assert_lines(out, preferences.two_kto_steps(Reference(llama), rows))


@pytest.mark.parametrize("keys", [{}, {"parallel__pp": 1} | SHARDED], ids=["pipeline", "fsdp"])
def test_lora_trains_the_adapter_that_plain_peft_does(llama, rows, data, tmp_path, out, keys):
    keys = ONE_STEP | keys | {"model__lora__rank": 2, "model__lora__merge": True, "train__lr": 3}
    train(2, llama, data, out, **keys).succeeded()
    reference = Reference(llama)
    reference.model = PeftModel.from_pretrained(reference.model, out / "model", is_trainable=True)
    assert Reference(out / "merged").loss(rows).item() == pytest.approx(reference.loss(rows).item(), rel=1e-4)
    # The first step starts from a B of zero, and leaves A as it was.
    second = {name: it for name, it in reference.model.named_parameters() if "lora_B" in name}
    for parameter in second.values():
        parameter.data.zero_()
    reference.loss(rows).backward()
    expected = {name.replace(".default", ""): -3 * parameter.grad for name, parameter in second.items()}
    stored = load_file(out / "model/adapter_model.safetensors")
    assert_close({name: stored[name] for name in expected}, expected, 1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_replies_in_bf16_have_the_references_log_probabilities(tmp_path, data, rows, out, family):
    model = tiny.save_model(tmp_path / "model", family)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 8, "infer__token_logprobs": True}
    keys |= {"infer__temperature": 1, "infer__samples": 2, "infer__repetition_penalty": 1.2}
    infer(2, model, data, out, **keys | BF16).succeeded()
    reference = Reference(model)
    for row, line in zip(rows, read_lines(out / "results.jsonl"), strict=True):
        for sample in line["samples"]:
            wanted = reference.reply_logprobs(
                reference.tokenizer(row["prompt"]).input_ids, sample["token_ids"]
            )
            assert sample["token_logprobs"] == pytest.approx(wanted, abs=0.15)


def test_scores_that_share_their_prompts_equal_the_reference(llama, rows, tmp_path, out):
    rows = [row | {"prompt": "The same question, asked at some length. " * 2} for row in rows]
    assert "Shared prefixes" in infer(2, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), out).output
    wanted = [Reference(llama).logprobs(row).sum().item() for row in rows]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("keys", [{}, {"parallel__pp": 1} | SHARDED], ids=["pipeline", "fsdp"])
def test_a_stopped_run_resumes_bit_for_bit(job, tmp_path, out, keys):
    keys = job.keys | keys | BF16 | {"train__deterministic": True, "train__steps": 5}
    train(2, job.model, job.data, tmp_path / "whole", **keys).succeeded()
    # The kill leaves the checkpoint of step 3, which was written in the background.
    late = faults.on_call("stagerun.train.checkpointer.Checkpointer.secure", faults.KILL)
    wait = faults.on_call("stagerun.store.checkpoints.saver.Saver.save", faults.sleep(3), after=True)
    train(2, job.model, job.data, out, late, wait, **keys).killed()
    stop = faults.at_step(4, faults.send())
    assert "Resuming after step 3" in train(2, job.model, job.data, out, stop, **keys).stopped().output
    train(2, job.model, job.data, out, **keys).succeeded()
    assert runs.figures(out) == runs.figures(tmp_path / "whole")
    torch.testing.assert_close(weights(out / "model"), weights(tmp_path / "whole/model"), rtol=0, atol=0)


def test_a_run_from_a_cpu_carries_on_in_another_layout(llama, data, tmp_path, out):
    keys = ONE_STEP | {"train__steps": 3, "train__lr": 0.1}
    ranks.train(1, llama, data, tmp_path / "whole", **keys, report__tensorboard=False).succeeded()
    ranks.train(2, llama, data, out, **keys | {"train__steps": 1}, report__tensorboard=False).succeeded()
    train(2, llama, data, out, **keys, parallel__pp=1, **SHARDED).succeeded()
    assert_close(weights(out / "model"), weights(tmp_path / "whole/model"))


@needs_bitsandbytes
def test_8_bit_adamw_follows_the_plain_one(data, tmp_path):
    model = tiny.save_model(tmp_path / "model", hidden_size=272)
    for name in ("adamw", "adamw_8bit"):
        keys = {"data__micro_tokens": 96, "train__steps": 4, "train__lr": 3e-4, "train__optimizer": name}
        train(1, model, data, tmp_path / name, **keys).succeeded()
    plain, ours = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("adamw", "adamw_8bit"))
    assert ours == pytest.approx(plain, rel=0.01) and ours[-1] < ours[0]


def test_int8_scores_near_the_reference_and_lora_on_it_learns(tmp_path, rows, data, out):
    model, keys = tiny.save_model(tmp_path / "m", vocab_size=264), BF16 | {"model__quantize": "int8"}
    infer(1, model, data, tmp_path / "scores", **keys).succeeded()
    wanted = [Reference(model).logprobs(row).sum().item() for row in rows]
    assert [it["logprob"] for it in read_lines(tmp_path / "scores/results.jsonl")] == pytest.approx(
        wanted, rel=0.02
    )
    train(
        1, model, data, out, **ONE_STEP | keys | {"model__lora__rank": 2, "train__steps": 3, "train__lr": 1}
    ).succeeded()
    assert metrics(out)[-1]["loss"] < metrics(out)[0]["loss"]


def test_rows_that_share_a_prefix_give_the_reference_step(llama, rows, tmp_path, out):
    rows = [row | {"prompt": "Rows that begin alike. " + row["prompt"]} for row in rows]
    data = tiny.save_rows(tmp_path / "alike.jsonl", rows)
    assert (
        "prefix once"
        in train(1, llama, data, out, **ONE_STEP | {"data__micro_tokens": 192}).succeeded().output
    )
    assert_reference_step(llama, rows, out)


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3"])
def test_drafts_with_ring_buffers_or_latents_keep_the_references_log_probabilities(tmp_path, out, family):
    model = (tiny.save_model if family in tiny.FAMILIES else families.save)(tmp_path / "m", family)
    prompt, reference = "".join(row["completion"] for row in tiny.rows(130)), Reference(model)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 80, "infer__token_logprobs": True}
    data = tiny.save_rows(tmp_path / "long.jsonl", [{"prompt": prompt}])
    assert "decoding guessed" in infer(1, model, data, out, **keys).succeeded().output
    [line] = read_lines(out / "results.jsonl")
    wanted = reference.reply_logprobs(reference.tokenizer(prompt).input_ids, line["token_ids"])
    assert line["token_logprobs"] == pytest.approx(wanted, abs=2e-3)


@needs_bitsandbytes
def test_lora_on_nf4_starts_near_the_plain_loss_and_learns(llama, rows, data, out):
    keys = ONE_STEP | BF16 | {"model__quantize": "nf4", "model__lora__rank": 2}
    train(2, llama, data, out, **keys | {"train__steps": 3, "train__lr": 1}).succeeded()
    first, _, last = (line["loss"] for line in metrics(out))
    assert first == pytest.approx(Reference(llama).loss(rows).item(), rel=0.02) and last < first


@pytest.mark.parametrize(
    ("family", "pack"),
    [
        ("gpt_oss", quantized_files.mxfp4),
        ("qwen3_next", functools.partial(quantized_files.fp8, by_hand=True)),
        ("gemma4", None),
    ],
)
def test_lora_on_a_published_model_and_its_experts_starts_at_its_loss_and_learns(
    tmp_path, rows, data, out, family, pack
):
    model = plain = families.save(tmp_path / "full", family)
    if pack:
        model, plain = pack(model, tmp_path)
    keys = ONE_STEP | BF16 | {"model__lora__rank": 2, "model__lora__targets": "all"}
    train(2, model, data, out, **keys | {"train__steps": 3, "train__lr": 0.1}).succeeded()
    first, _, last = (line["loss"] for line in metrics(out))
    assert first == pytest.approx(Reference(plain).loss(rows).item(), rel=0.02) and last < first


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_scores_and_embeddings_equal_the_reference(llama, data, rows, tmp_path, precision, tolerance):
    for task in ("score", "embed"):
        infer(2, llama, data, tmp_path / task, infer__task=task, model__precision=precision).succeeded()
    reference = Reference(llama)
    results = (read_lines(tmp_path / task / "results.jsonl") for task in ("score", "embed"))
    for row, score, embedding in zip(rows, *results, strict=True):
        assert score["logprob"] == pytest.approx(reference.logprobs(row).sum().item(), rel=tolerance)
        wanted = reference.embed(row["prompt"] + row["completion"], "mean")
        assert embedding["embedding"] == pytest.approx(wanted.tolist(), abs=2 * tolerance)


def test_sampled_replies_do_not_depend_on_the_layout(llama, data, tmp_path):
    keys = {
        "infer__task": "generate",
        "infer__max_new_tokens": 6,
        "infer__temperature": 1,
        "infer__top_p": 0.9,
    }
    for count in (1, 2):
        infer(count, llama, data, tmp_path / str(count), **keys, infer__rows_in_flight=3 * count).succeeded()
    one, two = ([it["generated"] for it in read_lines(tmp_path / name / "results.jsonl")] for name in "12")
    assert one == two and len(set(one)) == len(one)
