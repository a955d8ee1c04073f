"""Unpacks a stack of quantized matrices in registers, on a GPU, to multiply a few rows or to write it out.

The sides of a matrix are not constants, so that the matrices of a model share their compiled code.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagerun.models.quantization.packed import BITSANDBYTES_CODES, PackedWeight, part_table, value_table

FEW_ROWS = 16
"""With more rows than this for each matrix, another specialisation multiplies 16-bit inputs."""
_EXPONENT_BITS = {"e2m1": 2, "e4m3": 4, "e5m2": 5}


def multiply(input: Tensor, weight: PackedWeight, ends: Tensor | None) -> Tensor:
    output = input.new_empty(len(input), weight.values.shape[-2])
    # Larger tiles would not fit in registers.
    if input.dtype == torch.float32:
        rows, step = FEW_ROWS, 32
    else:
        rows, step = (
            (FEW_ROWS, 128) if len(input) <= FEW_ROWS * weight.values.shape[:-2].numel() else (64, 64)
        )
    _launch(_aligned(input), ends, output, weight, rows, 32, step)
    return output


def unpack(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    output = weight.values.new_empty(*weight.values.shape[:-1], weight.encoding.columns, dtype=dtype)
    _launch(None, None, output, weight, 1, 4, 512)
    return output.mT if weight.encoding.transposed else output


def _aligned(tensor: Tensor) -> Tensor:
    """Triton would compile another specialisation for an address that is no multiple of 16."""
    return tensor.contiguous().clone() if tensor.data_ptr() % 16 else tensor.contiguous()


def _launch(
    input: Tensor | None,
    ends: Tensor | None,
    output: Tensor,
    weight: PackedWeight,
    rows: int,
    width: int,
    step: int,
) -> None:
    encoding, (outputs, row_bytes) = weight.encoding, weight.values.shape[-2:]
    parts = {name: _aligned(part) for name, part in weight.parts.items()}
    scales, group = parts["scales"], 2**30 if encoding.group >= encoding.columns else encoding.group
    in_bytes = scales.itemsize == 1
    _unpack[triton.cdiv(outputs, width), weight.values.shape[:-2].numel()](
        input,
        ends,
        output,
        parts["values"].view(torch.int8) if encoding.code == "int8" else parts["values"],
        value_table(encoding.code, output.device) if encoding.code in BITSANDBYTES_CODES else None,
        scales.view(torch.uint8) if in_bytes else scales,
        part_table(scales.dtype, True, output.device) if in_bytes else None,
        *map(parts.get, ("zeros", "scale_divisors", "groups", "divisors")),
        1 if input is None else len(input),
        outputs,
        scales.shape[-1],
        encoding.columns,
        row_bytes,
        group,
        1 if "groups" in parts else math.gcd(group, step),
        encoding.bits,
        _EXPONENT_BITS.get(encoding.code, 0),
        encoding.zero,
        getattr(tl, str(encoding.rounding).removeprefix("torch.")),
        rows,
        width,
        step,
    )


@triton.jit
def _numbers(part, table, at, mask):  # type: ignore[no-untyped-def]
    stored = tl.load(part + at, mask, 0)
    if table is not None:
        stored = tl.load(table + stored.to(tl.int32))
    return stored.to(tl.float32)


@triton.jit
def _decoded(octets, table, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    codes = octets.to(tl.int32)
    if table is not None:
        codes = tl.load(table + tl.interleave(codes >> 4, codes & 15))
    elif BITS < 8:
        codes = tl.interleave(codes & 15, codes >> 4)
    if BITS == 2:
        codes = tl.interleave(codes & 3, codes >> 2)
    if EXPONENT_BITS > 0:
        # With its bits in their places in an fp16, only the exponent's bias differs.
        sign, size = codes >> (BITS - 1), codes & (2 ** (BITS - 1) - 1)
        half = (sign << 15 | size << (11 + EXPONENT_BITS - BITS)).to(tl.uint16).to(tl.float16, bitcast=True)
        codes = half.to(tl.float32) * 2 ** (16 - 2 ** (EXPONENT_BITS - 1))
    return codes.to(tl.float32)


@triton.jit(do_not_specialize=["ends", "row_count", "outputs", "group_count"])
def _unpack(  # type: ignore[no-untyped-def]
    input,
    ends,
    output,
    values,
    code_table,
    scales,
    scale_table,
    zeros,
    scale_divisors,
    groups,
    divisors,
    row_count,
    outputs,
    group_count,
    columns,
    row_bytes,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BITS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program unpacks WIDTH rows of one matrix, STEP columns at a time. Each RUN columns share a scale.

    They multiply the input's rows up to the matrix's entry of `ends`. With no input, they are the output.
    """
    matrix, own = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    begin, end = 0, row_count
    if ends is not None:
        begin, end = tl.load(ends + matrix - 1, matrix > 0, 0), tl.load(ends + matrix)
    weight_rows = (matrix.to(tl.int64) * outputs + tl.minimum(own, outputs - 1))[:, None]
    for first_row in range(begin, end, ROWS):
        rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        sums = tl.zeros([WIDTH, ROWS], tl.float32)
        for start in range(0, columns, STEP):
            at, runs = start + tl.arange(0, STEP)[None, :], start + tl.arange(0, STEP // RUN)[None, :] * RUN
            group = runs // GROUP
            if groups is not None:
                group = tl.load(groups + matrix * columns + runs, runs < columns, 0)
            places = weight_rows * group_count + group
            scale = _numbers(scales, scale_table, places, runs < columns)
            if scale_divisors is not None:
                scale = tl.div_rn(scale, tl.load(scale_divisors + weight_rows).to(tl.float32))
            zero = tl.full(scale.shape, ZERO, tl.float32)
            if zeros is not None:
                zero = _numbers(zeros, None, places, runs < columns)
            at_byte = start // STEP * (STEP * BITS // 8) + tl.arange(0, STEP * BITS // 8)[None, :]
            octets = tl.load(values + weight_rows * row_bytes + at_byte, at_byte < row_bytes, 0)
            numbers = tl.reshape(_decoded(octets, code_table, BITS, EXPONENT_BITS), [WIDTH, STEP // RUN, RUN])
            weights = tl.reshape((numbers - zero[:, :, None]) * scale[:, :, None], [WIDTH, STEP])
            if divisors is not None:
                weights = tl.div_rn(weights, tl.load(divisors + matrix * columns + at, at < columns, 1.0))
            rounded = weights.to(ROUNDING).to(output.dtype.element_ty)
            if input is None:
                tl.store(
                    output + weight_rows * columns + at, rounded, (own[:, None] < outputs) & (at < columns)
                )
            else:
                x = tl.load(input + rows * columns + at, (rows < end) & (at < columns), 0.0)
                # ieee keeps fp32 from being rounded to tf32, and changes nothing for 16 bits.
                sums = tl.dot(rounded, tl.trans(x), sums, input_precision="ieee")
        if input is not None:
            is_stored = (rows < end) & (own[None, :] < outputs)
            tl.store(output + rows * outputs + own[None, :], tl.trans(sums), is_stored)
