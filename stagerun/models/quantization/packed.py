"""A quantized weight in memory, whichever format it came from.

Each row has all that unpacks it, so rows can be stacked, joined and sharded as those of a plain weight:

    weight[row, column] = (number(values[row, column]) - zeros[row, group]) * scales[row, group]
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.models.quantization import hadamard

Code = Literal["uint2", "uint4", "uint8", "int8", "e4m3", "e5m2", "e2m1", "nf4", "fp4", "plain"]
"""What the bits of a value mean. nf4 and fp4 are bitsandbytes' tables, and have the first value on top.

plain values are 16-bit floats, with no other part.
"""

UNSIGNED_CODES: dict[int, Code] = {2: "uint2", 4: "uint4", 8: "uint8"}
BY_COLUMN = ("groups", "divisors")
"""These parts have one row, which holds for all the rows."""
BITSANDBYTES_CODES = ("nf4", "fp4")

_BITS = {"uint2": 2, "uint4": 4, "e2m1": 4, "nf4": 4, "fp4": 4}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# This many values are unpacked at once. On a CPU they then stay in the cache.
_CPU_VALUES, _GPU_VALUES = 2**20, 2**26
_BITSANDBYTES_BLOCKS = (64, 128, 256, 512, 1024)


class Encoding(NamedTuple):
    code: Code
    columns: int
    group: int
    """How many columns share a scale. The last group may be shorter."""
    zero: int = 0
    """The zero point of every group, if there are no `zeros`."""
    rounding: torch.dtype = torch.float32
    """What the format's own dequantizer rounds to."""
    transposed: bool = False
    """Whether the weight is the transpose of these rows."""
    rotated: bool = False
    """Whether the rows are those of the weight after `hadamard.rotated`."""

    @property
    def bits(self) -> int:
        return _BITS.get(self.code, 8)


