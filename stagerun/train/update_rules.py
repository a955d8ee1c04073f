"""What each optimizer keeps for a weight, and how it updates it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from stagerun.common.errors import JobError
from stagerun.spec.job import Train
from stagerun.spec.lists import numbers

_MOMENTS = ("exp_avg", "exp_avg_sq")
# So many values share a scale in bitsandbytes' kernels.
_BLOCK = 256
_CPU_VALUES, _GPU_VALUES = 2**20, 2**25


class Slot(NamedTuple):
    """A weight, or some of its rows. Each part of its state has those rows too, or is one number."""

    master: Tensor
    gradient: Tensor
    state: dict[str, Tensor]
    parameter: Tensor
    """The whole of which those may be a shard."""


class Rule:
    takes_pieces = True
    """Whether a weight may be updated some rows at a time."""

    def state_like(self, master: Tensor) -> dict[str, Tensor]:
        """On the meta device. It starts at zero."""
        raise NotImplementedError

    def update(self, slots: Sequence[Slot], lr: float, decay: float) -> None:
        raise NotImplementedError


class Sgd(Rule):
    def __init__(self, keys: Train) -> None:
        self._momentum = keys.momentum or 0.0

    def state_like(self, master: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.empty_like(master, device="meta")} if self._momentum else {}

    def update(self, slots: Sequence[Slot], lr: float, decay: float) -> None:
        masters, gradients = [it.master for it in slots], [it.gradient for it in slots]
        buffers = [it.state.get("momentum_buffer") for it in slots]
        plain: dict[str, Any] = {"dampening": 0, "nesterov": False, "maximize": False}
        sgd(
            masters,
            gradients,
            buffers,
            fused=True,
            lr=lr,
            weight_decay=decay,
            momentum=self._momentum,
            **plain,
        )


class AdamW(Rule):
    def __init__(self, keys: Train) -> None:
        self._betas, self._epsilon = numbers(keys.betas), keys.epsilon

    def state_like(self, master: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.empty_like(master, device="meta") for name in _MOMENTS}
        return {"step": torch.empty((), device="meta"), **moments}

    def update(self, slots: Sequence[Slot], lr: float, decay: float) -> None:
        first, second, steps = ([it.state[name] for it in slots] for name in (*_MOMENTS, "step"))
        adamw(
            [it.master for it in slots],
            [it.gradient for it in slots],
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self._epsilon,
            maximize=False,
        )


class AdamW8bit(AdamW):
    """bitsandbytes' blocks would run on from row to row, and so differ between shards. Here rows are padded.

    A weight whose rows are shorter than a block keeps fp32 moments.
    """

    def __init__(self, keys: Train, device: torch.device) -> None:
        super().__init__(keys)
        self._kernels = kernels_for_8_bits()
        self._tables = [self._kernels.create_dynamic_map(signed=it).to(device) for it in (True, False)]

    def state_like(self, master: Tensor) -> dict[str, Tensor]:
        width = master.shape[1:].numel()
        if width < _BLOCK:
            return super().state_like(master)
        blocks, state = -(-width // _BLOCK), {"step": torch.empty((), device="meta")}
        for name in _MOMENTS:
            state[f"{name}_codes"] = torch.empty(
                len(master), blocks * _BLOCK, dtype=torch.uint8, device="meta"
            )
            state[f"{name}_scales"] = torch.empty(len(master), blocks, device="meta")
        return state

    def update(self, slots: Sequence[Slot], lr: float, decay: float) -> None:
        super().update([it for it in slots if "exp_avg" in it.state], lr, decay)
        slots = [it for it in slots if "exp_avg" not in it.state]
        steps = torch.stack([it.state["step"].add_(1) for it in slots]).tolist() if slots else []
        for (master, gradient, state, _), step in zip(slots, steps, strict=True):
            codes, scales = ([state[f"{name}_{part}"] for name in _MOMENTS] for part in ("codes", "scales"))
            width, padded = master.shape[1:].numel(), codes[0].shape[1]
            count = max(1, (_CPU_VALUES if master.is_cpu else _GPU_VALUES) // padded)
            for start in range(0, len(master), count):
                rows = slice(start, start + count)
                values, slopes = (
                    F.pad(it[rows].flatten(1), (0, padded - width)).contiguous() for it in (master, gradient)
                )
                self._kernels.optimizer_update_8bit_blockwise(
                    "adam",
                    slopes,
                    values,
                    *(it[rows] for it in codes),
                    *self._betas,
                    0.0,
                    0.0,
                    self._epsilon,
                    int(step),
                    lr,
                    *self._tables,
                    *(it[rows].flatten() for it in scales),
                    weight_decay=decay,
                )
                master[rows] = values[:, :width].reshape(master[rows].shape)


def kernels_for_8_bits() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise JobError(
            "train.optimizer=adamw_8bit needs bitsandbytes. Install it with `pip install bitsandbytes`."
        ) from None
    return functional


def rule_for(keys: Train, device: torch.device) -> Rule:
    """With Muon, it is for the weights that Muon leaves."""
    if keys.optimizer == "adamw_8bit":
        return AdamW8bit(keys, device)
    return Sgd(keys) if keys.optimizer == "sgd" else AdamW(keys)
