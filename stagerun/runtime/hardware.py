"""What this machine is good at, and how much of its memory a rank uses."""

import ctypes
import os
import platform
import resource
import sys

import torch

from stagerun.common.environment import NO_MALLOC_CACHE, TUNABLES

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP_EVERYTHING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
_RETURN_ONLY_THE_LARGEST = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: -1}
# A quantized weight is unpacked in blocks of 4 MB, whose page faults would take as long as their matmuls.
_KEEP_UNPACKED_BLOCKS = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 7 * 2**20, _M_TRIM_THRESHOLD: 2**25}
_RETURN_NEARLY_ALL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**18, _M_TRIM_THRESHOLD: 2**18}

# Dense bf16, from NVIDIA's data sheets. The first name that a GPU's contains counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for model, peak in _PEAK_TFLOPS.items() if model in name and "MIG" not in name), None)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if platform.machine() == "x86_64":
        # On x86, oneDNN also says yes where it merely emulates bf16.
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def return_freed_memory() -> None:
    """Makes glibc return freed memory, for loading and exporting, whose buffers are not needed again."""
    _tune_allocator(_RETURN_NEARLY_ALL)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory(saves_memory: bool, is_tight: bool, unpacks: bool) -> None:
    """Left alone, glibc returns some large tensors to the kernel, and every step pays their page faults.

    Keeping them all is fastest. But the short-lived buffers of FSDP and recomputation, which `saves_memory`
    stands for, would fragment the heap by more than those save, unless glibc's caches are off.
    A rank whose memory is tight gives back all that it can, at a cost in speed.
    """
    caches_are_off = NO_MALLOC_CACHE in os.environ.get(TUNABLES, "")
    if is_tight:
        _tune_allocator(_KEEP_UNPACKED_BLOCKS if unpacks and caches_are_off else _RETURN_NEARLY_ALL)
    elif saves_memory:
        _tune_allocator(_RETURN_ONLY_THE_LARGEST if caches_are_off else _RETURN_NEARLY_ALL)
    else:
        _tune_allocator(_KEEP_EVERYTHING)


def _tune_allocator(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


def avoid_cudnn_attention() -> None:
    """torch prefers cuDNN on recent GPUs, but it plans anew for each shape, and our shapes vary."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def peak_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
