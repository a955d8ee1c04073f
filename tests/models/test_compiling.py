"""Compiled layers give the reference's answers.

Two jobs build real kernels. The others stop at the traced graphs, which takes a tenth of the time.
"""

import functools
import os

import awq_files
import families
import faults
import published
import pytest
import runs
import tiny
import torch
from ranks import infer, read_lines, train
from reference import Reference, assert_close, weights
from safetensors.torch import load_file
from steps import ONE_STEP, assert_reference_step

from stagerun.models import compiling

pytestmark = pytest.mark.slow
# Packs of this size are all rounded up to it, and so all compiled.
COMPILED = {"model__compile": "always", "data__micro_tokens": 32, "train__microbatches": 14}


def strict(backend="aot_eager", variants=3):
    """A layer that failed to compile, or compiled again for other documents, would pass unseen."""
    compiling.BACKEND = backend
    torch._dynamo.config.recompile_limit = variants
    usual = compiling.compiled

    def compiled(layer):
        torch._dynamo.config.fail_on_recompile_limit_hit = False
        run = usual(layer)
        torch._dynamo.config.suppress_errors = False
        torch._dynamo.config.fail_on_recompile_limit_hit = True

        def checked(*args, **kwargs):
            output = run(*args, **kwargs)
            if (
                isinstance(layer, torch.nn.Module)
                and torch.is_grad_enabled()
                and not hasattr(layer, "unshard")
            ):
                assert "Compiled" in type(output.grad_fn).__name__
            print("ran compiled" * isinstance(layer, torch.nn.Module), end="", flush=True)
            return output

        return checked

    compiling.compiled = compiled


def test_real_kernels_give_the_reference_step_on_a_zero_bubble_schedule(llama, rows, data, out):
    keys = ONE_STEP | COMPILED | {"parallel__schedule": "zero_bubble_v"}
    outcome = train(2, llama, data, out, before=functools.partial(strict, "inductor"), timeout=400, **keys)
    assert "ran compiled" in outcome.succeeded().output
    assert_reference_step(llama, rows, out)


@pytest.mark.parametrize(("schedule", "backend"), [("zero_bubble_v", "inductor"), ("1f1b", "aot_eager")])
def test_matmuls_through_onednn_stay_inside_the_graphs(llama, rows, data, out, schedule, backend):
    keys = ONE_STEP | COMPILED | {"parallel__schedule": schedule}
    before = functools.partial(runs.plant, [faults.through_onednn, functools.partial(strict, backend)])
    output = train(2, llama, data, out, before=before, timeout=400, **keys).succeeded().output
    assert "ran compiled" in output and faults.THROUGH_ONEDNN in output
    assert_reference_step(llama, rows, out)


def test_it_combines_with_sharding_and_recomputation(llama, rows, data, out):
    keys = ONE_STEP | COMPILED | {"parallel__pp": 1, "parallel__shard": True, "parallel__recompute": True}
    assert "ran compiled" in train(2, llama, data, out, before=strict, **keys).succeeded().output
    assert_reference_step(llama, rows, out)


def test_an_adapter_with_dropout_trains_as_it_does_uncompiled_and_resumes_exactly(job, tmp_path, out):
    keys = {"model__lora__rank": 2, "model__lora__dropout": 0.3, "train__steps": 3, "data__micro_tokens": 32}
    job.run(tmp_path / "plain", count=1, **keys).succeeded()
    keys["model__compile"] = "always"
    # GPT-2's block and attention share one decorator's code, and evaluation doubles their variants.
    checked = functools.partial(strict, variants=8)
    assert "ran compiled" in job.run(tmp_path / "unbroken", checked, count=1, **keys).succeeded().output
    job.run(out, checked, faults.at_step(2, faults.send()), count=1, **keys).stopped()
    job.run(out, checked, count=1, **keys).succeeded()
    assert runs.figures(out) == runs.figures(tmp_path / "unbroken")
    assert_close(
        *(load_file(run / "model/adapter_model.safetensors") for run in (out, tmp_path / "plain")), 1e-3
    )


def test_scores(llama, rows, data, out):
    keys = {"model__compile": "always", "data__micro_tokens": 32}
    assert "ran compiled" in infer(2, llama, data, out, before=strict, **keys).succeeded().output
    reference = Reference(llama)
    expected = [reference.logprobs(row).sum().item() for row in rows]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")] == pytest.approx(
        expected, rel=1e-4
    )


