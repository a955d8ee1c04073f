"""Moves a microbatch's integers to the device without making the host wait for it."""

from typing import Any

import torch
from torch import Tensor


def integers_on(device: torch.device, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    # A copy from ordinary memory would first wait for all the work that is queued.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
