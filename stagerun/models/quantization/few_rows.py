"""Products of a few rows with a packed weight, as in generation. No unpacked weight reaches memory."""

import array
from typing import Any

import torch
from torch import Tensor

from stagerun.models.kernels.inference import native
from stagerun.models.quantization import on_gpu
from stagerun.models.quantization.packed import BITSANDBYTES_CODES, PackedWeight, part_table, value_table

# The most rows for each matrix. With more, unpacking is cheap in comparison, and torch's matmul wins.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 64, 256
_PARTS = {"values", "scales", "zeros", "scale_divisors"}


def applies(input: Tensor, weight: PackedWeight, rows: int) -> bool:
    encoding, parts = weight.encoding, weight.parts
    if torch.is_grad_enabled() or not rows or encoding.transposed or encoding.code in ("plain", "uint2"):
        return False
    if not parts.keys() <= _PARTS or encoding.columns % 16 or encoding.group % 8:
        return False
    matrices = weight.values.shape[:-2].numel()
    if input.is_cpu:
        return rows <= _MOST_ON_A_CPU * matrices and native.library() is not None
    return input.is_cuda and on_gpu.multiplies(weight, input.dtype) and rows <= _MOST_ON_A_GPU * matrices


def multiply(input: Tensor, weight: PackedWeight, ends: Tensor | None = None) -> Tensor:
    """For a stack, `ends` has where each matrix's rows of the input end, as int32."""
    rows = input.reshape(-1, weight.encoding.columns).contiguous()
    output = (_through_c if input.is_cpu else on_gpu.multiply)(rows, weight, ends)
    return output.view(*input.shape[:-1], -1)


def _through_c(input: Tensor, weight: PackedWeight, ends: Tensor | None) -> Tensor:
    encoding, (outputs, row_bytes) = weight.encoding, weight.values.shape[-2:]
    parts = {name: part.contiguous() for name, part in weight.parts.items()}
    ends = torch.tensor([len(input)], dtype=torch.int32) if ends is None else ends
    wide, output = input.float(), torch.empty(len(input), outputs, dtype=torch.float32)
    call = array.array(
        "q", [parts["values"].data_ptr(), value_table(encoding.code, input.device).data_ptr(), 1]
    )
    for name in ("scales", "zeros", "scale_divisors"):
        if (part := parts.get(name)) is None:
            call.extend([0, 0, 0])
        elif part.itemsize <= 2:
            table = part_table(part.dtype, name == "scales", input.device)
            call.extend([part.data_ptr(), table.data_ptr(), part.itemsize])
        else:
            parts[name] = part.float()
            call.extend([parts[name].data_ptr(), 0, 4])
    call.extend([wide.data_ptr(), ends.data_ptr(), output.data_ptr(), len(ends), outputs, encoding.columns])
    first_on_top = encoding.code in BITSANDBYTES_CODES
    call.extend([row_bytes, encoding.group, encoding.bits, first_on_top, encoding.zero])
    call.extend([encoding.rounding == torch.float16, torch.bfloat16 in (encoding.rounding, input.dtype)])
    call.append(torch.get_num_threads())
    library: Any = native.library()
    library.packed_linear(call.buffer_info()[0])
    return output.to(input.dtype)
