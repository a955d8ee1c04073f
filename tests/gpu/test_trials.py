"""A GPU's fast paths are tried before the first pack, and a wrong one is dropped. Here they run on a CPU."""

import functools
import gc
import os

import families
import gpu_kernels
import pytest
import runs
import stand_in_jobs
import tiny
import torch
from ranks import infer, read_lines, train
from reference import Reference, assert_close, weights
from steps import ONE_STEP, assert_reference_step

from stagerun.generation.runner import StageRunner
from stagerun.models import compiling
from stagerun.models.experts import stacked
from stagerun.models.kernels import cross_entropy, fast_linear, grouped, trial, varlen, weight_gradients
from stagerun.parallel.pipeline.runner import Pipeline

CPU, TRIED, FAILED = torch.device("cpu"), "A trial began.", "failed its trial"
COMPILED = {"model__compile": "always", "data__micro_tokens": 32, "train__microbatches": 14}
SHARDED = {"parallel__pp": 1, "parallel__shard": True}
_kept = []


def as_on_a_gpu():
    """Each trial prints a line, and one that starts after the first pack fails the job."""
    usual_run, usual_failure, packs = Pipeline._run, trial.failure, []

    def failure(*args):
        assert not packs, "A trial started late."
        print(TRIED, flush=True)
        return usual_failure(*args)

    trial.runs_on, trial.failure, compiling.BACKEND = lambda _: True, failure, "aot_eager"
    Pipeline._run = lambda *args: packs.append(1) or usual_run(*args)


def with_flash_attention():
    """The self-check runs in fp32, for which there is no stand-in."""
    usual = varlen.applies
    varlen.applies = lambda query, *args: query.dtype == torch.bfloat16 and usual(query, *args)
    _kept.append(gpu_kernels.flash_on_cpu())
    _kept[0].__enter__()


def compiling_only_at_start_up():
    """Otherwise the graphs that were tried would not be those that run."""
    usual = Pipeline._run
    Pipeline._run = lambda *args: torch.compiler.set_stance("fail_on_recompile") and usual(*args)


def miscompiled(fault):
    """On the first rank only."""
    usual = compiling.compiled

    def raising(_):
        raise RuntimeError("planted")

    def compiled(layer):
        run = usual(layer)

        def wrong(*args, **kwargs):
            output = run(*args, **kwargs)
            if fault != "forward":
                output.register_hook(raising if fault == "raises" else torch.Tensor.neg)
            return 2 * output.detach() + output if fault == "forward" else output

        return run if layer is compiling._trial or os.environ["RANK"] != "0" else wrong

    compiling.compiled = compiled


def hooks(*functions):
    return functools.partial(runs.plant, [as_on_a_gpu, *functions])


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tied"), num_hidden_layers=2, tie_word_embeddings=True)


@pytest.mark.slow
def test_attention_is_tried_before_the_first_pack_and_changes_no_weight(tmp_path, data):
    model = tiny.save_model(tmp_path / "model", "mistral", num_hidden_layers=2, attention_dropout=0.2)
    keys = {"model__precision": "bf16", "data__micro_tokens": 64, "train__steps": 1, "data__eval_path": data}
    output = (
        train(1, model, data, tmp_path / "a", before=hooks(with_flash_attention), **keys).succeeded().output
    )
    assert output.count(TRIED) == 4 and FAILED not in output
    train(1, model, data, tmp_path / "b", before=with_flash_attention, **keys).succeeded()
    torch.testing.assert_close(weights(tmp_path / "a/model"), weights(tmp_path / "b/model"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"parallel__recompute": True}, SHARDED], ids=["pipeline", "fsdp"])
def test_the_graphs_that_pass_are_those_that_train(tied, rows, data, out, keys):
    before = hooks(compiling_only_at_start_up)
    output = train(2, tied, data, out, before=before, **ONE_STEP | COMPILED | keys).succeeded().output
    assert output.count(TRIED) == (4 if keys == SHARDED else 2) and FAILED not in output
    assert_reference_step(tied, rows, out)


def with_inductor():
    compiling.BACKEND = "inductor"


@pytest.mark.slow
def test_real_kernels_in_bf16_pass_with_flash_attention_in_their_graphs(tied, rows, data, out):
    before = hooks(with_inductor, with_flash_attention, compiling_only_at_start_up)
    keys = ONE_STEP | COMPILED | {"model__precision": "bf16"}
    output = train(1, tied, data, out, before=before, timeout=400, **keys).succeeded().output
    assert output.count(TRIED) == 4 and FAILED not in output
    assert_reference_step(tied, rows, out, tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "count", "keys"), [("backward", 1, {}), ("raises", 2, SHARDED)])
