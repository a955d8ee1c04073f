"""A few rows times a stack of quantized matrices, on a GPU. The weights are unpacked in registers."""

import triton
import triton.language as tl


@triton.jit
def _numbers(part, table, at, mask):  # type: ignore[no-untyped-def]
    stored = tl.load(part + at, mask, 0)
    if table is not None:
        stored = tl.load(table + stored)
    return stored.to(tl.float32)


@triton.jit
def _weights(codes, table, zeros, scales, ROUNDING: tl.constexpr):  # type: ignore[no-untyped-def]
    """`zeros` and `scales` are outputs by the step's groups."""
    numbers = codes.to(tl.float32)
    if table is not None:
        numbers = tl.load(table + codes)
    grouped = tl.reshape(numbers, [codes.shape[0], scales.shape[1], codes.shape[1] // scales.shape[1]])
    return tl.reshape((grouped - zeros[:, :, None]) * scales[:, :, None], codes.shape).to(ROUNDING)


@triton.jit
def multiply(  # type: ignore[no-untyped-def]
    input,
    ends,
    output,
    values,
    value_table,
    scales,
    scale_table,
    zeros,
    divisors,
    row_count,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FIRST_SHIFT: tl.constexpr,
    ZERO: tl.constexpr,
    ROUNDING: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STEP_GROUPS: tl.constexpr,
):
    """A program has WIDTH outputs of one matrix, which takes the input's rows up to its entry of `ends`."""
    matrix, own = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    begin, end = 0, row_count
    if ends is not None:
        begin, end = tl.load(ends + matrix - 1, matrix > 0, 0), tl.load(ends + matrix)
    weight_rows = (matrix.to(tl.int64) * OUTPUTS + tl.minimum(own, OUTPUTS - 1))[:, None]
    group_count = (COLUMNS + GROUP - 1) // GROUP
    for first_row in range(begin, end, ROWS):
        rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        sums = tl.zeros([WIDTH, ROWS], tl.float32)
        for start in range(0, COLUMNS, STEP):
            groups = start // GROUP + tl.arange(0, STEP_GROUPS)[None, :]
            places, has_group = weight_rows * group_count + groups, groups < group_count
            scale = _numbers(scales, scale_table, places, has_group)
            if divisors is not None:
                scale = scale / tl.load(divisors + weight_rows).to(tl.float32)
            zero = tl.full([WIDTH, STEP_GROUPS], ZERO, tl.float32)
            if zeros is not None:
                zero = _numbers(zeros, None, places, has_group)
            at = start * BITS // 8 + tl.arange(0, STEP * BITS // 8)[None, :]
            codes = tl.load(values + weight_rows * ROW_BYTES + at, at < COLUMNS * BITS // 8, 0).to(tl.int32)
            if BITS == 4:
                codes = tl.interleave(codes >> FIRST_SHIFT & 15, codes >> (4 - FIRST_SHIFT) & 15)
            columns = start + tl.arange(0, STEP)[None, :]
            x = tl.load(input + rows * COLUMNS + columns, (rows < end) & (columns < COLUMNS), 0.0)
            weights = _weights(codes, value_table, zero, scale, ROUNDING).to(x.dtype)
            sums += tl.dot(weights, tl.trans(x), input_precision=PRECISION)
        tl.store(
            output + rows * OUTPUTS + own[None, :], tl.trans(sums), (rows < end) & (own[None, :] < OUTPUTS)
        )
