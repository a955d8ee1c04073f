"""The kernels' own source, run by Triton's interpreter, against plain torch."""

import inference_kernels as kernels
import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from stagerun.models.kernels.inference import paged_attention, triton_attention, triton_linear
from stagerun.models.quantization import matmul, on_gpu
from stagerun.models.quantization.packed import PackedWeight

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
ATTENTION = kernels.ATTENTION | kernels.LONG_ATTENTION
FAILED = "failed its trial"
pytestmark = pytest.mark.filterwarnings("ignore:Conversion of an array:DeprecationWarning")


@pytest.fixture(autouse=True)
def _bf16_as_on_a_gpu(monkeypatch):
    """The interpreter keeps bf16 as integers. It would multiply those, and would truncate to get them."""
    builder = interpreter.InterpreterBuilder
    usual_cast, usual_dot = builder.cast_impl, builder.create_dot

    def widened(it):
        if it.dtype != tl.bfloat16:
            return it
        return interpreter.TensorHandle((it.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return usual_cast(self, widened(source), target)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    monkeypatch.setattr(builder, "cast_impl", cast)
    monkeypatch.setattr(
        builder, "create_dot", lambda it, a, b, *rest: usual_dot(it, widened(a), widened(b), *rest)
    )


@pytest.fixture(autouse=True)
def _new_tensors_hold_nan(monkeypatch):
    usual = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = usual(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@DTYPES
@pytest.mark.parametrize("name", ATTENTION)
def test_paged_attention_equals_its_definition(dtype, name):
    kernels.assert_attention(paged_attention.through_triton, "cpu", dtype, **ATTENTION[name])


@DTYPES
@pytest.mark.parametrize("name", kernels.FORMATS)
def test_a_packed_product_equals_that_of_the_unpacked_weight(dtype, name):
    for counts in ([1], [70], [0, 25, 0, 2]):
        kernels.assert_packed_product(triton_linear.multiply, "cpu", dtype, name, counts)


@DTYPES
@pytest.mark.parametrize("name", kernels.FORMATS | kernels.UNPACKED_FORMATS)
def test_unpacking_gives_the_same_bits_as_torch(dtype, name):
    kernels.assert_unpacking(triton_linear.unpack, "cpu", dtype, name)


def assert_linear(name, rows, trains):
    weight = kernels.packed_stack(name, 1).matrices(0)
    plain = weight._scaled().to(weight.encoding.rounding).float()
    input, gradient = torch.randn(rows, plain.shape[1], requires_grad=True), torch.randn(rows, len(plain))
    with torch.set_grad_enabled(trains):
        output = matmul.linear(input, lambda: weight)
    torch.testing.assert_close(output, input @ plain.T, rtol=1e-4, atol=1e-4)
    if trains:
        output.backward(gradient)
        torch.testing.assert_close(input.grad, gradient @ plain)


@pytest.mark.parametrize("name", ["gptq", "desc-act"])
def test_after_the_first_call_no_batch_and_no_backward_pass_unpacks_in_torch(monkeypatch, capsys, name):
    assert_linear(name, 1, trains=False)
    monkeypatch.delattr(PackedWeight, "unpack")
    for rows, trains in ((20, False), (300, False), (300, True)):
        assert_linear(name, rows, trains)
    assert FAILED not in capsys.readouterr().err


@pytest.mark.parametrize("rows", [3, 33], ids=["few-rows", "more-rows"])
def test_a_wrong_specialisation_of_the_product_is_never_used(monkeypatch, capsys, rows):
    usual = triton_linear.multiply

    def wrong(input, weight, ends):
        return usual(input, weight, ends) * (1.1 if (len(input) > 32) == (rows > 32) else 1)

    for name, planted in (("gptq", wrong), ("fp8", usual)):
        monkeypatch.setattr(triton_linear, "multiply", planted)
        stack = kernels.packed_stack(name, 2)
        assert [on_gpu.multiplies(stack, torch.bfloat16) for _ in range(2)] == [planted is usual] * 2
    assert capsys.readouterr().err.count(FAILED) == 1


@pytest.mark.parametrize("kernel", ["multiply", "unpack"])
@pytest.mark.parametrize("fault", [lambda it: it * 1.1, lambda it: 1 / 0], ids=["differs", "raises"])
def test_a_faulty_kernel_for_packed_weights_gives_way_to_torch(monkeypatch, capsys, kernel, fault):
    usual = getattr(triton_linear, kernel)
    monkeypatch.setattr(triton_linear, kernel, lambda *args: fault(usual(*args)))
    for rows, trains in ((1, False), (300, True)):
        assert_linear("gptq", rows, trains)
    assert capsys.readouterr().err.count(FAILED) == 1


@pytest.mark.parametrize("fault", [None, "prompts", "singles", "join"])
def test_faulty_paged_attention_gives_way_to_torch(monkeypatch, capsys, fault):
    usual_attend, usual_join = triton_attention.attend, triton_attention._join

    def attend(batch, *args):
        kind = "prompts" if max(batch.lengths) > 1 else "singles"
        return usual_attend(batch, *args) * (1.1 if kind == fault else 1)

    class EqualShares:
        def __getitem__(self, grid):
            return lambda partials, logs, *rest: usual_join[grid](partials, logs.zero_(), *rest)

    monkeypatch.setattr(triton_attention, "attend", attend)
    if fault == "join":
        monkeypatch.setattr(triton_attention, "_join", EqualShares())
    options = {"heads": (2, 1), "widths": (16, 16), "window": 21, "sinks": True}
    kernels.assert_attention(paged_attention.attend, "cpu", torch.bfloat16, **options)
    assert capsys.readouterr().err.count(FAILED) == bool(fault)