def test_a_wrong_compiled_layer_is_dropped_even_on_one_replica(tied, rows, data, out, fault, count, keys):
    before = hooks(functools.partial(miscompiled, fault))
    output = train(count, tied, data, out, before=before, **ONE_STEP | COMPILED | keys).succeeded().output
    assert output.count(f"compiled layer 0 {FAILED}") == output.count(FAILED) == 1
    assert_reference_step(tied, rows, out)


@pytest.mark.slow
def test_trials_add_nothing_to_the_routers_loss_or_the_gradients(tmp_path, data):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    keys = ONE_STEP | COMPILED | {"train__router_loss": 1}
    output = train(1, model, data, tmp_path / "a", before=hooks(), **keys).succeeded().output
    assert TRIED in output and FAILED not in output
    train(1, model, data, tmp_path / "b", **keys | {"model__compile": "never"}).succeeded()
    assert_close(weights(tmp_path / "a/model"), weights(tmp_path / "b/model"))
    torch.testing.assert_close(runs.figures(tmp_path / "a"), runs.figures(tmp_path / "b"), rtol=1e-4, atol=0)


def with_no_graph_before_a_pack():
    usual = Pipeline._run

    def run(*args):
        # The job has frozen what it made at start-up, so garbage that is still there would stay for good.
        gc.unfreeze()
        tensors = (it for it in gc.get_objects() if type(it) is torch.Tensor)
        left = [
            it.shape for it in tensors if it.grad_fn and not (it.is_meta or torch._is_functional_tensor(it))
        ]
        assert not left, left
        Pipeline._run = usual
        return usual(*args)

    Pipeline._run = run


@pytest.mark.slow
def test_the_warm_up_leaves_no_activations_of_layers_that_share_their_keys(tmp_path, data, out):
    model, before = families.save(tmp_path / "model", "gemma3n"), hooks(with_no_graph_before_a_pack)
    train(1, model, data, out, before=before, parallel__recompute=True, **ONE_STEP | COMPILED).succeeded()


@pytest.mark.slow
def test_a_wrong_compiled_layer_does_not_score(tied, rows, data, out):
    before = hooks(functools.partial(miscompiled, "forward"))
    keys = {"model__compile": "always", "data__micro_tokens": 32}
    assert infer(1, tied, data, out, before=before, **keys).succeeded().output.count(FAILED) == 1
    expected = [Reference(tied).logprobs(row).sum().item() for row in rows]
    assert [it["logprob"] for it in read_lines(out / "results.jsonl")] == pytest.approx(expected, rel=1e-4)


def with_nothing_new_in_a_batch():
    usual = StageRunner.run

    def run(*args):
        torch.compiler.set_stance("fail_on_recompile")
        torch._dynamo.config.suppress_errors, trial.failure = False, None
        return usual(*args)

    StageRunner.run = run


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "is_wrong"), [(2, False), (1, True)])
def test_compiled_layers_are_tried_on_the_cache_before_the_first_batch(
    tied, rows, data, out, ranks, is_wrong
):
    before = hooks(with_nothing_new_in_a_batch, *[functools.partial(miscompiled, "forward")] * is_wrong)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 4, "model__compile": "always"}
    output = infer(ranks, tied, data, out, before=before, **keys).succeeded().output
    assert output.count(TRIED) == 2 and output.count(FAILED) == is_wrong
    reference = Reference(tied)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 4)[0] for row in rows]
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == expected


@pytest.mark.parametrize("fault", [None, "overwrites", "raises"])
def test_the_fused_weight_gradient_is_used_only_if_it_adds(monkeypatch, capsys, fault):
    calls = []

    def addmm(total, left, right, out_dtype, out):
        calls.append(total)
        if fault == "raises":
            raise RuntimeError("self and mat2 must have the same dtype")
        out.copy_(left.to(out_dtype) @ right.to(out_dtype) + (0 if fault else total))

    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(weight_gradients, "_multiplies_into_fp32", lambda _: True)
    monkeypatch.setattr(weight_gradients, "_fuses", {})
    model = torch.nn.Sequential(torch.nn.Linear(8, 200, False), torch.nn.Linear(200, 4, False)).bfloat16()
    input = torch.randn(5, 8, dtype=torch.bfloat16, requires_grad=True)
    expected = [2 * it.float() for it in torch.autograd.grad(model(input).sum(), list(model.parameters()))]
    totals = {it: torch.zeros(it.shape) for it in model.parameters()}
    fast_linear.use_fast_linears(model)
    fast_linear.add_gradients_to(model, totals)
    calls.clear()
    for _ in range(2):
        model(input).sum().backward()
    torch.testing.assert_close(list(totals.values()), expected, rtol=0.02, atol=0.02)
    assert len(calls) == (0 if fault else 4) and capsys.readouterr().err.count(FAILED) == bool(fault)