def without_a_compiler(cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch._inductor.config.cpp.cxx = (None, "no-such-compiler")
    compiling._WORTH_A_THREAD = 1


def test_a_long_job_on_a_machine_with_no_compiler_runs_uncompiled(llama, rows, data, tmp_path, out):
    before = functools.partial(without_a_compiler, tmp_path / "cache")
    assert "run uncompiled" in train(2, llama, data, out, before=before, **ONE_STEP).succeeded().output
    assert_reference_step(llama, rows, out)


@pytest.mark.parametrize(("family", "backend"), [("qwen3_moe", "inductor"), ("gpt_oss", "aot_eager")])
def test_a_mixture_of_experts_gives_the_reference_step(tmp_path, rows, data, out, family, backend):
    model = tiny.save_model(tmp_path / "model", family)
    before = functools.partial(strict, backend, variants=8)
    outcome = train(1, model, data, out, before=before, timeout=400, **ONE_STEP | COMPILED)
    assert "ran compiled" in outcome.succeeded().output
    assert_reference_step(model, rows, out)


def test_the_routers_loss_is_as_it_is_uncompiled(tmp_path, data):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe")
    keys = ONE_STEP | COMPILED | {"train__router_loss": 1, "parallel__recompute": True}
    assert "ran compiled" in train(1, model, data, tmp_path / "a", before=strict, **keys).succeeded().output
    train(1, model, data, tmp_path / "b", **keys | {"model__compile": "never"}).succeeded()
    assert_close(weights(tmp_path / "a/model"), weights(tmp_path / "b/model"))


def keeps_no_plain_weight(shape):
    """Fails if a compiled layer saves a tensor of a weight's shape for its backward pass."""
    strict("inductor", variants=8)
    usual = compiling.compiled

    def check(saved):
        assert tuple(saved.shape) not in (shape, shape[::-1])
        return saved

    def compiled(layer):
        run = usual(layer)

        def watched(*args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(check, lambda saved: saved):
                return run(*args, **kwargs)

        return watched

    compiling.compiled = compiled


@pytest.mark.parametrize("form", ["nf4", "awq"])
def test_lora_on_quantized_weights_trains_as_it_does_uncompiled(tmp_path, data, form):
    model = tiny.save_model(tmp_path / "full", "llama", hidden_size=64, intermediate_size=96)
    keys = ONE_STEP | COMPILED | {"model__lora__rank": 2, "train__steps": 2}
    if form == "nf4":
        keys["model__quantize"] = "nf4"
    else:
        model, _ = awq_files.save(model, tmp_path, 32)
    before = functools.partial(keeps_no_plain_weight, (96, 64))
    outcome = train(1, model, data, tmp_path / "a", before=before, timeout=400, **keys)
    assert "ran compiled" in outcome.succeeded().output
    train(1, model, data, tmp_path / "b", **keys | {"model__compile": "never"}).succeeded()
    assert_close(*(load_file(tmp_path / name / "model/adapter_model.safetensors") for name in "ab"), 1e-3)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4", "llama4"])
def test_mixers_adapted_experts_and_shared_keys_work_in_compiled_layers(tmp_path, rows, data, out, family):
    model = families.save(tmp_path / "model", family)
    published.assert_lora_step(model, model, rows, data, out, before=only_traced, **COMPILED)


def only_traced():
    compiling.BACKEND = "aot_eager"


def test_what_cannot_be_compiled_says_so(tmp_path, data, out):
    model = tiny.save_model(tmp_path / "model", "bloom")
    output = infer(1, model, data, out, model__compile="always").succeeded().output
    assert "does nothing with a model that runs a document at a time" in output


@pytest.mark.parametrize(("family", "backend"), [("llama", "inductor"), ("gpt_oss", "aot_eager")])
def test_generation_compiles_a_layer_once_for_batches_of_any_length(
    tmp_path, rows, data, out, family, backend
):
    model = tiny.save_model(tmp_path / "model", family, initializer_range=0.3)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 9, "infer__rows_in_flight": 6}
    before = functools.partial(strict, backend, variants=2)
    output = infer(2, model, data, out, before, 400, model__compile="always", **keys).succeeded().output
    assert "ran compiled" in output
    reference = Reference(model)
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == [
        reference.generate(reference.tokenizer(row["prompt"]).input_ids, 9)[0] for row in rows
    ]
