"""Random numbers that depend on what they are for, and not on the rank that samples them."""

import hashlib

import torch
from torch import Tensor

# SplitMix64's step and multipliers, as signed integers.
_STEP, _FIRST, _SECOND = (it - 2**64 for it in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def seed_for(*purpose: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest(), "little")


def seed_by(device: torch.device, *purpose: int | str) -> None:
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    generator.manual_seed(seed_for(*purpose))


def hashed_uniform(seeds: Tensor, indices: Tensor) -> Tensor:
    """For each seed, the uniform numbers in [0, 1) at those indices. Generators would need a launch each."""
    bits = seeds[:, None] + (indices + 1) * _STEP
    bits = (bits ^ _top(bits, 34)) * _FIRST
    bits = (bits ^ _top(bits, 37)) * _SECOND
    return _top(bits, 24) / 2**24


def _top(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)) & (2**count - 1)
