"""Activations and gradients in 8 bits, for parallel.compress."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The values that share a scale. Groups are small because a few channels are 1,000 times the rest.
_GROUP = 32
_SCALE = torch.bfloat16


def room_for(like: Tensor, device: torch.device) -> Tensor:
    groups = len(like) * -(-like.shape[1:].numel() // _GROUP)
    return torch.empty(groups * (_SCALE.itemsize + _GROUP), dtype=torch.uint8, device=device)


def encode(tensor: Tensor) -> Tensor:
    """The scales, and then the values, as bytes. A value that is not finite makes its group's scale so."""
    rows = tensor.reshape(len(tensor), -1).float()
    groups = F.pad(rows, (0, -rows.shape[1] % _GROUP)).reshape(-1, _GROUP)
    scales = (groups.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(_SCALE).tiny).to(_SCALE)
    codes = (groups / scales).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([scales.flatten().view(torch.uint8), codes.flatten().view(torch.uint8)])


def decode(octets: Tensor, into: Tensor) -> None:
    split = len(octets) // (_SCALE.itemsize + _GROUP) * _SCALE.itemsize
    scales, codes = octets[:split].view(_SCALE), octets[split:].view(torch.int8)
    rows = (codes.view(-1, _GROUP).float() * scales[:, None]).view(len(into), -1)
    into.copy_(rows[:, : into.shape[1:].numel()].reshape(into.shape))
