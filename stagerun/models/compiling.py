"""torch.compile for a stage's layers.

Only full packs use the graphs, and no graph depends on the documents' lengths. So a layer is compiled once,
and a resumed run gets the same kernels. Generation has one graph for batches of any length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from stagerun.models.kernels.inference.panels import PanelLinear

# Compiling pays from this many FLOPs for a rank: about ten minutes on a CPU thread, or five on a GPU.
_WORTH_A_THREAD, _WORTH_A_GPU = 1e14, 1e17
# Decoding is bound by memory bandwidth, and reaches about this share of training's FLOP/s.
_DECODING_RATE = 0.1
BACKEND = "inductor"
_OPTIONS: dict[str, Any] = {
    # Zero-bubble schedules hold on to a graph's buffers, for the weights' gradients.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # Dropout samples the same masks as it does uncompiled.
    "fallback_random": True,
}


def pays(flops: float, device: torch.device, generates: bool = False) -> bool:
    if device.type == "cuda":
        return flops >= _WORTH_A_GPU * (_DECODING_RATE if generates else 1)
    return flops >= _WORTH_A_THREAD * torch.get_num_threads()


def loops_over_experts(model: nn.Module) -> bool:
    """Whether experts run in a Python loop, whose shapes change with every pack."""
    for module in model.modules():
        # Our own expert and panel kernels are never traced.
        if isinstance(module, nn.Conv1d | PanelLinear) or getattr(module, "reads_packed_weights", False):
            continue
        if any(weight.ndim > 2 for weight in module.parameters(recurse=False)):
            standard = hasattr(module, "has_gate")
            if not standard or vars(module)["config"]._experts_implementation == "eager":
                return True
    return False


def why_it_cannot(device: torch.device) -> str | None:
    """A machine may lack a C++ compiler, Python's headers or Triton."""
    try:
        compiled(_trial)(torch.ones(64, device=device))
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None


def compiled(layer: nn.Module | Callable[..., Any]) -> Callable[..., Any]:
    torch._functorch.config.donated_buffer = False
    # A layer that torch cannot trace runs as it is.
    torch._dynamo.config.suppress_errors = layer is not _trial
    options = _OPTIONS if BACKEND == "inductor" else None
    return torch.compile(layer, backend=BACKEND, dynamic=False, options=options)


def takes_any_length(tokens: int, *arguments: Any) -> bool:
    """Marks the token axes as dynamic. False for a single token, which would need its own graph."""
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, torch.Tensor) and tensor.shape[:2] == (1, tokens):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return tokens > 1


def _trial(values: torch.Tensor) -> torch.Tensor:
    return values.exp() + 1
