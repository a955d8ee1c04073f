"""Random numbers that depend on what they are for, and not on the rank that draws them."""

import hashlib

import torch


def seed_by(device: torch.device, *purpose: int | str) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest(), "little")
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    generator.manual_seed(seed)
