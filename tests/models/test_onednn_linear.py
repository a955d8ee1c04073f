"""Matmuls through oneDNN, forced on here whatever the processor, and however small the model."""

import functools

import faults
import pytest
import runs
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, train
from reference import assert_close
from safetensors.torch import load_file
from steps import ONE_STEP, assert_reference_scores, assert_reference_step
from torch import nn

from stagerun.models.kernels import onednn_linear
from stagerun.models.kernels.fast_linear import use_fast_linears
from stagerun.models.kernels.onednn_linear import suits_machine


@pytest.fixture(scope="module", autouse=True)
def forced():
    with pytest.MonkeyPatch.context() as patch:
        faults.through_onednn(patch.setattr)
        yield


@settings(max_examples=60)
@given(
    batch=st.lists(st.integers(0, 5), max_size=3),
    widths=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    bias=st.booleans(),
    trains=st.booleans(),
    strided=st.booleans(),
    summed=st.booleans(),
)
def test_a_layer_equals_torchs_in_both_directions(batch, widths, bias, trains, strided, summed):
    torch.manual_seed(0)
    plain, ours = nn.Linear(*widths, bias), nn.Linear(*widths, bias)
    ours.load_state_dict(plain.state_dict())
    use_fast_linears(ours)
    assert onednn_linear.gains(ours.weight)
    values = torch.randn(*batch, widths[0] * (1 + strided))[..., :: 1 + strided].requires_grad_()
    # The gradient of a plain sum is one number, with strides of zero.
    weights = torch.ones(()).expand(*batch, widths[1]) if summed else torch.randn(*batch, widths[1])

    def both_directions(layer):
        learning = list(layer.requires_grad_(trains).parameters()) * trains
        return (output := layer(values).mul_(2)), torch.autograd.grad(output, [values, *learning], weights)

    torch.testing.assert_close(both_directions(ours), both_directions(plain))


@pytest.mark.filterwarnings("error")
def test_an_overflow_gives_infinity_in_silence_as_in_torch():
    assert onednn_linear.linear(torch.full((4, 4), 1e30), torch.full((4, 4), 1e30)).isinf().all()


@pytest.mark.parametrize(("rows", "through_onednn"), [(3, False), (4, True)])
def test_few_rows_stay_with_torch(monkeypatch, rows, through_onednn):
    monkeypatch.setattr(onednn_linear, "_LEAST_MULTIPLICATIONS", 4 * 5 * 6)
    input, weight = torch.randn(1, rows, 5), torch.randn(6, 5)
    with torch.profiler.profile() as traced:
        output = onednn_linear.linear(input, weight)
    assert ("mkldnn::_linear_pointwise" in {event.name for event in traced.events()}) == through_onednn
    torch.testing.assert_close(output, input @ weight.T)


def test_autocast_keeps_its_say():
    with torch.autocast("cpu"):
        assert onednn_linear.linear(torch.ones(2, 2), torch.ones(2, 2)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel__schedule": "1f1b"},
        {"parallel__schedule": "zero_bubble"},
        {"parallel__pp": 1, "parallel__shard": True, "parallel__recompute": True},
    ],
    ids=str,
)
def test_a_step_is_the_reference_step(tmp_path, rows, data, out, layout):
    model = tiny.save_model(tmp_path / "model", "opt", num_hidden_layers=4)
    outcome = train(2, model, data, out, before=faults.through_onednn, **ONE_STEP | layout).succeeded()
    assert outcome.output.count(faults.THROUGH_ONEDNN) == 2
    assert_reference_step(model, rows, out)


def test_scores_are_the_references(llama, rows, data, out):
    before = functools.partial(runs.plant, [faults.with_no_c_compiler, faults.through_onednn])
    assert faults.THROUGH_ONEDNN in infer(2, llama, data, out, before=before).succeeded().output
    assert_reference_scores(llama, rows, out)


def train_adapter(llama, data, folder, *befores, **keys):
    keys = {"model__lora__rank": 2, "train__steps": 3, "train__lr": 1e-2, "data__micro_tokens": 32} | keys
    return train(2, llama, data, folder, before=functools.partial(runs.plant, befores), **keys)


def adapter(folder):
    return load_file(folder / "model/adapter_model.safetensors")


@pytest.mark.slow
def test_an_adapter_trains_as_in_torch(llama, data, tmp_path, out):
    # AdamW would turn the rounding of a gradient near its epsilon into a hundredth of a step.
    run = functools.partial(train_adapter, llama, data, train__optimizer="sgd", train__lr=1)
    run(tmp_path / "plain").succeeded()
    assert faults.THROUGH_ONEDNN in run(out, faults.through_onednn).succeeded().output
    assert_close(adapter(out), adapter(tmp_path / "plain"))


@pytest.mark.slow
def test_an_adapter_resumes_exactly(llama, data, tmp_path, out):
    run = functools.partial(train_adapter, llama, data)
    assert faults.THROUGH_ONEDNN in run(tmp_path / "unbroken", faults.through_onednn).succeeded().output
    run(out, faults.through_onednn, faults.at_step(2, faults.send())).stopped()
    run(out, faults.through_onednn).succeeded()
    assert runs.figures(out) == runs.figures(tmp_path / "unbroken")
    torch.testing.assert_close(adapter(out), adapter(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize(("vendor", "expected"), [("AuthenticAMD", True), ("GenuineIntel", False)])
def test_it_is_chosen_on_amd_cores(monkeypatch, vendor, expected):
    monkeypatch.setattr(onednn_linear, "cpu_description", lambda: f"vendor_id : {vendor}")
    assert suits_machine.__wrapped__() == expected
