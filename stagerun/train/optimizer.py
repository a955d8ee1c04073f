"""The update of one stage's weights, and its learning rate."""

import math
from collections.abc import Container, Iterable, Iterator

import torch
from torch import Tensor

from stagerun.models.cut.rank_model import RankModel
from stagerun.models.side_loss import SideLoss
from stagerun.parallel.host_memory import Arriving, Copier, room_on_host
from stagerun.parallel.sharding import placed_like
from stagerun.spec.job import Train
from stagerun.train.update_rules import Slot, rule_for

_WSD_DECAY_SHARE = 0.2
# Offloaded weights are updated so many at a time.
_VALUES_AT_ONCE = 2**23


def learning_rate(train: Train, step: int, total: int, side_losses: Iterable[SideLoss] = ()) -> float:
    """`step` counts from 1. Neither the first step nor the last is wasted on a rate of zero."""
    for side in side_losses:
        if step <= side.warmup_steps:
            return side.warmup_lr
        step, total = step - side.warmup_steps, total - side.warmup_steps
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (total - train.warmup_steps)
    shares = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / _WSD_DECAY_SHARE),
    }
    return train.lr * shares[train.lr_schedule]


class Optimizer:
    """Offloaded state still gets its update on the device, a piece at a time, so the result is the same."""

    def __init__(self, rank_model: RankModel, train: Train, offloads: bool = False) -> None:
        self.trained = trained = rank_model.trained
        self._clip, self._device = train.clip, rank_model.device
        self._rule = rule_for(train.optimizer, self._device)
        self._copier = Copier(self._device) if offloads else None
        unused = tuple(rank_model.unused)
        self._decay = {
            name: train.weight_decay if master.ndim > 1 and not name.startswith(unused) else 0.0
            for name, (_, master) in trained.items()
        }
        self._state = {
            name: {part: self._zeros(like) for part, like in self._rule.state_like(master).items()}
            for name, (_, master) in trained.items()
        }

    def state(self, names: Container[str]) -> dict[str, Tensor]:
        """The optimizer's own tensors for these parameters."""
        return {
            f"{name}/{part}": placed_like(parameter, tensor)
            for name, (parameter, _) in self.trained.items()
            if name in names
            for part, tensor in self._state[name].items()
        }

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], norm: float, lr: float) -> None:
        """A weight with no gradient here is left alone, by weight decay too."""
        if gradients and self._clip and norm > self._clip:
            torch._foreach_mul_(list(gradients.values()), self._clip / (norm + 1e-6))
        if self._copier:
            return self._step_in_pieces(self._copier, gradients, lr)
        for decay in set(self._decay.values()):
            names = [name for name in gradients if self._decay[name] == decay]
            slots = [Slot(self.trained[name].master, gradients[name], self._state[name]) for name in names]
            self._rule.update(slots, lr, decay)
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Gives the model the masters' values, where it has copies."""
        for parameter, master in self.trained.values():
            if parameter.dtype != master.dtype:
                parameter.copy_(master)

    def _zeros(self, like: Tensor) -> Tensor:
        if self._copier:
            return room_on_host(like.contiguous(), self._device).zero_()
        return torch.zeros_like(like, device=self._device)

    def _step_in_pieces(self, copier: Copier, gradients: dict[str, Tensor], lr: float) -> None:
        def fetch(name: str, rows: slice) -> Arriving:
            return copier.fetch(self._held(name, rows), torch.contiguous_format)

        pieces = list(self._pieces(gradients))
        coming = [fetch(*pieces[0])] if pieces else []
        for number, (name, rows) in enumerate(pieces):
            coming += [fetch(*piece) for piece in pieces[number + 1 : number + 2]]
            values = coming.pop(0).get()
            state = dict(zip(self._state[name], values[1:], strict=True))
            gradient = _rows(gradients[name], rows).contiguous()
            self._rule.update([Slot(values[0], gradient, state)], lr, self._decay[name])
            parameter, master = self.trained[name]
            if parameter.dtype != master.dtype:
                _rows(parameter, rows).copy_(values[0])
            has_more = rows.stop < _row_count(master)
            # Every piece counts the step, and only the last one's count is kept.
            kept = [
                it for it in zip(values, self._held(name, rows), strict=True) if it[0].ndim or not has_more
            ]
            copier.store(*zip(*kept, strict=True))
        copier.finish()

    def _pieces(self, names: Iterable[str]) -> Iterator[tuple[str, slice]]:
        for name in names:
            master = self.trained[name].master
            count = max(1, _VALUES_AT_ONCE // max(1, master.shape[1:].numel()))
            yield from ((name, slice(start, start + count)) for start in range(0, _row_count(master), count))

    def _held(self, name: str, rows: slice) -> list[Tensor]:
        return [_rows(it, rows) for it in (self.trained[name].master, *self._state[name].values())]


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[rows] if tensor.ndim else tensor


def _row_count(tensor: Tensor) -> int:
    """An empty shard must still count its steps."""
    return max(1, len(tensor)) if tensor.ndim else 1
