"""The update of one stage's weights, and its learning rate."""

import math
from collections.abc import Container, Iterable, Iterator

import torch
from torch import Tensor

from stagerun.models.cut.rank_model import RankModel
from stagerun.models.side_loss import SideLoss
from stagerun.parallel.host_memory import Arriving, Copier, room_on_host
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import placed_like
from stagerun.spec.job import Train
from stagerun.train.muon import Muon
from stagerun.train.update_rules import Rule, Slot, rule_for

_WSD_DECAY_SHARE = 0.2
# Offloaded weights are updated so many at a time.
_VALUES_AT_ONCE = 2**23


def learning_rate(train: Train, step: int, total: int, side_losses: Iterable[SideLoss] = ()) -> float:
    """`step` counts from 1. Neither the first step nor the last is wasted on a rate of zero."""
    for side in side_losses:
        if step <= side.warmup_steps:
            return side.warmup_lr
        step, total = step - side.warmup_steps, total - side.warmup_steps
    assert train.lr is not None
    warmup = train.warmup_steps or math.ceil(round(train.warmup_ratio * total, 6))
    if step <= warmup:
        return train.lr * step / warmup
    done = (step - 1 - warmup) / (total - warmup)
    shares = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / _WSD_DECAY_SHARE),
    }
    return train.min_lr + (train.lr - train.min_lr) * shares[train.lr_schedule]


class Optimizer:
    """Offloaded state still gets its update on the device, a piece at a time, so the result is the same."""

    def __init__(self, rank_model: RankModel, train: Train, mesh: Mesh, offloads: bool = False) -> None:
        self.trained = trained = rank_model.trained
        self._clip, self._device = train.clip, rank_model.device
        self._rules = dict.fromkeys(trained, rule_for(train, self._device))
        if train.optimizer == "muon":
            muon = Muon(train, mesh, rank_model.compute_dtype)
            self._rules |= dict.fromkeys(rank_model.hidden_matrices(), muon)
        self._copier = Copier(self._device) if offloads else None
        unused = tuple(rank_model.unused)
        self._decay = {
            name: train.weight_decay if master.ndim > 1 and not name.startswith(unused) else 0.0
            for name, (_, master) in trained.items()
        }
        self._state = {
            name: {part: self._zeros(like) for part, like in self._rules[name].state_like(master).items()}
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
        groups: dict[tuple[Rule, float], list[Slot]] = {}
        for name, gradient in gradients.items():
            parameter, master = self.trained[name]
            slot = Slot(master, gradient, self._state[name], parameter)
            groups.setdefault((self._rules[name], self._decay[name]), []).append(slot)
        for (rule, decay), slots in groups.items():
            rule.update(slots, lr, decay)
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
            parameter, master = self.trained[name]
            self._rules[name].update([Slot(values[0], gradient, state, parameter)], lr, self._decay[name])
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
            if not self._rules[name].takes_pieces:
                count = _row_count(master)
            yield from ((name, slice(start, start + count)) for start in range(0, _row_count(master), count))

    def _held(self, name: str, rows: slice) -> list[Tensor]:
        return [_rows(it, rows) for it in (self.trained[name].master, *self._state[name].values())]


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[rows] if tensor.ndim else tensor


def _row_count(tensor: Tensor) -> int:
    """An empty shard must still count its steps."""
    return max(1, len(tensor)) if tensor.ndim else 1
