"""Takes the place of Triton's driver: it compiles for a chosen GPU, notes each launch, and runs nothing."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget


class Card(NamedTuple):
    target: GPUTarget
    shared_kb: int
    """The most shared memory that one program can have."""


CARDS = {
    "sm_75": Card(GPUTarget("cuda", 75, 32), 64),
    "sm_80": Card(GPUTarget("cuda", 80, 32), 163),
    "sm_89": Card(GPUTarget("cuda", 89, 32), 99),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 227),
    "gfx90a": Card(GPUTarget("hip", "gfx90a", 64), 64),
}


class Launch(NamedTuple):
    kernel: str
    """The hash of its specialisation."""
    name: str
    grid: tuple[int, int, int]
    arguments: dict


class Binary(NamedTuple):
    shared_bytes: int
    spilled_bytes: int
    """For each thread."""
    assembly: str


class StandInDriver:
    def __init__(self):
        self.card, self.utils, self.launches, self.binaries = None, self, [], {}

    def get_current_device(self):
        return self.card

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return CARDS[self.card].target

    def get_device_properties(self, device):
        return {"max_shared_mem": CARDS[device].shared_kb * 1024}

    def load_binary(self, name, binary, shared, device):
        return binary, name, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        names = source.fn.arg_names

        def launch(*args):
            arguments = dict(zip(names, args[-len(names) :], strict=True))
            self.launches.append(Launch(metadata.hash, metadata.name, args[:3], arguments))

        return launch

    def note_binary(self, src, metadata, metadata_group, **_):
        """For `triton.knobs.compilation.listener`."""
        files = {name.rpartition(".")[2]: path for name, path in metadata_group.items()}
        assembly = Path(files.get("ptx") or files["amdgcn"]).read_text()
        if "cubin" in files:
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", files["cubin"]]
            spilled = re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))
        else:
            spilled = re.search(r"\.private_segment_fixed_size: *(\d+)", assembly)
        self.binaries[metadata["hash"]] = Binary(metadata["shared"], int(spilled[1]), assembly)
