import inference_kernels as kernels
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagerun.models.kernels.fast_linear import use_fast_linears
from stagerun.models.kernels.inference import native, paged_attention, panels, swapped_linear
from stagerun.models.quantization import few_rows

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True, params=[1, 2], ids=["one-thread", "two-threads"])
def _threads(request):
    assert native.library()
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(usual)


@DTYPES
@pytest.mark.parametrize("kind", kernels.ATTENTION)
def test_paged_attention_equals_its_definition(dtype, kind):
    for attend in (paged_attention.attend, paged_attention.plainly):
        kernels.assert_attention(attend, "cpu", dtype, **kernels.ATTENTION[kind])


@DTYPES
@pytest.mark.parametrize("name", kernels.FORMATS)
def test_a_packed_product_equals_that_of_the_unpacked_weight(dtype, name):
    for counts in ([1], [11], [0, 5, 0, 2]):
        kernels.assert_packed_product(few_rows.multiply, "cpu", dtype, name, counts)


@settings(max_examples=40)
@given(st.integers(0, 150), st.sampled_from([1, 7, 64, 2000]), st.integers(16, 70), st.booleans())
def test_a_layer_in_panels_keeps_its_weight_and_its_product(rows, inputs, outputs, published_in_bf16):
    torch.manual_seed(0)
    layer, input = nn.Linear(inputs, outputs), torch.randn(1, inputs, rows).mT
    if published_in_bf16:
        layer.bfloat16().float()
    weight, wanted = layer.weight.detach(), layer(input)
    use_fast_linears(layer)
    panels.lay_out(layer)
    assert isinstance(layer, panels.PanelLinear) and torch.equal(layer.weight, weight)
    assert (layer.panels.shape[2] < native.library().panel_width()) == published_in_bf16
    torch.testing.assert_close(layer(input), wanted)


@settings(max_examples=40)
@given(st.integers(1, 70), st.sampled_from([1, 7, 64, 2000]), st.integers(1, 70))
def test_a_few_rows_times_a_plain_weight_equal_torchs_product(rows, inputs, outputs):
    torch.manual_seed(0)
    weight, input = nn.Linear(inputs, outputs).weight.detach(), torch.randn(1, inputs, rows).mT
    torch.testing.assert_close(swapped_linear.linear(input, weight), input @ weight.T)
