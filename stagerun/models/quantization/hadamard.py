"""Rotates blocks of a row by a Hadamard matrix, which spreads an outlier over its whole block.

The matrix is its own inverse. So rotating both a layer's input and its weight leaves their product the same.
"""

import functools
import math

import torch
from torch import Tensor

BLOCK = 64
"""quantize.c has the same number. Rows that it does not divide get the largest power of two that does."""


def rotated(rows: Tensor) -> Tensor:
    size = math.gcd(rows.shape[-1], BLOCK)
    # The matrix has only ones and minus ones, which every dtype holds exactly.
    return (rows.unflatten(-1, (-1, size)) @ _signs(size, rows.dtype, rows.device)).flatten(-2) * size**-0.5


@functools.cache
def _signs(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"), matrix)
    return matrix.to(device, dtype)
