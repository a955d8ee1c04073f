"""bitsandbytes' 4 bits: its saved checkpoints, and the NF4 that `model.quantize` makes while loading."""

import functools
import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.models.quantization.packed import Encoding, PackedWeight, bitsandbytes_kernels
from stagerun.models.quantization.settings import BITSANDBYTES_BLOCK, Quantization
from stagerun.models.quantization.stored import StoredWeight, Tensors, require_matrices, stacked, take

# This many values fit a core's cache, and memory that the allocator reuses.
_CPU_VALUES = 2**15
_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")

# On CPUs with bf16 units, importing bitsandbytes warns that it lacks a kernel, which we never call. peft
# imports it for any adapter, quantized or not.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in record.getMessage()
)


def take_weights(model: str, tensors: Tensors, _: Quantization) -> dict[str, StoredWeight]:
    weights = {}
    for key in [key for key in tensors if _STATE in key]:
        name = key.partition(_STATE)[0]
        state = {part: tensors.pop(it) for part in _PARTS if (it := f"{name}.{part}") in tensors}
        state[key.removeprefix(f"{name}.")] = tensors.pop(key)
        read = functools.partial(_read, take(tensors, name, model), state)
        weights[name] = StoredWeight(f"{name} of {model}", read, True, read)
    return weights


def to_nf4(weight: Tensor, device: torch.device) -> PackedWeight:
    """`weight` is output by input, or a stack of such."""
    if weight.ndim > 2:
        return stacked((to_nf4(matrix, device) for matrix in weight), len(weight))
    if device.type == "cpu" and not weight.shape[1] % BITSANDBYTES_BLOCK:
        return _to_nf4_on_cpu(weight.detach())
    plain = weight.detach().to(device, torch.float32).contiguous()
    values, state = bitsandbytes_kernels().quantize_4bit(
        plain, blocksize=BITSANDBYTES_BLOCK, quant_type="nf4"
    )
    return _by_row(values, state.absmax, state)


def _to_nf4_on_cpu(weight: Tensor) -> PackedWeight:
    """The same bytes as bitsandbytes gives, ten times as fast and without copies of the matrix."""
    (rows, columns), numbers = weight.shape, bitsandbytes_kernels().get_4bit_type("nf4", "cpu")
    midpoints = ((numbers[:-1] + numbers[1:]) / 2).numpy()
    values = torch.empty(rows, columns // 2, dtype=torch.uint8)
    scales = torch.empty(rows, columns // BITSANDBYTES_BLOCK)
    count = max(1, _CPU_VALUES // columns)
    for some, own_values, own_scales in zip(
        *(it.split(count) for it in (weight, values, scales)), strict=True
    ):
        blocks = some.float().reshape(-1, BITSANDBYTES_BLOCK)
        largest = blocks.abs().amax(1, keepdim=True)
        scaled = (blocks * (1.0 / largest.clamp(min=1e-38))).numpy()
        codes = np.zeros(scaled.shape, np.uint8)
        for midpoint in midpoints:
            codes += (scaled > midpoint).view(np.uint8)
        own_values.copy_(torch.from_numpy(codes[:, ::2] << 4 | codes[:, 1::2]).view(own_values.shape))
        own_scales.copy_(largest.view(own_scales.shape))
    return PackedWeight(Encoding("nf4", columns, BITSANDBYTES_BLOCK), {"values": values, "scales": scales})


def _read(
    stored_values: Any, stored_state: dict[str, Any], matrices: slice | None = None, count: int = 0
) -> PackedWeight:
    kernels = bitsandbytes_kernels()
    state = kernels.QuantState.from_dict({name: part[...] for name, part in stored_state.items()}, "cpu")
    scales = state.absmax
    if state.nested:
        scales = kernels.dequantize_blockwise(scales, state.state2) + state.offset
    if matrices:
        require_matrices(state.shape[0], count)
        if math.prod(state.shape[1:]) % state.blocksize:
            # Its blocks span two matrices.
            some = _read(stored_values, stored_state).matrices(matrices)
            return replace(some, parts={name: part.clone() for name, part in some.parts.items()})
        rows = stored_values.shape[0] // count
        stored_values = replace(stored_values, rows=range(matrices.start * rows, matrices.stop * rows))
        scales = scales.view(count, -1)[matrices]
        state.shape = torch.Size([len(scales), *state.shape[1:]])
    return _by_row(stored_values[...].view(torch.uint8), scales.float().flatten(), state)


def _by_row(values: Tensor, scales: Tensor, state: Any) -> PackedWeight:
    """bitsandbytes' blocks can span two rows. This splits them into smaller groups that do not."""
    *rows, columns = state.shape
    count, group = math.prod(state.shape), math.gcd(columns, state.blocksize)
    scales = scales.repeat_interleave(state.blocksize // group)[: count // group].reshape(*rows, -1)
    if columns % 2:
        halves = torch.stack([values >> 4, values & 15], -1).flatten()[:count]
        halves = F.pad(halves.reshape(*rows, columns), (0, 1))
        values = halves[..., ::2] << 4 | halves[..., 1::2]
    encoding = Encoding(state.quant_type, columns, group, rounding=state.dtype)
    return PackedWeight(encoding, {"values": values.reshape(*rows, -1), "scales": scales})
