"""NVIDIA's cards by name, for planning on a machine that lacks them."""

import re
from typing import NamedTuple

from stagerun.common.errors import JobError
from stagerun.planner.cluster import GB, PCIE_RATE, Device

# The share of its peak rates that a card is taken to keep up, and of its memory that is usable.
_SUSTAINED, _USABLE = 0.65, 0.97
_MOST_OF_A_KIND = 4096


class Card(NamedTuple):
    gigabytes: float
    tflops: float
    """Dense bf16 with fp32 sums, from NVIDIA's data sheets. For a card without bf16, fp32."""
    has_bf16: bool = True
    nvlink: float = 0
    """GB/s each way, for the cards that usually come on a board with NVLink switches."""


# A card with error correction in GDDR memory has a sixteenth less than its label says.
CARDS = {
    "T4": Card(15, 8.1, has_bf16=False),
    "V100": Card(32, 15.7, has_bf16=False),
    "V100-16GB": Card(16, 15.7, has_bf16=False),
    "3060": Card(12, 25),
    "3070": Card(8, 41),
    "3080": Card(10, 60),
    "3090": Card(24, 71),
    "3090Ti": Card(24, 80),
    "4060Ti": Card(16, 44),
    "4070": Card(12, 58),
    "4080": Card(16, 97),
    "4090": Card(24, 165),
    "5070": Card(12, 62),
    "5080": Card(16, 113),
    "5090": Card(32, 210),
    "A10": Card(22.5, 125),
    "A10G": Card(22.5, 70),
    "A40": Card(45, 150),
    "A6000": Card(48, 155),
    "L4": Card(22.5, 121),
    "L40S": Card(45, 362),
    "A100": Card(80, 312, nvlink=300),
    "A100-40GB": Card(40, 312),
    "H100": Card(80, 989, nvlink=450),
    "H100-PCIe": Card(80, 756),
    "H200": Card(141, 989, nvlink=450),
    "B200": Card(180, 2250, nvlink=900),
}


def named_cards(text: str) -> list[str]:
    """The name of each card in a list such as 2x4090,1x3090."""
    known = {_plain(name): name for name in CARDS}
    # The larger size is the one that the bare name stands for.
    known |= {_plain(f"{name}-{card.gigabytes:.0f}GB"): name for name, card in CARDS.items()}
    names = []
    for item in filter(str.strip, re.split("[,+]", text)):
        counted = re.fullmatch(r"\s*(\d+)\s*[xX*]\s*(.+)", item)
        count, word = (int(counted[1]), counted[2]) if counted else (1, item)
        if _plain(word) not in known:
            raise JobError(
                f"--gpus: {word.strip()!r} is not one of {', '.join(CARDS)}. "
                "For others, leave --gpus out and set device=cuda, parallel.memory_gb and parallel.tflops."
            )
        if not 1 <= count <= _MOST_OF_A_KIND:
            raise JobError(f"--gpus: the count in {item.strip()!r} must be from 1 to {_MOST_OF_A_KIND:,}.")
        names += [known[_plain(word)]] * count
    if not names:
        raise JobError("--gpus names no card. Write it like 2x4090,1x3090.")
    return names


def device_of(name: str, node: int) -> Device:
    card = CARDS[name]
    flops, peer_rate = card.tflops * 1e12 * _SUSTAINED, card.nvlink * 1e9 * _SUSTAINED or PCIE_RATE
    return Device(name, True, node, card.gigabytes * GB * _USABLE, flops=flops, peer_rate=peer_rate)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|tesla|[\s_-]", "", name.lower())
