"""Puts off the weight gradients of linear layers, for the schedules that fill idle time with them.

torch can split a backward pass by itself, but does so by walking the autograd graph for each parameter of
each microbatch. Linear layers are nearly all of that work, and need no walk.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Deferred:
    def __init__(self) -> None:
        self.waiting: list[tuple[Tensor, Tensor, Tensor]] = []

    def attach(self, model: nn.Module) -> None:
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.requires_grad:
                vars(module)["forward"] = functools.partial(self._forward, module)

    def take(self) -> Callable[[], None]:
        """The work that the last backward pass left."""
        waiting, self.waiting = self.waiting, []

        @torch.no_grad()
        def finish() -> None:
            while waiting:
                weight, input, gradient = waiting.pop()
                left, right = gradient.flatten(0, -2).T, input.flatten(0, -2)
                if weight.grad is None:
                    weight.grad = (left @ right).float()
                elif weight.dtype == torch.float32:
                    weight.grad.addmm_(left, right)
                else:
                    weight.grad += left @ right

        return finish

    def _forward(self, module: nn.Linear, input: Tensor) -> Tensor:
        if input.ndim < 2 or not torch.is_grad_enabled():
            return F.linear(input, module.weight, module.bias)
        output = _Product.apply(input, module.weight, self)
        return output if module.bias is None else output + module.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, deferred: Deferred) -> Tensor:
        ctx.save_for_backward(input)
        ctx.weight, ctx.deferred = weight, deferred
        return F.linear(input, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.deferred.waiting.append((ctx.weight, ctx.saved_tensors[0].detach(), gradient))
        return gradient @ ctx.weight if ctx.needs_input_grad[0] else None, None, None
