"""One product for all the experts of a layer, each with its own rows of the input."""

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8
"""torch's kernel wants both sides of a matrix to be multiples of this."""
# Up to so many rows, a matrix takes about as long to read as to multiply by them all.
_FEW_ROWS, _MOST_PRODUCT_VALUES = 256, 2**27


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has one kernel for it. Elsewhere it waits for the GPU, and loops over the matrices."""
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16:
        return False
    # Hopper and the data centre's Blackwell, but not the RTX 50 series.
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def grouped_matmul(input: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is matrices by inputs by outputs. `ends` has where each one's rows end, as int32."""
    aligned = not any(side % ALIGNMENT for side in weights.shape[1:])
    few = len(input) <= min(_FEW_ROWS, _MOST_PRODUCT_VALUES // (len(weights) * weights.shape[2]))
    if few and not (
        input.is_cpu or torch.is_grad_enabled() or (aligned and is_native(input.device, input.dtype))
    ):
        # Every matrix multiplies every row, so the host need not know `ends`, and a CUDA graph can hold it.
        rows = torch.arange(len(input), dtype=ends.dtype, device=input.device)
        products = torch.bmm(input.expand(len(weights), -1, -1), weights)
        return products[torch.searchsorted(ends, rows, right=True), rows.long()]
    # torch's loop is quicker than the one below.
    if aligned and (
        input.is_cpu or (input.is_cuda and torch.cuda.get_device_capability(input.device)[0] >= 8)
    ):
        return F.grouped_mm(input, weights, offs=ends)
    parts = input.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, weights.unbind(), strict=True)])
