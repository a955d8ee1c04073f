"""Runs stacked experts whose weights are packed or adapted, without building a layer's whole weights.

It follows transformers' interface for experts: a module has `gate_up_proj` or `up_proj`, and `down_proj`,
and is called with the tokens, each token's experts, and their weights.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.kernels.grouped import grouped_matmul
from stagerun.models.quantization import matmul

# Llama 4's experts predate that interface. families/llama4.py adapts them to it.
_LLAMA_4 = "Llama4TextExperts"


def weights_of(module: nn.Module) -> list[str]:
    """The names of its stacked weights, if it is a module of experts that we can run."""
    if hasattr(module, "has_gate"):
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return ["gate_up_proj", "down_proj"] if type(module).__name__ == _LLAMA_4 else []


def is_input_by_output(module: nn.Module) -> bool:
    return getattr(module, "is_transposed", False) or type(module).__name__ == _LLAMA_4


def take_over(module: Any) -> None:
    if not getattr(module, "reads_packed_weights", False):
        module.__class__ = _routed(module.__class__)


def unsorted(rows: Tensor, order: Tensor) -> Tensor:
    """Undoes `rows[order]`. `index_copy_` would keep the rows for the backward pass."""
    return torch.empty_like(rows).index_put_((order,), rows)


@functools.cache
def _routed(kind: type) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward, "reads_packed_weights": True})


@torch.compiler.disable
def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(module.num_experts, device=experts.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = hidden_states[order // top_k_index.shape[1]]
    weights = top_k_weights.flatten()[order, None]
    weighs_inputs = type(module).__name__ == _LLAMA_4
    rows, run = rows * weights if weighs_inputs else rows, functools.partial(_through_experts, module)
    share = getattr(module, "share", None)
    outputs = share.dispatch(rows, ends, run) if share else run(rows, experts, ends)
    if not weighs_inputs:
        outputs = outputs * weights
    return unsorted(outputs, order).unflatten(0, top_k_index.shape).sum(1).to(hidden_states.dtype)


def _through_experts(module: Any, rows: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
    """`rows` are sorted by expert. `experts` has each one's, among those that the module holds."""
    # Unpacking only the experts that have tokens is worth one wait for the GPU.
    counts = functools.cache(lambda: ends.diff(prepend=ends.new_zeros(1)).tolist())

    def project(rows: Tensor, leaf: str) -> Tensor:
        flips = is_input_by_output(module)
        if leaf in getattr(module, "held", ()):
            output = matmul.grouped_linear(rows, lambda: module.packed(leaf).transposed(flips), ends, counts)
        else:
            weights = getattr(module, leaf)
            output = grouped_matmul(rows, weights if flips else weights.mT, ends)
        if leaf in getattr(module, "adapters", ()):
            output = output + module.adapters[leaf](rows, ends)
        return output + getattr(module, f"{leaf}_bias")[experts] if module.has_bias else output

    up, down = weights_of(module)
    inner = project(rows, up)
    outputs = project(module._apply_gate(inner) if module.has_gate else module.act_fn(inner), down)
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, experts)
    return outputs
