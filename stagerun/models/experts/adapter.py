"""LoRA on a stack of experts, with the matrices that peft has for its `target_parameters`.

peft adds the product of the two to every expert's weight, in each pass. Here the tokens go through them, so
no weight and no gradient of the stack's size is built, and the stack may be quantized.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagerun.models.experts import stacked
from stagerun.models.experts.share import ALL
from stagerun.models.kernels.grouped import ALIGNMENT, grouped_matmul


class ExpertsAdapter(nn.Module):
    def __init__(self, experts: nn.Module, leaf: str, rank: int, scaling: float, dropout: float) -> None:
        super().__init__()
        weight = getattr(experts, leaf)
        # The matrices are for all the experts, as peft stores them, even where the module has only a share.
        share = getattr(experts, "share", ALL)
        self._count, self._scaling, self._dropout = len(weight) * share.size, scaling, dropout
        self._own = share.of(self._count)
        self._input_by_output = stacked.is_input_by_output(experts)
        # peft looks only at this attribute, so for Llama 4 it puts A on the output side.
        self._a_is_left = getattr(experts, "is_transposed", False)
        left, right = weight.shape[1:]
        a_side, b_side = (left, right) if self._a_is_left else (right, left)
        self.lora_A = _named_as_in_peft(torch.empty(self._count * rank, a_side, device=weight.device))
        self.lora_B = _named_as_in_peft(torch.empty(b_side, rank * self._count, device=weight.device))

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        left, right = self._factors()
        first, second = (left, right) if self._input_by_output else (right.mT, left.mT)
        spare = -first.shape[2] % ALIGNMENT
        first, second = F.pad(first, (0, spare)).contiguous(), F.pad(second, (0, 0, 0, spare)).contiguous()
        inner = grouped_matmul(F.dropout(rows, self._dropout, self.training), first, ends)
        return grouped_matmul(inner * self._scaling, second, ends)

    @torch.no_grad()
    def add_to(self, weight: Tensor) -> None:
        weight.baddbmm_(*self._factors(), alpha=self._scaling)

    def _factors(self) -> tuple[Tensor, Tensor]:
        """For each expert, two matrices whose product has the shape of its weight."""
        a = self.lora_A["default"]["weight"].unflatten(0, (self._count, -1))[self._own]
        b = self.lora_B["default"]["weight"].unflatten(1, (-1, self._count)).permute(2, 0, 1)[self._own]
        return (a.mT, b.mT) if self._a_is_left else (b, a)


def attach(experts: Any, leaf: str, rank: int, scaling: float, dropout: float) -> None:
    stacked.take_over(experts)
    if not hasattr(experts, "adapters"):
        experts.adapters = nn.ModuleDict()
    experts.adapters[leaf] = ExpertsAdapter(experts, leaf, rank, scaling, dropout)


def merge(experts: Any, leaf: str, rank: int, scaling: float, a: Tensor, b: Tensor) -> None:
    adapter = ExpertsAdapter(experts, leaf, rank, scaling, 0.0)
    adapter.lora_A, adapter.lora_B = _named_as_in_peft(a), _named_as_in_peft(b)
    adapter.add_to(getattr(experts, leaf))


def _named_as_in_peft(weight: Tensor) -> Any:
    return nn.ModuleDict({"default": nn.ParameterDict({"weight": nn.Parameter(weight)})})
