"""Watches the size of the tensors that some code makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Largest(TorchDispatchMode):
    """The most values in any tensor of this dtype, or of only those with so many axes."""

    def __init__(self, dtype, axes=None):
        super().__init__()
        self.dtype, self.axes, self.values = dtype, axes, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for it in () if operator.is_view else filter(torch.is_tensor, tree_leaves(result)):
            if it.is_cpu and it.dtype == self.dtype and self.axes in (None, it.ndim):
                self.values = max(self.values, it.numel())
        return result
