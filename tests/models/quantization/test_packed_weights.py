"""Unpacking and multiplying packed weights, for any sizes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import relative_error

from stagerun.models.quantization import bnb, fp8, matmul, packed


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(list(fp8.CODES)),
)
@settings(max_examples=40)
def test_fp8_blocks_have_the_stated_size_with_a_shorter_last_one(rows, columns, height, width, dtype):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[0, 0] = torch.finfo(dtype).smallest_normal / 2
    scales = torch.arange(1.0, 1 + -(-rows // height) * -(-columns // width)).view(-(-rows // height), -1)
    expected = values.float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]
    assert torch.equal(
        fp8.scaled(fp8.CODES[dtype], values, scales, [(height, width)]).unpack(torch.float32), expected
    )


@given(
    st.integers(1, 80),
    st.sampled_from([1, 7, 24, 64, 96, 128]),
    st.booleans(),
    st.sampled_from([1, 2**12, 2**20]),
)
@settings(max_examples=40)
def test_products_and_their_gradients_do_not_depend_on_the_blocks(rows, columns, transposed, at_once):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    torch.manual_seed(0)
    stack, counts = torch.randn(4, rows, columns), [3, 0, 1, 2]
    plain = torch.stack([dequantize_4bit(*quantize_4bit(it, quant_type="nf4")).view_as(it) for it in stack])
    weight, plain = (
        bnb.to_nf4(stack, torch.device("cpu")).transposed(transposed),
        plain.mT if transposed else plain,
    )
    input = torch.randn(6, plain.shape[2], requires_grad=True)
    expected = torch.cat([part @ matrix.T for part, matrix in zip(input.split(counts), plain, strict=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "_CPU_VALUES", at_once)
        found = matmul.grouped_linear(
            input, lambda: weight, torch.tensor(counts).cumsum(0).int(), lambda: counts
        )
        gradients = [torch.autograd.grad(it.square().sum(), input)[0] for it in (found, expected)]
        assert torch.equal(weight.unpack_in_blocks(torch.float32), plain)
    assert relative_error(found, expected) < 1e-5 and relative_error(*gradients) < 1e-5
