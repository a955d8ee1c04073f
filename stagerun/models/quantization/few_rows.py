"""Products of a few rows with a packed weight, as in generation. No unpacked weight reaches memory."""

import array
import functools
from typing import Any

import torch
from torch import Tensor

from stagerun.models.kernels import trial
from stagerun.models.kernels.inference import native
from stagerun.models.quantization.packed import Code, PackedWeight, as_floats, numbers_of

# The most rows for each matrix. With more, unpacking is cheap in comparison, and torch's matmul wins.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 64, 256
_PARTS = {"values", "scales", "zeros", "scale_divisors"}
_FIRST_ON_TOP = ("nf4", "fp4")
# The columns in one step of Triton's kernel. A group must divide it, be a multiple of it, or be a whole row.
_STEP = 128
_passed: dict[Any, bool] = {}


def applies(input: Tensor, weight: PackedWeight, rows: int) -> bool:
    encoding, parts = weight.encoding, weight.parts
    if torch.is_grad_enabled() or not rows or encoding.transposed or encoding.code in ("plain", "uint2"):
        return False
    if not parts.keys() <= _PARTS or encoding.columns % 16 or encoding.group % 8:
        return False
    matrices = weight.values.shape[:-2].numel()
    if input.is_cpu:
        return rows <= _MOST_ON_A_CPU * matrices and native.library() is not None
    return input.is_cuda and rows <= _MOST_ON_A_GPU * matrices and _triton_works(weight, input.dtype)


def multiply(input: Tensor, weight: PackedWeight, ends: Tensor | None = None) -> Tensor:
    """For a stack, `ends` has where each matrix's rows of the input end, as int32."""
    rows = input.reshape(-1, weight.encoding.columns).contiguous()
    output = (_through_c if input.is_cpu else through_triton)(rows, weight, ends)
    return output.view(*input.shape[:-1], -1)


def _through_c(input: Tensor, weight: PackedWeight, ends: Tensor | None) -> Tensor:
    encoding, (outputs, row_bytes) = weight.encoding, weight.values.shape[-2:]
    parts = {name: part.contiguous() for name, part in weight.parts.items()}
    ends = torch.tensor([len(input)], dtype=torch.int32) if ends is None else ends
    wide, output = input.float(), torch.empty(len(input), outputs, dtype=torch.float32)
    call = array.array(
        "q", [parts["values"].data_ptr(), _value_table(encoding.code, input.device).data_ptr(), 1]
    )
    for name in ("scales", "zeros", "scale_divisors"):
        if (part := parts.get(name)) is None:
            call.extend([0, 0, 0])
        elif part.itemsize <= 2:
            table = _part_table(part.dtype, name == "scales", input.device)
            call.extend([part.data_ptr(), table.data_ptr(), part.itemsize])
        else:
            parts[name] = part.float()
            call.extend([parts[name].data_ptr(), 0, 4])
    call.extend([wide.data_ptr(), ends.data_ptr(), output.data_ptr(), len(ends), outputs, encoding.columns])
    call.extend([row_bytes, encoding.group, encoding.bits, encoding.code in _FIRST_ON_TOP, encoding.zero])
    call.extend([encoding.rounding == torch.float16, torch.bfloat16 in (encoding.rounding, input.dtype)])
    call.append(torch.get_num_threads())
    library: Any = native.library()
    library.packed_linear(call.buffer_info()[0])
    return output.to(input.dtype)


def through_triton(input: Tensor, weight: PackedWeight, ends: Tensor | None) -> Tensor:
    import triton.language as tl

    from stagerun.models.kernels.inference import triton_linear

    encoding, (outputs, row_bytes) = weight.encoding, weight.values.shape[-2:]
    parts = {name: part.contiguous() for name, part in weight.parts.items()}
    scales, matrices = parts["scales"], weight.values.shape[:-2].numel()
    in_bytes = scales.itemsize == 1
    output, width = input.new_empty(len(input), outputs), 32
    triton_linear.multiply[-(-outputs // width), matrices](
        input,
        ends,
        output,
        parts["values"],
        None if encoding.code.startswith("uint") else _value_table(encoding.code, input.device),
        scales.view(torch.uint8) if in_bytes else scales,
        _part_table(scales.dtype, True, input.device) if in_bytes else None,
        parts.get("zeros"),
        parts.get("scale_divisors"),
        len(input),
        outputs,
        encoding.columns,
        row_bytes,
        encoding.group,
        encoding.bits,
        4 if encoding.code in _FIRST_ON_TOP else 0,
        encoding.zero,
        getattr(tl, str(encoding.rounding).removeprefix("torch.")),
        "ieee" if input.dtype == torch.float32 else "tf32",
        16 if len(input) <= 16 * matrices or input.dtype == torch.float32 else 64,
        width,
        _STEP,
        1 if encoding.group >= encoding.columns else max(1, _STEP // encoding.group),
    )
    return output


def _triton_works(weight: PackedWeight, dtype: torch.dtype) -> bool:
    form = (
        weight.encoding,
        weight.values.shape,
        dtype,
        *((name, it.dtype) for name, it in weight.parts.items()),
    )
    if form not in _passed:
        _passed[form] = _passes_trial(weight, dtype)
    return _passed[form]


def _passes_trial(weight: PackedWeight, dtype: torch.dtype) -> bool:
    encoding, device, is_stack = weight.encoding, weight.values.device, weight.values.ndim > 2
    if _STEP % encoding.group and encoding.group % _STEP and encoding.group < encoding.columns:
        return False
    rows = torch.randn(3, encoding.columns, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    ends = torch.full([len(weight.values)], len(rows), dtype=torch.int32, device=device) if is_stack else None
    block = next((weight.matrices(0) if is_stack else weight).blocks_of_rows())
    return trial.agrees(
        f"the {encoding.code} product",
        lambda: (through_triton(rows, weight, ends)[:, : len(block.values)], rows @ block.unpack(dtype).T),
    )


@functools.cache
def _value_table(code: Code, device: torch.device) -> Tensor:
    """The number that each code stands for."""
    codes = torch.arange(256, dtype=torch.uint8)[:, None]
    numbers, factor = numbers_of(codes, code)
    # Where a byte has two codes, every 17th has the same one twice.
    return (numbers[:: 17 if numbers.shape[1] == 2 else 1, 0] * factor).to(device)


@functools.cache
def _part_table(dtype: torch.dtype, is_scale: bool, device: torch.device) -> Tensor:
    """The number that each pattern of 8 or 16 bits stands for."""
    patterns = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return (as_floats if is_scale else Tensor.float)(patterns.view(dtype)).to(device)