@pytest.mark.parametrize(
    ("trains", "factor", "passes"), [(True, 1, True), (True, 2, False), (False, 2, True)]
)
def test_the_compiled_loss_is_tried(monkeypatch, capsys, trains, factor, passes):
    usual = cross_entropy._gradient
    monkeypatch.setattr(cross_entropy, "_for_any_rows", lambda function: function)
    monkeypatch.setattr(cross_entropy, "_gradient", lambda *args: factor * usual(*args))
    assert cross_entropy.compiles_right(40, 300, torch.bfloat16, CPU, trains) == passes
    assert (FAILED in capsys.readouterr().err) != passes


@pytest.mark.parametrize(
    ("major", "dtype", "is_native"),
    [
        (8, torch.bfloat16, False),
        (9, torch.bfloat16, True),
        (9, torch.float32, False),
        (12, torch.bfloat16, False),
    ],
)
def test_grouped_matmuls_are_native_only_where_torch_has_a_kernel(monkeypatch, major, dtype, is_native):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert grouped.is_native(torch.device("cuda"), dtype) == is_native


@torch.no_grad()
def test_few_rows_go_through_their_experts_without_a_wait(monkeypatch):
    input, stack, ends = torch.randn(7, 8), torch.randn(4, 16, 8).mT, torch.tensor([0, 3, 3, 7]).int()
    # Meta tensors have no values to wait for.
    assert grouped.grouped_matmul(*(it.to("meta") for it in (input, stack, ends))).shape == (7, 16)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    expected = torch.cat([input[:3] @ stack[1], input[3:] @ stack[3]])
    torch.testing.assert_close(grouped.grouped_matmul(input, stack, ends), expected)


def showing_grouped_matmuls():
    usual = stacked.grouped_matmul
    stacked.grouped_matmul = lambda *args: print("Our experts ran.", flush=True) or usual(*args)


@pytest.mark.slow
def test_plain_experts_generate_that_way_where_torch_has_no_kernel(tmp_path, rows, out):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    data, reference = tiny.save_rows(tmp_path / "rows.jsonl", rows[:2]), Reference(model)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 4}
    outcome, _ = stand_in_jobs.run("infer", 1, model, data, out, showing_grouped_matmuls, **keys)
    assert "Our experts ran." in outcome.succeeded().output
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 4)[0] for row in rows[:2]]
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == expected


def leaving_idle_experts_unwritten(input, weights, offs, usual=torch.nn.functional.grouped_mm):
    """As torch's kernel has done on a B200."""
    if weights.requires_grad:
        weights, is_idle = weights.view_as(weights), offs.diff(prepend=offs.new_zeros(1)) == 0
        weights.register_hook(lambda it: torch.where(is_idle[:, None, None], it.abs().max(), it))
    return usual(input, weights, offs=offs)


@pytest.mark.parametrize(("is_wrong", "trains"), [(False, True), (True, True), (True, False)])
def test_torchs_grouped_matmul_is_tried(monkeypatch, capsys, is_wrong, trains):
    monkeypatch.setattr(trial, "runs_on", lambda _: True)
    monkeypatch.setattr(grouped, "_has_failed", False)
    if is_wrong:
        monkeypatch.setattr(torch.nn.functional, "grouped_mm", leaving_idle_experts_unwritten)
    fails = grouped.fails_its_trial.__wrapped__(CPU, torch.bfloat16, trains)
    assert fails == (is_wrong and trains) == (FAILED in capsys.readouterr().err)


def with_a_wrong_grouped_matmul():
    torch.nn.functional.grouped_mm = leaving_idle_experts_unwritten


@pytest.mark.slow
def test_experts_train_without_a_grouped_matmul_that_is_wrong(tmp_path, rows, data, out):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, num_experts=64)
    output = (
        train(1, model, data, out, before=hooks(with_a_wrong_grouped_matmul), **ONE_STEP).succeeded().output
    )
    assert output.count(f"grouped matmul {FAILED}") == output.count(FAILED) == 1
    assert_reference_step(model, rows, out)
