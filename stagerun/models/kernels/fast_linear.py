"""The one class that takes the place of nn.Linear. Each call picks the quickest way that applies."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagerun.models.kernels import onednn_linear, weight_gradients
from stagerun.models.kernels.inference import swapped_linear


class FastLinear(nn.Linear):
    gradient_sum: Tensor | None = None
    """If set, the backward pass adds the weight's gradient to it, and autograd never sees the weight."""
    generates = False
    """Set while a model that is being trained generates, with no gradients."""

    def forward(self, input: Tensor) -> Tensor:
        total = self.gradient_sum
        if total is not None and input.ndim >= 2 and torch.is_grad_enabled() and input.requires_grad:
            output = weight_gradients.linear(input, self.weight, total)
        elif self.generates and swapped_linear.gains(input, self.weight):
            output = swapped_linear.linear(input, self.weight)
        elif onednn_linear.gains(self.weight):
            output = onednn_linear.linear(input, self.weight)
        else:
            return F.linear(input, self.weight, self.bias)
        return output if self.bias is None else output + self.bias


def use_fast_linears(model: nn.Module) -> None:
    """Replaces each exact nn.Linear. A subclass, such as a quantized layer, keeps its own forward."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear


def add_gradients_to(model: nn.Module, totals: dict[Tensor, Tensor]) -> None:
    """`totals` has the sum for each weight that trains, which must still be zero."""
    for module in model.modules():
        if isinstance(module, FastLinear) and module.weight in totals:
            # `data` has its own version counter, so autograd does not mind that the sum changes.
            module.gradient_sum = totals[module.weight].data
            weight_gradients.try_fusing(module.gradient_sum, module.weight.dtype)


def set_generating(model: nn.Module, generates: bool) -> None:
    for module in model.modules():
        if isinstance(module, FastLinear):
            module.generates = generates


def lay_out_for_inference(model: nn.Module, embedding: nn.Module | None) -> None:
    """Stores weights transposed, which MKL multiplies a few rows by about a fifth faster."""
    table = getattr(embedding, "weight", None)
    for module in model.modules():
        weight = module.weight if isinstance(module, FastLinear) else None
        if isinstance(weight, nn.Parameter) and weight.dtype == torch.float32 and weight is not table:
            weight.data = weight.data.T.contiguous().T
