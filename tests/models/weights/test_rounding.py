"""By default an export keeps what was learnt, although the source's dtype is coarser than the update."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import metrics, train
from reference import Reference
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from stagerun.cli.main import main as stagerun
from stagerun.models.weights.export import rounding
from stagerun.models.weights.export.rounding import choose_rounding, rounded_stochastically

slow = pytest.mark.slow
NARROW = [torch.bfloat16, torch.float16]
KEYS = {"model__export_dtype": "", "train__steps": 3, "train__eval_first": True, "train__microbatches": 2}
WIDE = {"hidden_size": 256, "intermediate_size": 1024}


def _alone(own):
    return [own]


def _gain_left(base, exported, rows, out):
    """Of what the run measured on its rows, by plain transformers."""
    first, *_, last = metrics(out)
    assert first["eval_loss"] == pytest.approx(Reference(base).loss(rows).item(), rel=1e-5)
    gain = first["eval_loss"] - last["eval_loss"]
    assert gain > 1e-4
    return (first["eval_loss"] - Reference(exported).loss(rows).item()) / gain


def _tensors(folder):
    return {name: it for file in folder.glob("*.safetensors") for name, it in load_file(file).items()}


def _assert_same(folder, other, dtype):
    ours, theirs = _tensors(folder), _tensors(other)
    assert ours.keys() == theirs.keys() and all(torch.equal(it, theirs[name]) for name, it in ours.items())
    assert {it.dtype for it in ours.values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(NARROW), st.floats(1e-3, 1e3), st.sampled_from([-1, 1]), st.floats(0, 1))
def test_a_value_goes_to_one_of_its_neighbours_and_is_kept_on_average(dtype, size, sign, share):
    low = torch.tensor(sign * size).to(dtype)
    high = torch.nextafter(low, low * 2)
    values = torch.lerp(low.float(), high.float(), share).expand(101, 199)
    rounded = rounded_stochastically(values, dtype, "weight")
    assert rounded.dtype == dtype and ((rounded == low) | (rounded == high)).all()
    assert (rounded == high).float().mean().item() == pytest.approx(share, abs=0.015)
    assert torch.equal(rounded, rounded_stochastically(values.clone(), dtype, "weight"))
    assert torch.equal(rounded_stochastically(rounded.float(), dtype, "another"), rounded)


@pytest.mark.parametrize(
    ("count", "update", "dtype"),
    [(2**22, 1e-5, torch.bfloat16), (2**12, 1e-6, torch.float32), (2**12, 1e-2, torch.bfloat16)],
)
def test_the_choice_follows_the_update_and_not_how_ranks_share_it(count, update, dtype):
    noise = torch.randn(2, count, generator=torch.Generator().manual_seed(0))
    weights = (0.02 * noise[0]).bfloat16().float() + update * noise[1]
    alone = choose_rounding(torch.bfloat16, [weights], False, _alone)
    assert (alone.dtype, alone.is_stochastic) == (dtype, dtype == torch.bfloat16)
    counts = [rounding._remainders([part], 2**16) for part in weights.chunk(7)]
    assert choose_rounding(torch.bfloat16, [], False, lambda _: counts) == alone


def test_a_small_update_of_few_weights_is_exported_in_fp32(tmp_path, rows, data, out):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    done = train(2, base, data, out, **KEYS, train__lr=2e-6, data__eval_path=data).succeeded()
    assert "exported in fp32: the update is too small for the source's bf16" in done.output
    assert _gain_left(base, out / "model", rows, out) == pytest.approx(1, abs=0.01)
    stagerun(["export", str(out), str(tmp_path / "again")])
    _assert_same(out / "model", tmp_path / "again", torch.float32)


@slow
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"train__lr": 3e-6, "parallel__pp": 1, "parallel__shard": True}),
        (2, {"train__lr": 3e-6, "model__freeze": "layers.0"}),
        (2, {"train__lr": 5e-5, "model__lora__rank": 4, "model__lora__merge": True}),
    ],
)
def test_a_small_update_of_many_weights_stays_in_bf16(tmp_path, rows, data, out, capsys, ranks, keys):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16, **WIDE)
    done = train(ranks, base, data, out, **KEYS | keys, data__eval_path=data).succeeded()
    assert "exported in bf16, with stochastic rounding" in done.output
    exported = out / ("merged" if "model__lora__merge" in keys else "model")
    assert _gain_left(base, exported, rows, out) == pytest.approx(1, abs=0.1)
    for number, path in enumerate([out, *[out / "model"] * ("model__lora__merge" in keys)]):
        stagerun(["export", "--merge", str(path), str(tmp_path / f"again-{number}")])
        assert "with stochastic rounding" in capsys.readouterr().out
        _assert_same(exported, tmp_path / f"again-{number}", torch.bfloat16)
    stagerun(["export", "--merge", str(out), str(tmp_path / "nearest"), "--dtype=source"])
    assert _gain_left(base, tmp_path / "nearest", rows, out) < 0.7


@slow
def test_a_run_in_bf16_exports_the_weights_that_it_computed_with(tmp_path, data, out):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    done = train(1, base, data, out, model__export_dtype="", model__precision="bf16", train__steps=2)
    assert "the run computed in 16 bits too" in done.succeeded().output
    stagerun(["export", str(out), str(tmp_path / "again")])
    stagerun(["export", str(out), str(tmp_path / "nearest"), "--dtype=bf16"])
    _assert_same(out / "model", tmp_path / "nearest", torch.bfloat16)
    _assert_same(out / "model", tmp_path / "again", torch.bfloat16)


@slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_of_nf4_experts_merges_into_the_model_that_was_evaluated(
    tmp_path, rows, data, out, family
):
    base = tiny.save_model(tmp_path / "base", family)
    keys = {"model__lora__rank": 2, "model__lora__targets": "all", "model__lora__merge": True}
    train(1, base, data, out, **keys, model__quantize="nf4", train__steps=1, data__eval_path=data).succeeded()
    assert Reference(out / "merged").loss(rows).item() == pytest.approx(
        metrics(out)[-1]["eval_loss"], rel=1e-5
    )