@dataclass(frozen=True)
class PackedWeight:
    """A matrix, or a stack of them. Its parts are:

    values          bytes
    scales          floats, or bytes that stand for powers of two
    zeros           optional
    scale_divisors  optional: one for each row
    groups          optional: each column's group, where the groups are not runs of columns
    divisors        optional: one for each column
    """

    encoding: Encoding
    parts: dict[str, Tensor]

    @property
    def values(self) -> Tensor:
        return self.parts["values"]

    @property
    def shape(self) -> torch.Size:
        *stack, rows, _ = self.values.shape
        sides = (self.encoding.columns, rows) if self.encoding.transposed else (rows, self.encoding.columns)
        return torch.Size((*stack, *sides))

    @property
    def values_at_once(self) -> int:
        return _CPU_VALUES if self.values.is_cpu else _GPU_VALUES

    @property
    def bitsandbytes_unpacks(self) -> bool:
        return self.encoding.code in BITSANDBYTES_CODES and self.encoding.group in _BITSANDBYTES_BLOCKS

    def transposed(self, flips: bool = True) -> Self:
        return replace(self, encoding=self.encoding._replace(transposed=self.encoding.transposed != flips))

    def matrices(self, index: Any) -> Self:
        """Indexes the first axis: the matrices of a stack, or the rows of a matrix."""
        return replace(self, parts={name: part[index] for name, part in self.parts.items()})

    def blocks_of_rows(self) -> Iterator[Self]:
        """Splits a matrix into blocks that are small enough to unpack. They are never transposed."""
        count = max(32, self.values_at_once // self.encoding.columns // 32 * 32)
        encoding = self.encoding._replace(transposed=False)
        for start in range(0, len(self.values), count):
            rows = slice(start, start + count)
            parts = {name: part if name in BY_COLUMN else part[rows] for name, part in self.parts.items()}
            yield replace(self, encoding=encoding, parts=parts)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        encoding = self.encoding
        if encoding.code == "plain":
            rows = self.values
        elif self.bitsandbytes_unpacks:
            rows = self._through_bitsandbytes(
                dtype if encoding.rounding == torch.float32 else encoding.rounding
            )
        else:
            rows = self._scaled().to(encoding.rounding)
        if encoding.rotated:
            rows = hadamard.rotated(rows)
        return rows.to(dtype).mT if encoding.transposed else rows.to(dtype)

    def unpack_in_blocks(self, dtype: torch.dtype) -> Tensor:
        """A block at a time, so that it takes little more memory than its result."""
        whole = torch.empty(self.shape, dtype=dtype, device=self.values.device)
        if whole.ndim > 2:
            for number, matrix in enumerate(whole):
                matrix.copy_(self.matrices(number).unpack_in_blocks(dtype))
            return whole
        rows, start = whole.T if self.encoding.transposed else whole, 0
        for block in self.blocks_of_rows():
            rows[start : (start := start + len(block.values))] = block.unpack(dtype)
        return whole

    def check(self) -> None:
        """Raises a ValueError unless the parts fit each other."""
        encoding, (*rows, width) = self.encoding, self.values.shape
        groups = -(-encoding.columns // encoding.group)
        if self.values.dtype != torch.uint8 or not 0 <= 8 * width - encoding.columns * encoding.bits < 32:
            raise ValueError(f"{width} bytes are not {encoding.columns} values of {encoding.bits} bits")
        for name in self.parts.keys() & {"scales", "zeros"}:
            if (shape := list(self.parts[name].shape)) != [*rows, groups]:
                raise ValueError(f"its {name} have the shape {shape}, not {[*rows, groups]}")

    def _scaled(self) -> Tensor:
        encoding, parts = self.encoding, self.parts
        numbers, factor = numbers_of(self.values, encoding.code)
        numbers = numbers[..., : encoding.columns]
        scales = as_floats(parts["scales"]) * factor
        if "scale_divisors" in parts:
            scales = scales / parts["scale_divisors"]
        in_runs = "groups" not in parts and not encoding.columns % encoding.group
        if in_runs:
            numbers = numbers.unflatten(-1, (-1, encoding.group))

        def spread(by_group: Tensor) -> Tensor:
            if in_runs:
                return by_group[..., None]
            if "groups" in parts:
                return by_group.gather(-1, parts["groups"].long().expand(numbers.shape))
            return by_group.repeat_interleave(encoding.group, -1)[..., : encoding.columns]

        if "zeros" in parts:
            numbers.sub_(spread(parts["zeros"].float()))
        elif encoding.zero:
            numbers.sub_(encoding.zero)
        numbers.mul_(spread(scales))
        weight = numbers.flatten(-2) if in_runs else numbers
        return weight / parts["divisors"] if "divisors" in parts else weight

    def _through_bitsandbytes(self, dtype: torch.dtype) -> Tensor:
        encoding, kernels = self.encoding, bitsandbytes_kernels()
        shape = torch.Size((*self.values.shape[:-1], encoding.columns))
        state = kernels.QuantState(
            self.parts["scales"].flatten(),
            shape,
            blocksize=encoding.group,
            quant_type=encoding.code,
            dtype=dtype,
        )
        return kernels.dequantize_4bit(self.values.reshape(-1, 1), state)


def small_integers(packed: Tensor, bits: int) -> Tensor:
    """Unpacks bytes or words into one byte for each integer, lowest bits first."""
    octets = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    if bits == 4:
        # Twice as quick as stacking the two halves.
        wide = octets.short()
        return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)
    return torch.stack([octets >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(-2)


def bitsandbytes_kernels() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise JobError(
            "NF4 and FP4 weights need bitsandbytes. Install it with `pip install bitsandbytes`."
        ) from None
    return functional


def numbers_of(values: Tensor, code: Code) -> tuple[Tensor, float]:
    """The decoded numbers in fp32, and a factor that they must still be multiplied by."""
    # The FP8 values become fp16 by their bits. torch's own cast is slow on a CPU, and compiles only for
    # GPUs that have FP8.
    if code == "e4m3":
        return (values.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float(), 256
    if code == "e5m2":
        return (values.view(torch.int8).short() << 8).view(torch.float16).float(), 1
    if code == "int8":
        return values.view(torch.int8).float(), 1
    if code.startswith("uint"):
        return small_integers(values, _BITS.get(code, 8)).float(), 1
    pairs = _pair_table(code, values.device).index_select(0, values.flatten().int())
    return pairs.view(torch.float32).view(*values.shape[:-1], -1), 1


@torch.compiler.assume_constant_result
def _pair_table(code: Code, device: torch.device) -> Tensor:
    return _cached_pair_table(code, device)


@functools.cache
def _cached_pair_table(code: Code, device: torch.device) -> Tensor:
    """For each byte its two numbers, as one word, which is several times quicker to look up than a row."""
    octets = torch.arange(256)
    if code == "e2m1":
        table, halves = torch.tensor([*_E2M1, *(-it for it in _E2M1)]), [octets & 15, octets >> 4]
    else:
        table, halves = bitsandbytes_kernels().get_4bit_type(code, "cpu"), [octets >> 4, octets & 15]
    return table[torch.stack(halves, 1)].view(torch.int64)[:, 0].to(device)


def as_floats(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        return (scales.int() << 23).view(torch.float32)
    if scales.dtype == torch.float8_e4m3fn:
        numbers, factor = numbers_of(scales.view(torch.uint8), "e4m3")
        return numbers * factor
    return scales.float()


@functools.cache
def value_table(code: Code, device: torch.device) -> Tensor:
    """The number that each code stands for."""
    codes = torch.arange(256, dtype=torch.uint8)[:, None]
    numbers, factor = numbers_of(codes, code)
    # Where a byte has two codes, every 17th has the same one twice.
    return (numbers[:: 17 if numbers.shape[1] == 2 else 1, 0] * factor).to(device)


@functools.cache
def part_table(dtype: torch.dtype, is_scale: bool, device: torch.device) -> Tensor:
    """The number that each pattern of 8 or 16 bits stands for."""
    patterns = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return (as_floats if is_scale else Tensor.float)(patterns.view(dtype)).to(device)
