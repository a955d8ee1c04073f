"""Puts off the weight gradients of linear layers, for the schedules that fill idle time with them.

torch can split a backward pass by itself, but does so by walking the autograd graph for each parameter of
each microbatch, and not in a compiled layer. Linear layers are nearly all of that work, and need no walk.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models import products

# Each weight's address, its input and its output's gradient. A compiled graph can reach no object of ours.
_waiting: list[tuple[int, Tensor, Tensor]] = []


class Deferred:
    def __init__(self) -> None:
        self._weights: list[Tensor] = []

    def attach(self, model: nn.Module) -> None:
        module: Any
        for module in model.modules():
            if type(module) in (nn.Linear, products.Linear) and module.weight.requires_grad:
                module.__class__ = _Deferring
                self._weights.append(module.weight)

    def take(self) -> Callable[[], None]:
        """The work that the last backward pass left."""
        weights = {weight.data_ptr(): weight for weight in self._weights}
        waiting = [(weights[address], input, gradient) for address, input, gradient in _waiting]
        _waiting.clear()

        @torch.no_grad()
        def finish() -> None:
            while waiting:
                weight, input, gradient = waiting.pop()
                left, right = gradient.flatten(0, -2).T, input.flatten(0, -2)
                if weight.grad is None:
                    weight.grad = products.linear(left, right.T).float()
                elif weight.dtype == torch.float32:
                    products.add_product(weight.grad, left, right)
                else:
                    weight.grad += left @ right

        return finish


class _Deferring(products.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim < 2 or not torch.is_grad_enabled() or not input.requires_grad:
            return super().forward(input)
        output = _Product.apply(input, self.weight.detach())
        return output if self.bias is None else output + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return products.linear(input, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.stagerun.deferring_backward(gradient, *ctx.saved_tensors), None


@torch.library.custom_op("stagerun::deferring_backward", mutates_args=())
def _deferring_backward(gradient: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    _waiting.append((weight.data_ptr(), input.detach(), gradient))
    return products.linear(gradient, weight.T).contiguous()


_deferring_backward.register_fake(lambda gradient, input, weight: input.new_empty(input.shape))
