"""A few rows times an fp32 weight as training keeps it, on a CPU, for generating between two updates.

Such a weight changes at every step, so it cannot be laid out once as in panels.py. The rows are instead.
"""

from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.kernels.inference import native

_ROWS = range(4, 65)
_LEAST_WEIGHTS = 2**16


def gains(input: Tensor, weight: Tensor) -> bool:
    """Whether it is faster here. FSDP's gathered weights qualify, since they are plain parameters."""
    return (
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == input.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and weight.is_contiguous()
        and input.shape[-1] == weight.shape[1]
        and input.shape[:-1].numel() in _ROWS
        and native.library() is not None
    )


def linear(input: Tensor, weight: Tensor) -> Tensor:
    library: Any = native.library()
    rows, (outputs, inputs), width = input.shape[:-1].numel(), weight.shape, library.panel_width()
    input, output = input.contiguous(), input.new_empty(*input.shape[:-1], outputs)
    panels = input.new_empty(-(-rows // width), inputs, width)
    pointers = (it.data_ptr() for it in (input, weight, output, panels))
    library.swapped_linear(*pointers, rows, inputs, outputs, torch.get_num_threads())
    return output
